"""Drift of new rows from the training rows, and differences between two models."""
