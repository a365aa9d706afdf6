"""Repeats part of a prompt, by PartRep or one of its baselines."""
