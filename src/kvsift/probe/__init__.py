"""Runs a few tokens through a transformers model to learn how its layers use the KV cache."""
