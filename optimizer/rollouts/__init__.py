"""Runs rollouts: the worker, the ledger, the budget, and the one path that every call takes."""
