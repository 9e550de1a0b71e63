"""Bin edges and histograms of the training rows, which a model stores for monitoring."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column, encode_columns
from fuzzy_core.dataset.numeric_profile import MAX_MAGNITUDE
from fuzzy_core.dataset.source import FilteredSource, Rows, read_table
from fuzzy_core.dataset.targets import format_label
from fuzzy_core.errors import MIN_ROWS_PER_VALUE
from fuzzy_core.export.effects import get_focus_class
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.model.inference import RuleScorer, argmax_rows
from fuzzy_core.model.model import DriftReference, Histogram, Model
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.rounding import find_roundest_number
from fuzzy_core.shards import Shards

DEFAULT_BIN_COUNT = 10
FREQUENT_VALUE_FRACTION = 0.05  # A value this frequent gets a separate bin.
EDGE_SLACK_FRACTION = 0.015  # The fraction of rows by which rounding may move an edge from its quantile.
EDGE_TOLERANCE = 1e-6  # Minimum relative distance from an edge to a frequent value, for float32 input.
FLOAT32_ERROR = 2e-7  # Relative. A fraction this close above a fine edge counts as equal to it.

REFERENCE_SAMPLE_ROWS = 20_000  # Sampling error then adds about 0.0005 to a PSI.
SCORE_COLUMN_NAME = "score"
# A threshold may be set after training, so a probability is also counted at the usual ones.
PROBABILITY_CUTOFFS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


def compute_bin_edges(values: np.ndarray, bin_count: int = DEFAULT_BIN_COUNT) -> tuple[float, ...]:
    """Return rounded quantile edges for `values`, which has no NaN. Bins are right-closed and non-empty."""
    return _compute_sorted_edges(np.clip(np.sort(values), -MAX_MAGNITUDE, MAX_MAGNITUDE), bin_count)


def _compute_sorted_edges(values: np.ndarray, bin_count: int = DEFAULT_BIN_COUNT) -> tuple[float, ...]:
    size = len(values)
    if size < MIN_ROWS_PER_VALUE:
        return ()
    is_integer = bool((values == np.rint(values)).all())
    starts = _find_run_starts(values)
    lengths = np.diff(starts)
    is_frequent = lengths >= max(FREQUENT_VALUE_FRACTION * size, MIN_ROWS_PER_VALUE)
    edges = set()
    for start, length in zip(starts[:-1][is_frequent].tolist(), lengths[is_frequent].tolist(), strict=True):
        edges |= _isolate_frequent_value(values, start, start + length, is_integer)
    slack = max(int(EDGE_SLACK_FRACTION * size), MIN_ROWS_PER_VALUE // 2)
    for index in (size * step // bin_count for step in range(1, bin_count)):
        if slack <= index < size - slack and not is_frequent[starts.searchsorted(index, "right") - 1]:
            edge = find_roundest_number(float(values[index - slack]), float(values[index + slack]))
            edges.add(float(math.floor(edge)) if is_integer else edge)
    return _drop_empty_bins(edges, values)


def _find_run_starts(sorted_values: np.ndarray) -> np.ndarray:
    """Return the index at which each distinct value starts, followed by the length of `sorted_values`."""
    is_start = np.ones(len(sorted_values) + 1, bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_start[1:-1])
    return np.flatnonzero(is_start)


def _drop_empty_bins(edges: set[float], sorted_values: np.ndarray) -> tuple[float, ...]:
    ascending = sorted(edges)
    counts_below = [0, *sorted_values.searchsorted(ascending, "right").tolist()]
    bins = zip(ascending, pairwise(counts_below), strict=True)
    return tuple(edge + 0.0 for edge, (start, stop) in bins if start < stop < len(sorted_values))


def _find_fine_edges(
    values: np.ndarray, coarse_edges: Sequence[float], column: Column, cutoffs: Sequence[float]
) -> tuple[float, ...]:
    """Refine `coarse_edges` of the sorted `values` in the tails, between frequent values and at the range."""
    counts = np.diff(_find_run_starts(values))
    infrequent = values[np.repeat(counts < max(FREQUENT_VALUE_FRACTION * len(values), MIN_ROWS_PER_VALUE), counts)]
    edges = {*coarse_edges, *_find_tail_edges(values)}
    if 2 * len(infrequent) < len(values):
        edges |= {*_compute_sorted_edges(infrequent), *_find_tail_edges(infrequent)}
    return tuple(sorted({*_drop_empty_bins(edges, values), *find_range_edges(column), *cutoffs}))


def _find_tail_edges(sorted_values: np.ndarray) -> Iterator[float]:
    """Yield edges with about 10, 20, 40... rows beyond them, at each end, up to the outermost decile."""
    is_integer = bool((sorted_values == np.rint(sorted_values)).all())
    rank, slack = MIN_ROWS_PER_VALUE, MIN_ROWS_PER_VALUE // 2
    while rank * DEFAULT_BIN_COUNT < len(sorted_values):
        for index in (rank, len(sorted_values) - 1 - rank):
            edge = find_roundest_number(float(sorted_values[index - slack]), float(sorted_values[index + slack]))
            yield float(math.floor(edge)) if is_integer else edge
        rank, slack = 2 * rank, max(slack, rank // 2)


def find_range_edges(column: Column) -> tuple[float, ...]:
    """Return the two edges of the bin that is the column's training range, or none if it has no range."""
    if column.low is None or column.high is None:
        return ()
    step = 1e-3 * min(column.high - column.low or 1, abs(column.low) or 1)
    step = max(1 if column.whole else step, EDGE_TOLERANCE * abs(column.low))
    return find_roundest_number(column.low - 1.5 * step, column.low - step), column.high + 0.0


def count_fine_bins(values: np.ndarray, edges: Sequence[float], column: Column) -> np.ndarray:
    """Count rows by bin with a tolerance for float32 rounding, since many rows may equal a fine edge."""
    return count_rows_by_bin(values, _add_float32_tolerance(edges), column)


def _add_float32_tolerance(edges: Sequence[float]) -> list[float]:
    return [edge + FLOAT32_ERROR * abs(edge) * (edge % 1 != 0) for edge in edges]


def _isolate_frequent_value(values: np.ndarray, start: int, stop: int, is_integer: bool) -> set[float]:
    """Return the edges that separate the frequent value at `values[start:stop]` from its sorted neighbors."""
    value = float(values[start])
    if is_integer:
        return {value - 1, value}
    margin = EDGE_TOLERANCE * abs(value) or 1e-300
    below = float(values[max(start - MIN_ROWS_PER_VALUE, 0)])
    above = float(values[min(stop + MIN_ROWS_PER_VALUE, len(values)) - 1])
    intervals = [(below + EDGE_TOLERANCE * (abs(below) or abs(value)), value - margin)]
    intervals.append(
        (value, value) if value.is_integer() else (value + margin, above - EDGE_TOLERANCE * (abs(above) or 1))
    )
    return {find_roundest_number(low, high) for low, high in intervals if low <= high}


def count_bins(edges: Sequence[float], column: Column) -> int:
    return (len(edges) + len(column.codes) if column.is_numeric else column.other_code) + 2


def assign_bins(values: np.ndarray, edges: Sequence[float], column: Column) -> np.ndarray:
    """Return each encoded value's bin index, in the order that `Histogram` describes."""
    missing_bin = count_bins(edges, column) - 1
    if not column.is_numeric:
        return np.where(np.isnan(values), missing_bin, values).astype(np.intp)
    bins = np.zeros(len(values), np.uint8)
    for edge in edges:  # Among so few edges, faster than a binary search.
        bins += values > edge
    for index, code in enumerate(column.codes, len(edges) + 1):
        bins[values == code] = index
    bins[np.isnan(values)] = missing_bin
    return bins


def count_rows_by_bin(values: np.ndarray, edges: Sequence[float], column: Column) -> np.ndarray:
    return np.bincount(assign_bins(values, edges, column), minlength=count_bins(edges, column))


def format_bin_names(edges: Sequence[float], column: Column, formatter: ModelFormatter) -> list[str]:
    """Return a display name for each bin. `formatter.columns` must contain `column`."""
    missing = formatter.format_message("blank")
    if not column.is_numeric:
        other = formatter.format_message("another value" if column.categories else "is present")
        return [*column.categories, other, missing]

    def format_value(value: float) -> str:
        return formatter.format_quantity(column.name, value)

    def format_range(low: float, high: float) -> str:
        low += column.whole
        return (
            format_value(high)
            if low == high
            else formatter.format_message("between", low=format_value(low), high=format_value(high))
        )

    names = [formatter.format_message("any value")]
    if edges:
        inner = [format_range(low, high) for low, high in pairwise(edges)]
        names = [f"≤ {format_value(edges[0])}", *inner, f"> {format_value(edges[-1])}"]
    return [*names, *map(format_value, column.codes), missing]


def get_score_label(model: Model) -> int | None:
    """Return the index of the minority class, whose probability is the score, or None unless binary."""
    base = model.predictor
    if len(model.classes) != 2:
        return None
    return get_focus_class(base) if isinstance(base, RuleBase) else int(base.prior[1] <= base.prior[0])


def create_score_column(model: Model) -> Column:
    """Describe the model's score as a `Column`, so that it can be binned like an input."""
    if len(model.classes) > 2:
        return Column(SCORE_COLUMN_NAME, "category", categories=tuple(map(format_label, model.classes)))
    return Column(SCORE_COLUMN_NAME, "number")


def compute_scores(model: Model, label: int | None, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's score, as `DriftReference` describes it, and the row count of each predicted class.

    `values` is by [column, row].
    """
    if model.is_regression:
        return model.predict_targets(values), np.zeros(0, np.int64)
    probabilities, _ = model.scorer(values)
    scores = argmax_rows(probabilities).astype(float) if label is None else probabilities[:, label]
    return scores, np.bincount(model.choose_labels(probabilities), minlength=len(model.classes))


def attach_references(models: Sequence[Model], shards: Shards[Rows], row_count: int, seed: int) -> list[Model]:
    """Return `models` with their `reference` histograms, computed in one pass over a sample of the table."""
    used = {column.name: column for model in models for column in model.scorer.columns}
    columns = list(used.values())
    samples, decision_counts = zip(
        *shards.map(_sample_sorted_rows, columns, models, REFERENCE_SAMPLE_ROWS / row_count, seed), strict=True
    )
    series = [np.concatenate(arrays) for arrays in zip(*samples, strict=True)]
    histograms = {column.name: build_histogram(values, column) for column, values in zip(columns, series, strict=False)}
    results = []
    for model, scores, counts in zip(models, series[len(columns) :], np.sum(decision_counts, axis=0), strict=True):
        reference = build_reference(model, histograms, scores, counts)
        if isinstance(model.predictor, RuleBase) and model.predictor.tree:
            reference = replace(reference, leaf_rows=tuple(shards.total(_count_leaf_rows, model).tolist()))
        results.append(replace(model, reference=reference))
    return results


def build_reference(
    model: Model, histograms: dict[str, Histogram], scores: np.ndarray, decision_counts: np.ndarray
) -> DriftReference:
    column, label = create_score_column(model), get_score_label(model)
    mean = float(f"{math.fsum((scores / len(scores)).tolist()):.6g}") if column.is_numeric else None
    used = {name: histograms[name] for name in model.used_columns}
    score = build_histogram(scores, column, () if label is None else PROBABILITY_CUTOFFS)
    return DriftReference(used, score, label, mean, tuple(decision_counts.tolist()), model.decision)


def build_histogram(values: np.ndarray, column: Column, cutoffs: Sequence[float] = ()) -> Histogram:
    if not column.is_numeric:
        return Histogram(tuple(count_rows_by_bin(values, (), column).tolist()))
    special_masks = [*(values == code for code in column.codes), np.isnan(values)]
    special_counts = [int(np.count_nonzero(mask)) for mask in special_masks]
    ordinary = np.sort(values[~np.any(special_masks, axis=0)])

    def count_rows(edges: Sequence[float]) -> tuple[int, ...]:
        bounds = [0, *ordinary.searchsorted(sorted(edges), "right").tolist(), len(ordinary)]
        return *(stop - start for start, stop in pairwise(bounds)), *special_counts

    clipped = ordinary.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    edges = _compute_sorted_edges(clipped)
    fine_edges = _find_fine_edges(clipped, edges, column, cutoffs)
    return Histogram(count_rows(edges), edges, Histogram(count_rows(_add_float32_tolerance(fine_edges)), fine_edges))


def _sample_sorted_rows(
    rows: Rows, columns: Sequence[Column], models: Sequence[Model], rate: float, seed: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each column's values and then each model's scores, and row counts by [model, chosen class].

    Each series is sorted on its own, so no row leaves the shard.
    """
    mask = rows.draw_sample_mask(np.full(len(rows.class_scale), rate), seed, "reference")
    names = [column.name for column in columns]
    values = np.empty((0, np.count_nonzero(mask)))
    if columns:
        source = rows.source if mask.all() else FilteredSource(rows.source, mask)
        values = encode_columns(read_table(source, names), columns)
    results = [
        compute_scores(model, get_score_label(model), values[[names.index(name) for name in model.used_columns]])
        for model in models
    ]
    scores, decision_counts = zip(*results, strict=True)
    return [np.sort(series) for series in (*values, *scores)], np.array(decision_counts)


def _count_leaf_rows(rows: Rows, model: Model) -> np.ndarray:
    """Count each row once, in the first of the leaves that it fires most."""
    scorer = model.scorer
    assert isinstance(scorer, RuleScorer)
    counts = np.zeros(model.n_rules, np.int64)
    for block in rows.iter_blocks(scorer.columns):
        for _, degrees in scorer.iter_degree_blocks(block.values):
            counts += np.bincount(scorer.compute_firing(degrees).argmax(axis=0), minlength=model.n_rules)
    return counts
