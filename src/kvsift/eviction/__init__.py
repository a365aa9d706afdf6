"""Decides which tokens to keep: scorers, policies, budgets and selection."""
