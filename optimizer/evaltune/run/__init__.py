"""One agent file and one command: `optimize`, `evaluate` and `compare`, and what they are made of."""
