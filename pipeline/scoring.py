"""Compute the output columns of `predict` and of a served model, with diagnostics of the input rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.columns import Column, create_auxiliary_column, get_column_array
from fuzzy_core.dataset.targets import convert_numeric_column, format_label, validate_exposure
from fuzzy_core.errors import InputError
from fuzzy_core.explanation.reason_codes import ReasonCoder
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import PointsCard

ANOMALY_DESCRIPTIONS = {
    "unseen": "in a category that was rare or never seen in training",
    "out_of_range": "outside the training range",
    "blank": "blank, where training had none",
}
GRADE_COLUMNS = ("membership", "non_membership", "hesitation")
INTERVAL_COLUMNS = ("lower", "upper")
MAX_LISTED_COLUMNS = 8


@dataclass(frozen=True)
class ScoringDiagnostics:
    rows: int = 0
    uncovered_rows: int = 0
    anomalies: Counter[tuple[str, str]] = field(default_factory=Counter)
    missing_exposure: str | None = None
    empty_rows: int = 0  # Rows of a text file that were skipped because every cell is empty.
    unknown_rows: int = 0  # Rows with a value that got a neutral effect.

    def __add__(self, other: ScoringDiagnostics) -> ScoringDiagnostics:
        counts = self.rows + other.rows, self.uncovered_rows + other.uncovered_rows, self.anomalies + other.anomalies
        missing_exposure = self.missing_exposure or other.missing_exposure
        empty_rows, unknown_rows = self.empty_rows + other.empty_rows, self.unknown_rows + other.unknown_rows
        return ScoringDiagnostics(*counts, missing_exposure, empty_rows, unknown_rows)

    def iter_warnings(self) -> Iterator[str]:
        if name := self.missing_exposure:
            yield f"The table has no column {name!r}, so each prediction is a rate: for one unit of it."
        if self.empty_rows:
            yield (
                f"Skipped {self.empty_rows:,} row(s) in which every cell is empty, so the output is shorter than the "
                "file. To score them, add a column that identifies each row."
            )
        if self.uncovered_rows:
            yield f"Not covered by any rule: {self.uncovered_rows:,} of {self.rows:,} rows. They have covered=false."
        if self.unknown_rows:
            yield (
                f"{self.unknown_rows:,} of {self.rows:,} rows have a blank or a category of a kind that training never "
                "saw. It counts as its column's average, and the row has covered=false."
            )
        for kind, description in ANOMALY_DESCRIPTIONS.items():
            if counts := [f"{n:,} in {key[0]!r}" for key, n in self.anomalies.most_common() if key[1] == kind]:
                omitted_count = len(counts) - MAX_LISTED_COLUMNS
                suffix = f" and more in {omitted_count} other columns" if omitted_count > 0 else ""
                yield f"Values {description}: {', '.join(counts[:MAX_LISTED_COLUMNS])}{suffix}."


ScoredBatch = tuple[pa.RecordBatch, ScoringDiagnostics]


def get_input_columns(model: Model) -> list[Column]:
    """Return the columns that the rules use, followed by any offset column and the optional exposure column."""
    auxiliary = (create_auxiliary_column(model.columns, name) for name in (model.offset, model.exposure) if name)
    return [*model.scorer.columns, *auxiliary]


def _build_prediction_schema(model: Model) -> pa.Schema:
    if model.is_regression:
        estimates = dict.fromkeys(("prediction", *(INTERVAL_COLUMNS if model.intervals else ())), pa.float64())
        return pa.schema(estimates | ({"covered": pa.bool_()} if model.has_neutral_unknowns else {}))
    labels = [format_label(label) for label in model.classes]
    return pa.schema(
        [
            ("prediction", pa.array(model.classes).type),
            *((f"p_{label}", pa.float64()) for label in labels),
            ("covered", pa.bool_()),
            *((name, pa.float64()) for name in GRADE_COLUMNS if model.has_grades),
            *((f"in_set_{label}", pa.bool_()) for label in labels if model.conformal),
        ]
    )


def build_output_schema(
    model: Model,
    passthrough: pa.Schema | None = None,
    reason_coder: ReasonCoder | None = None,
    points_card: PointsCard | None = None,
) -> pa.Schema:
    """Return the schema of the `passthrough` columns, then the predictions, the points and the reason codes."""
    reason_fields = [(name, pa.string()) for name in reason_coder.column_names] if reason_coder else []
    points_fields = [("points", pa.int64())] if points_card else []
    schema = pa.schema([*_build_prediction_schema(model), *points_fields, *reason_fields])
    return schema if passthrough is None else join_schemas(passthrough, schema, "predict")


def join_schemas(passthrough: pa.Schema, generated: pa.Schema, command: str) -> pa.Schema:
    """Concatenate the `keep` columns and those that `command` generates. Raise InputError if they share a name."""
    if clashes := set(passthrough.names) & set(generated.names):
        raise InputError(f"keep names {min(clashes)!r}, which {command} writes itself. Rename it, or leave it out.")
    return pa.schema([*passthrough, *generated])


def _read_exposure(model: Model, inputs: pa.RecordBatch | pa.Table) -> np.ndarray | None:
    if (name := model.exposure) is None or name not in inputs.schema.names:
        return None
    return validate_exposure(convert_numeric_column(get_column_array(inputs, name), name, "exposure"), name)


def score_batch(
    model: Model,
    inputs: pa.RecordBatch | pa.Table,
    passthrough: pa.RecordBatch | None = None,
    reason_coder: ReasonCoder | None = None,
    points_card: PointsCard | None = None,
) -> ScoredBatch:
    """Score `inputs` into the columns of `build_output_schema`. Predictions and reasons share one encoding."""
    values = model.encode_batch(inputs)
    columns: list[Any] = [] if passthrough is None else list(passthrough.columns)
    if model.is_regression:
        exposure = _read_exposure(model, inputs)
        output = model.regress_values(values, exposure, model.read_offsets(inputs))
        covered, anomalies = output.covered, output.anomalies
        columns += [
            column for column in (output.predictions, output.lower, output.upper, covered) if column is not None
        ]
    else:
        scores = model.classify_values(values)
        columns += [pa.array(model.classes).take(scores.labels), *scores.probabilities.T, scores.covered]
        columns += [row for matrix in (scores.grades, scores.prediction_sets) if matrix is not None for row in matrix.T]
        covered, anomalies = scores.covered, scores.anomalies
    marked_count = 0 if covered is None else int(np.count_nonzero(~covered))
    diagnostics = ScoringDiagnostics(
        rows=len(inputs),
        uncovered_rows=0 if model.has_neutral_unknowns else marked_count,
        unknown_rows=marked_count if model.has_neutral_unknowns else 0,
        anomalies=anomalies,
        missing_exposure=None if model.exposure in inputs.schema.names else model.exposure,
    )
    if points_card:
        columns.append(points_card.compute_totals(values))
    if reason_coder:
        columns += reason_coder.compute_reason_columns(values)
    schema = build_output_schema(model, None if passthrough is None else passthrough.schema, reason_coder, points_card)
    return pa.record_batch(columns, schema=schema), diagnostics
