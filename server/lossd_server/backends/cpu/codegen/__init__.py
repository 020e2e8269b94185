"""Emits LLVM IR from Python code that runs once on symbolic SIMD values, and compiles it with Numba."""
