"""The CPU backend: SIMD kernels generated with Numba."""
