"""Measures the judges before and during a run."""
