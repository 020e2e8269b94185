"""Tilings: mappings from SIMD lanes to scores of shape (outer, D, inner). All run the same loops."""
