"""Runs the user's Python functions: targets, graders and tools."""

from evaltune.user_code.service import python_function

__all__ = ["python_function"]
