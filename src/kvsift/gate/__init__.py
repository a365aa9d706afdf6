"""Loads PartRep's gate, and trains the gates of PartRep and `hunch`."""
