"""The store, which keeps prompts' uncut keys and values on disk."""
