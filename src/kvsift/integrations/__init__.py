"""Adapters that run kvsift inside other libraries."""
