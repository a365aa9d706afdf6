"""Loads and runs transformers models."""
