"""Reads and writes arrays in `.npy`, `.npz`, `.safetensors`, `.mat`, Parquet and delimited text files."""
