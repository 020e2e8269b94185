"""Benchmarks of lossd against PyTorch, scikit-learn and Triton Inference Server. `make bench` runs them."""
