"""Validates a request in either convention and builds a `Batch`."""
