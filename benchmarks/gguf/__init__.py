"""kvsift on GGUF files, against the same build of llama.cpp."""
