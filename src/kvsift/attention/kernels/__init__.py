"""Triton kernels, which are imported only for a GPU."""
