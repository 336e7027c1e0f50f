"""The shape of the agent file."""
