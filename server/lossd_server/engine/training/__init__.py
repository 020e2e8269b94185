"""Trains a linear head."""
