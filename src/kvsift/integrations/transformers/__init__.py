"""Eviction under a model's own `forward` and `generate`."""
