"""Compares analytic gradients with central differences."""
