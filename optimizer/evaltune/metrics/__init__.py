"""Score an answer: exact, text, code, judges."""
