"""Reads cases from files and from Python values."""
