"""Sufficient statistics of the classification metrics. The server counts them, and the client adds them."""
