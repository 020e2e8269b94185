"""Counts the statistics of the classification metrics, beside the loss."""
