"""Executes requests on a backend. Independent of any transport."""
