"""A linear head: its cache, its penalty, and evaluation in blocks of rows."""
