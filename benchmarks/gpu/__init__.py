"""The GPU benchmark. It needs no network, since its model is random."""
