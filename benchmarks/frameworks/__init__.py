"""Unchanged programs in six frameworks, tuned from `init --discover` to `apply`."""
