"""Serve a model as an MLflow pyfunc, which maps raw input columns to the output columns of `predict`.

A logged model bundles this module and scoring.py as a separate package, so both import only fuzzy_core.
"""

import logging
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.dataset.columns import Column, encode_columns
from fuzzy_core.explanation.reason_codes import ReasonCoder
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import PointsCard
from fuzzy_core.model.serialization import read_model
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS
from fuzzy_core.parsing.text import convert_extension_type, is_string_type, objects_to_arrow

from .scoring import get_input_columns, score_batch

log = logging.getLogger(__name__)


def _load_pyfunc(path: str) -> ServedModel:
    """Load the model at `path`. MLflow calls this entry point by name."""
    model = read_model(path)
    if server := sys.modules.get("mlflow.pyfunc.scoring_server"):
        _patch_csv_parser(server, [column.name for column in get_input_columns(model)])
    return ServedModel(model)


def _patch_csv_parser(server: Any, names: list[str]) -> None:
    """Make MLflow's server read CSV requests whose signature has these `names` as text.

    Its parser lets pandas infer the types, and reads the category NA as missing whatever the signature declares.
    """
    original_parser = server.parse_csv_input

    def parse_csv_input(csv_input: Any, schema: Any = None) -> pd.DataFrame:
        if schema is None or schema.input_names() != names:
            return original_parser(csv_input, schema)
        return pd.read_csv(csv_input, dtype=str, na_filter=False)

    server.parse_csv_input = parse_csv_input


def _read_column(rows: pa.Table | pd.DataFrame, index: int, column: Column) -> pa.Array | pa.ChunkedArray:
    """Return the values at position `index` of `rows` as an Arrow array, for the model's `column`."""
    if isinstance(rows, pa.Table):
        values = convert_extension_type(rows.column(index))
    else:
        values = objects_to_arrow(rows.iloc[:, index], column.name, column.kind)
    value_type = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if column.notation or not column.categories or not is_string_type(value_type):
        return values
    # A categorical column without a notation uses the default missing markers.
    markers = pa.array(set(DEFAULT_MISSING_MARKERS) - set(column.categories), pa.large_string())
    text = values.cast(pa.large_string())
    return pc.if_else(pc.is_in(pc.utf8_trim_whitespace(text), markers), None, text)


@dataclass(frozen=True)
class ServedModel:
    model: Model
    # By reason count. Building a coder takes longer than serving a request.
    _reason_coders: dict[int, ReasonCoder] = field(default_factory=dict)

    def get_reason_coder(self, reason_count: int) -> ReasonCoder | None:
        if reason_count and reason_count not in self._reason_coders:
            self._reason_coders[reason_count] = ReasonCoder(self.model, reason_count)
        return self._reason_coders.get(reason_count)

    @cached_property
    def points_card(self) -> PointsCard:
        return PointsCard(self.model)

    def score_rows(
        self, rows: pa.Table | pd.DataFrame, reason_coder: ReasonCoder | None, points: bool = False
    ) -> pa.RecordBatch:
        """Score raw columns, matched to the model's by name, and log the diagnostics as warnings."""
        columns = get_input_columns(self.model)
        indices = self.model.find_columns(get_column_names(rows), columns)
        inputs = {c.name: _read_column(rows, indices[c.name], c) for c in columns if c.name in indices}
        for column in columns:
            if column.name in inputs and column.name in (self.model.offset, self.model.exposure):
                inputs[column.name] = pa.array(encode_columns(pa.table(inputs), [column])[0])
        table = pa.table(inputs or {"": pa.nulls(len(rows))})
        batch, diagnostics = score_batch(self.model, table, None, reason_coder, self.points_card if points else None)
        for message in diagnostics.iter_warnings():
            log.warning(message)
        return batch

    def predict(self, rows: Any, params: Any = None) -> pd.DataFrame:
        """Score an MLflow request. `params` may request reason codes and points: {"reasons": 4, "points": True}."""
        params = params or {}
        reason_coder = self.get_reason_coder(params.get("reasons", 0))
        frame = pd.DataFrame(rows)
        batch = self.score_rows(frame, reason_coder, params.get("points", False))
        result = batch.to_pandas().set_axis(frame.index)
        for name in reason_coder.column_names if reason_coder else ():  # pandas converts null to NaN: invalid JSON.
            result[name] = pd.Series(batch[name].to_numpy(zero_copy_only=False), frame.index, object)
        return result


def get_column_names(rows: pa.Table | pd.DataFrame) -> list[str]:
    return rows.column_names if isinstance(rows, pa.Table) else list(map(str, rows.columns))
