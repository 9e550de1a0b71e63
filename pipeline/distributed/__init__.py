"""Engines and clusters. The only package that imports Ray, and only once an engine needs it."""
