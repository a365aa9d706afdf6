"""Tells one model from another, so that a cache or a gate is used only with its own model."""
