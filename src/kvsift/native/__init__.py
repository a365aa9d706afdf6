"""C++ kernels for a decode step in float32 on a CPU: their source, building and replaying them."""
