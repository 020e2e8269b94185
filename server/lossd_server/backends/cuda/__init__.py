"""The GPU back end: Triton compiles the kernels, and CuPy holds the memory and launches them."""
