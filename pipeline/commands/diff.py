"""Show what changed between two saved models.

  hedgerules diff old=a/model.json new=b/model.json
  hedgerules diff old=models:/credit/1 new=models:/credit/2 data.path=new.csv keep=[id] output=flips.csv

Compares two scorecards' main effects column by column. Lists the other rules kept, changed, added and dropped, and any
change of the baseline. With data.path it counts the decisions that flip on that table, and `output` gets those rows:
the `keep` columns, `row` (from 0), and each model's prediction and probability. An estimate of a number flips when it
moves by more than `tolerance` of the old one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fuzzy_core.errors import InputError
from fuzzy_core.export import markup
from fuzzy_core.monitoring.model_diff import (
    FLIP_TOLERANCE,
    FlipCounts,
    ModelComparison,
    ModelDiff,
    ModelPredictions,
    diff_rules,
)
from fuzzy_core.shards import add_results
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import EngineSettings, TrackingSettings
from pipeline.console import log_warnings
from pipeline.data import DataSettings, ScoringReader, TablePart, create_scoring_reader, open_table_writer, plan_table
from pipeline.data.writing import resolve_table_output
from pipeline.distributed.engine import EngineManager
from pipeline.model_io import load_model
from pipeline.progress import log_compilation
from pipeline.report.diff import build_diff_blocks
from pipeline.scoring import join_schemas

DIFF_PART_ROWS = 250_000  # Rows per task.


@dataclass(kw_only=True)
class Settings:
    old: str
    new: str
    data: DataSettings
    output: str | None = None
    keep: list[str] = field(default_factory=list)
    tolerance: float = FLIP_TOLERANCE
    engine: EngineSettings
    tracking: TrackingSettings


class FlippedBatch(NamedTuple):
    """The flip counts of one batch, and the indices and output columns of its flipped rows."""

    counts: FlipCounts
    row_indices: np.ndarray
    passthrough_columns: list[pa.Array]
    prediction_columns: list[pa.Array]


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    if not settings.data.path and (settings.output or settings.keep):
        raise InputError("output= and keep= are for the rows whose decision flips, so they need data.path=.")
    if settings.keep and not settings.output:
        raise InputError("keep= names columns of the file of flipped rows, so it needs output=, such as flips.csv.")
    old, new = (load_model(source, settings.tracking) for source in (settings.old, settings.new))
    comparison = ModelComparison(old, new, settings.tolerance)
    flips = _compare_on_table(comparison, settings) if settings.data.path else None
    print(markup.render_text(list(build_diff_blocks(ModelDiff(comparison, diff_rules(old, new), flips)))), end="")


def _compare_on_table(comparison: ModelComparison, settings: Settings) -> FlipCounts:
    old, new = comparison.old, comparison.new
    plan = plan_table(settings.data)
    output = resolve_table_output(settings.output, plan) if settings.output else None
    counts = FlipCounts(0, Counter())
    with log_compilation(), EngineManager() as engines:
        column_count = len(old.used_columns + new.used_columns)
        engine = engines.select_engine(settings.engine, plan.estimated_rows, column_count, streamed=True)
        shards = engine.create_shards(plan.split_into_parts(engine.shard_count))
        readers = create_scoring_reader(plan, old, (), shards), create_scoring_reader(plan, new, settings.keep, shards)
        schema = _build_diff_schema(comparison, readers[1].passthrough_schema)
        parts = plan.split_into_parts(max(engine.shard_count, plan.estimated_rows // DIFF_PART_ROWS))
        with open_table_writer(output, schema) if output else nullcontext(None) as write:
            for batch in chain.from_iterable(engine.map_parts(_compare_part, parts, comparison, *readers)):
                if write:
                    rows = counts.row_count + batch.row_indices
                    write(pa.record_batch([*batch.passthrough_columns, rows, *batch.prediction_columns], schema=schema))
                counts = add_results(counts, batch.counts)
    log_warnings(plan.warnings)
    if output:
        log_warnings([f"Wrote the {counts.flipped_count:,} rows that flip to {output}."])
    return counts


def _build_diff_schema(comparison: ModelComparison, passthrough: pa.Schema) -> pa.Schema:
    decisions = ["old_prediction", "new_prediction"] * bool(comparison.classes)
    types = {"row": pa.int64()} | dict.fromkeys(decisions, pa.string())
    types |= dict.fromkeys(comparison.score_names, pa.float64())
    return join_schemas(passthrough, pa.schema(types), "diff")


def _compare_part(
    part: TablePart, comparison: ModelComparison, old: ScoringReader, new: ScoringReader
) -> list[FlippedBatch]:
    """Compare the models on `part`, which is read twice: each model has its own parsing and batch size."""
    batches = [
        comparison.compute_predictions(comparison.old, comparison.old.encode_batch(inputs))
        for inputs, _ in old.read_batches(part)
    ]
    if not batches:
        return []
    old_predictions = ModelPredictions(*map(np.concatenate, zip(*batches, strict=True)))
    return list(_iter_flipped_batches(part, comparison, old_predictions, new))


def _iter_flipped_batches(
    part: TablePart, comparison: ModelComparison, old_predictions: ModelPredictions, reader: ScoringReader
) -> Iterator[FlippedBatch]:
    classes = pa.array(list(comparison.classes), pa.string())
    start = 0
    for inputs, passthrough in reader.read_batches(part):
        old = ModelPredictions(*(array[start : start + inputs.num_rows] for array in old_predictions))
        new = comparison.compute_predictions(comparison.new, comparison.new.encode_batch(inputs))
        indices, counts = comparison.find_flips(old, new)
        decisions = [classes.take(predictions.labels[indices]) for predictions in (old, new) if len(classes)]
        scores = [pa.array(predictions.scores[indices]) for predictions in (old, new)]
        yield FlippedBatch(counts, indices, [array.take(indices) for array in passthrough.columns], decisions + scores)
        start += inputs.num_rows
