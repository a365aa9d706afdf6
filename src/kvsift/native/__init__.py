"""C++ kernels for float32 decode steps on a CPU, and the code that builds and replays them."""
