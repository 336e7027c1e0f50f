"""Proposers suggest what to try. They see the lead and train cases, and nothing else."""
