"""`init --discover`: runs the user's program on a few cases, and finds its steps."""
