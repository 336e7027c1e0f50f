from evaltune.cli import main

main()
