"""Plots of a model. Each is written once, as a `Chart`, which `svg` draws for the report and `figure` for Python."""
