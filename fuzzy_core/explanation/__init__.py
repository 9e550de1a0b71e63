"""Explanations of predictions: for one row, and as contributions and reason codes for a table."""
