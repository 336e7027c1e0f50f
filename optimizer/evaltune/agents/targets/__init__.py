"""The user's own agent: a Python function, an HTTP endpoint or a command."""
