"""Scores of a fitted model on labeled rows, and conformal calibration."""
