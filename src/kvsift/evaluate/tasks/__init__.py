"""Builds evaluation examples from public datasets, generators and the user's files."""
