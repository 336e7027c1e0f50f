"""What runs beside the user's code.

Nothing here imports `evaltune` by name: a child process loads this folder alone, under a private name. To start
fast, it imports no library up front. It runs in the user's Python, so it needs only the standard library of 3.9.
"""
