"""Which tokens to keep: scorers, policies, budgets and selection."""
