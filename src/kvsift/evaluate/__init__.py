"""Runs settings on tasks, and records the results."""
