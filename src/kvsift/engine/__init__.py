"""Prefill, decode and the scheduler, for the reader, the server and the evaluation alike."""
