"""A model as text and tables."""
