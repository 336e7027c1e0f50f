"""Runs the user's Python code: targets, graders, metric classes and tools."""
