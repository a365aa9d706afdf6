"""Attention over the KV cache: one backend interface, with torch, Triton and C++ behind it."""
