"""Store a model's metrics on a sample of its training rows, for comparison with later evaluations."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from fuzzy_core.dataset.columns import encode_columns
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.source import FilteredSource, RowBlock, Rows, read_table
from fuzzy_core.evaluation.metrics import create_metrics, create_sums_function
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.monitoring.histograms import REFERENCE_SAMPLE_ROWS


def attach_training_scores(models: Sequence[Model], data: Dataset) -> list[Model]:
    """Return `models` with `reference.training_scores`. A neighborhood model, which is slow to score, gets none."""
    if not all(isinstance(model.predictor, RuleBase) for model in models):
        return list(models)
    totals = data.shards.total(_compute_sample_sums, models, REFERENCE_SAMPLE_ROWS / data.row_count, data.seed)
    results = []
    for model, sums in zip(models, totals, strict=True):
        assert model.reference
        metrics = create_metrics(model, sums).to_dict()
        scores = {name: float(f"{value:.6g}") for name, value in metrics.items() if math.isfinite(value)}
        results.append(structs.replace(model, reference=structs.replace(model.reference, training_scores=scores)))
    return results


def _compute_sample_sums(rows: Rows, models: Sequence[Model], rate: float, seed: int) -> list[Any]:
    """Return each model's sums over the sampled rows. Row weights count, and class weights do not."""
    class_count = len(rows.class_scale)
    mask = rows.draw_sample_mask(np.full(class_count, rate), seed, "reference")
    columns = {column.name: column for model in models for column in model.scorer.columns}
    names, values = list(columns), np.empty((0, np.count_nonzero(mask)))
    if columns:
        source = rows.source if mask.all() else FilteredSource(rows.source, mask)
        values = encode_columns(read_table(source, names), list(columns.values()))
    rows = replace(rows, class_scale=np.full(class_count, rows.class_scale.min()))
    weights = np.concatenate([np.empty(0, np.int64), *map(rows.compute_integer_weights, rows.iter_slices())])
    optional = (None if array is None else array[mask] for array in (rows.targets, rows.exposure, rows.offsets))
    block = RowBlock(values, rows.labels[mask], weights[mask], *optional)
    return [
        create_sums_function(model, np.arange(class_count), counts_rules=False)(
            block._replace(values=values[[names.index(name) for name in model.used_columns]])
        )
        for model in models
    ]
