"""Decides when a call may be sent."""
