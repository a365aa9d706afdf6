"""Runs eviction under a transformers model's `forward` and `generate`."""
