"""The loss formulas, written once for all backends."""
