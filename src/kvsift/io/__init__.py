"""Reads users' files and text, and writes files atomically."""
