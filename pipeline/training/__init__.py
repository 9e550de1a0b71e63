"""Fitting, validation, checkpoints and output, shared by `train` and `evaluate`."""
