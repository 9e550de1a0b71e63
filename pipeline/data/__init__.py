"""Read files into typed Arrow columns on shards, and write tables."""

from pipeline.config.schema import DataSettings
from pipeline.data.plan import TablePart, TablePlan, plan_table
from pipeline.data.table import ScoringReader, create_scoring_reader, open_table, open_test_rows
from pipeline.data.writing import open_table_writer

__all__ = [
    "DataSettings",
    "ScoringReader",
    "TablePart",
    "TablePlan",
    "create_scoring_reader",
    "open_table",
    "open_table_writer",
    "open_test_rows",
    "plan_table",
]
