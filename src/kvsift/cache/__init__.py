"""The paged KV cache: block pools, block tables, quantisation and RoPE."""
