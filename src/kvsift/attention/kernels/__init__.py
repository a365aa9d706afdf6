"""Attention kernels. The Python files import Triton, so they are loaded only for a GPU."""
