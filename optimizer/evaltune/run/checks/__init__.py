"""What is checked before a search spends."""
