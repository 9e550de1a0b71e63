"""The fitted model: its structure, inference and file format."""
