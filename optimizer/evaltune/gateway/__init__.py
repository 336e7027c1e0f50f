"""The one way to a model or to the user's code: the ledger, the budget, the limiter and retries."""
