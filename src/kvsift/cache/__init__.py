"""The paged KV cache: block pools, block tables, sequences, codecs and RoPE."""
