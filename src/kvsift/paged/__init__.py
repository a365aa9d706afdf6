"""The paged engine: it runs a transformers model over a pool of KV blocks, and evicts."""
