"""The reduction that the server applies to a batch, and the client to a sum of results."""


def compute_mean(total: float, weight: float) -> float:
    """Returns `total / weight`, or 0 if `weight` is 0."""
    return total / weight if weight else 0.0
