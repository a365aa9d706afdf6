"""Running jobs on a loaded model, in this process or on a Ray cluster."""
