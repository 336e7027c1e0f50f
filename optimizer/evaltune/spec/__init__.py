"""The agent file, axis paths, cases and splits."""
