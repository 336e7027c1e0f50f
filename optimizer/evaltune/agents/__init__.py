"""Answer a case: the built-in agent with its tools, or the user's own."""
