"""PartRep's gate, and training it or `hunch`'s."""
