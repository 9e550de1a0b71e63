"""Score batches of rows with a saved model, for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fuzzy_core.dataset.profiling import MAX_EXACT_INTEGER
from fuzzy_core.errors import InputError, format_suggestion
from pipeline.config.schema import TrackingSettings
from pipeline.model_io import load_model
from pipeline.scoring import build_output_schema
from pipeline.serving import ServedModel, get_column_names


class Predictor:
    """Compute the output columns of `hedgerules predict`, for Ray Data.

    Call it as ``dataset.map_batches(Predictor("out/model.json"), batch_format="pyarrow")``. Ray's default NumPy
    batches drop time zones and turn integers with a null into floats, and are rejected if that could change a result.

    Parameters
    ----------
    model : path, URI or fitted estimator
        Anything that the command's ``model=`` takes. It is read here, once, so the cluster need not see the file.
    keep : list of str
        Input columns to copy through, such as an identifier.
    reasons : int
        Number of reason codes for each row, as ``reason_1``, ``reason_2`` and so on.
    points : bool
        Whether to add each row's whole ``points``, for a scorecard of two classes.
    """

    def __init__(self, model: Any, keep: Sequence[str] = (), reasons: int = 0, points: bool = False) -> None:
        is_saved = isinstance(model, str | os.PathLike)
        self._served_model = ServedModel(load_model(os.fspath(model), TrackingSettings()) if is_saved else model.model_)
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        self._reason_coder = self._served_model.get_reason_coder(reasons)
        self._has_points = points
        points_card = self._served_model.points_card if points else None
        passthrough_schema = pa.schema(dict.fromkeys(self._keep, pa.null()))
        # Building the schema rejects name clashes.
        build_output_schema(self._served_model.model, passthrough_schema, self._reason_coder, points_card)

    def __call__(self, batch: Any) -> pa.Table:
        """Score `batch`: an Arrow table, a pandas frame or a mapping of arrays."""
        is_arrow = isinstance(batch, pa.Table)
        rows = batch if is_arrow else pd.DataFrame(batch)
        names = get_column_names(rows)
        for name in self._keep:
            if name not in names:
                raise InputError(f"The rows have no column {name!r}, which keep names.{format_suggestion(name, names)}")
        if not is_arrow:
            self._check_types(rows, is_numpy=isinstance(batch, Mapping))
        table = pa.Table.from_batches([self._served_model.score_rows(rows, self._reason_coder, self._has_points)])
        for index, name in enumerate(self._keep):
            table = table.add_column(index, name, rows[name] if is_arrow else pa.array(rows[name], from_pandas=True))
        return table

    def _check_types(self, frame: pd.DataFrame, is_numpy: bool) -> None:
        """Raise an error if the conversion from Arrow may have changed a `keep` column or an input."""
        model, names = self._served_model.model, get_column_names(frame)
        indices = model.find_columns(names, model.scorer.columns)
        inputs = {indices[column.name]: column for column in model.scorer.columns}
        for index, name in enumerate(names):
            is_passthrough, column = name in self._keep, inputs.get(index)
            if not is_passthrough and not (column and (column.zone or column.kind == "category")):
                continue
            series = frame.iloc[:, index]
            if is_numpy and series.dtype.kind == "M" and isinstance(series.dtype, np.dtype):
                cause = "holds NumPy datetimes, which have lost any time zone"
            elif series.dtype == np.float64 and _may_be_cast_integers(series.to_numpy(), is_numpy and is_passthrough):
                cause = "holds whole floats with nulls, which is how such a batch stores a nullable integer column"
            else:
                continue
            raise InputError(f'Column {name!r} {cause}. Pass batch_format="pyarrow" to map_batches.')


def _may_be_cast_integers(values: np.ndarray, at_any_size: bool) -> bool:
    """Check whether `values` are integers with nulls: of any size, or else too large for float64 to hold exactly."""
    non_null = values[~np.isnan(values)]
    is_cast = len(non_null) < len(values) and bool((non_null == np.rint(non_null)).all())
    return is_cast and (at_any_size or bool((np.abs(non_null) >= MAX_EXACT_INTEGER).any()))
