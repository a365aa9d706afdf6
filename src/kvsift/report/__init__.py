"""Presents an evaluation run, or one prompt, as tables, plots and pages."""
