"""Export of a model as a SQL query."""
