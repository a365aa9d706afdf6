"""Converts between text and tokens: chat templates, prompts, and the parsing of answers."""
