"""Loads PartRep's gate, and trains both it and the gate of `hunch`."""
