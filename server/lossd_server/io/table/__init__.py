"""Reads and writes tables: delimited text and Parquet."""
