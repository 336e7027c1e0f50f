"""One call to a model: Anthropic, OpenAI-compatible, local; prices."""
