"""Loading, probing and running transformers models."""
