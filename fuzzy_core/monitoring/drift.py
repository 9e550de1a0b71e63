"""Drift of unlabeled rows from the training rows.

The population stability index (PSI) measures a shift of many rows. Tails, rare values, rules and decisions are
tested individually, since a large change in few rows adds little to the PSI.
"""

from __future__ import annotations  # `inspect.signature` cannot resolve the TYPE_CHECKING imports.

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.special import bdtr, chdtrc, rel_entr

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.numeric_profile import MIN_OUTLIER_GAP
from fuzzy_core.dataset.source import draw_uniform
from fuzzy_core.errors import MIN_ROWS_PER_VALUE, InputError
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.tables import Record, records_to_frame
from fuzzy_core.fuzzy_sets.membership import compile_conditions
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Histogram, Model, count_anomalies
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.model.rule_counts import compute_case_sums
from fuzzy_core.monitoring.histograms import (
    REFERENCE_SAMPLE_ROWS,
    build_histogram,
    build_reference,
    compute_scores,
    count_fine_bins,
    count_rows_by_bin,
    create_score_column,
    find_range_edges,
    format_bin_names,
    get_score_label,
)
from fuzzy_core.numerics import compute_exact_sums, sums_to_floats
from fuzzy_core.shards import PerShardArgument, Shards, add_results

if TYPE_CHECKING:
    import pandas as pd


# The probability that any of a family of tests flags an unchanged population, by Bonferroni's bound.
FAMILYWISE_ERROR_RATE = 0.001

MIN_SHARE_CHANGE = 0.001  # A smaller change counts only through a rule or a decision.
MAX_OUTLIER_SHARE = 0.01  # At each end, the largest share that profiling leaves outside a column's range.
NEAR_SPANS = MIN_OUTLIER_GAP / 4  # No such outlier is within this many spans of the range.

# Maps a shard's state to blocks of encoded values [used column, row].
BlockReader = Callable[[Any], Iterable[np.ndarray]]

EMPTY_TABLE_MESSAGE = "The table has no rows, so there is nothing to compare."
PSI_LIMIT = 0.1  # The usual rule of thumb: under 0.1 is stable, and over 0.25 is a large shift.
# At that limit, the factors by which the odds of a subset of rows must change:
RULE_ODDS_RATIO = 1.5  # of a rule's cases, or of a decision;
BIN_ODDS_RATIO = 2.0  # of a category or a range of values.
RARE_RULE_SHARE = 0.1  # One bin of the score can hide a rule with fewer cases.
MIN_UNPOOLED_CATEGORIES = 10  # The most frequent categories are never pooled,
MIN_UNPOOLED_ROWS = 50  # nor is one with this expected count in the smaller table.


def compute_psi_terms(reference: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Compute each bin's (p - q) ln(p / q), whose sum is the PSI. No bin may be empty in both tables.

    An empty bin counts as half a row, but never as a larger share than the other table has there.
    """
    expected = reference / reference.sum()
    actual = current / current.sum()
    p = np.where(reference > 0, expected, np.minimum(0.5 / reference.sum(), actual))
    q = np.where(current > 0, actual, np.minimum(0.5 / current.sum(), expected))
    return (p - q) * np.log(p / q)


def compute_homogeneity_p_value(reference: np.ndarray, current: np.ndarray) -> float:
    """Return the larger p-value of the G-test and Pearson's test of homogeneity.

    On few rows, G overstates bins with a zero count, and Pearson's statistic bins with a small expected count.
    """
    counts = np.array([reference, current], float)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    g = 2 * rel_entr(counts, expected).sum()
    pearson = (np.square(counts - expected) / np.maximum(expected, 1e-300)).sum()
    return float(chdtrc(max(len(reference) - 1, 1), max(min(g, pearson), 0)))


class LocalShift(NamedTuple):
    """A subset of rows whose share has changed significantly."""

    subset: str
    share_then: float
    share_now: float


class ShiftCriterion(NamedTuple):
    """The thresholds for a shift. `level` is the family-wise false-positive rate of one call."""

    level: float
    min_log_odds_ratio: float
    min_share_change: float = MIN_SHARE_CHANGE


def compute_log_odds_ratios(
    reference: np.ndarray, current: np.ndarray, reference_rows: int, current_rows: int
) -> np.ndarray:
    """Return each subset's absolute change in log-odds. An empty cell counts as half a row of the larger table."""
    floor = 0.5 / max(reference_rows, current_rows)
    before, after = (
        np.clip(shares, floor, 1 - floor) for shares in (reference / reference_rows, current / current_rows)
    )
    return np.abs(np.log(after / (1 - after)) - np.log(before / (1 - before)))


def find_largest_shift(
    reference: np.ndarray, current: np.ndarray, reference_rows: int, current_rows: int, criterion: ShiftCriterion
) -> int | None:
    """Return the index of the subset with the most significant shift, or None if none meets `criterion`.

    `reference` and `current` are row counts by subset. Given a subset's total, its count in either table is binomial.
    That exact test holds for counts near zero, where chi-squared does not. The level is Bonferroni-corrected.
    """
    is_majority = 2 * (reference + current) > reference_rows + current_rows
    before, after = (
        np.where(is_majority, reference_rows - reference, reference),
        np.where(is_majority, current_rows - current, current),
    )
    total, share = before + after, current_rows / (reference_rows + current_rows)
    p_values = 2 * np.minimum(bdtr(after, total, share), bdtr(before, total, 1 - share))
    ratios = compute_log_odds_ratios(reference, current, reference_rows, current_rows)
    changes = np.abs(current / current_rows - reference / reference_rows)
    is_shift = (ratios >= criterion.min_log_odds_ratio) & (changes >= criterion.min_share_change)
    indices = np.flatnonzero(is_shift & (p_values * len(reference) < criterion.level))
    return int(indices[(ratios * changes)[indices].argmax()]) if len(indices) else None


def scan_bins(
    reference: np.ndarray, current: np.ndarray, ordered_count: int, criterion: ShiftCriterion
) -> tuple[int, int, float, float] | None:
    """Test every bin, and every run of adjacent bins among the first `ordered_count`.

    Return the start and stop index of the run with the largest shift, and its reference and current shares.
    """
    starts, stops = np.triu_indices(ordered_count + 1, 1)
    singles = np.arange(ordered_count, len(reference))
    starts, stops = np.append(starts, singles), np.append(stops, singles + 1)
    before, after = (
        sums[stops] - sums[starts] for sums in (np.append(0, np.cumsum(counts)) for counts in (reference, current))
    )
    index = find_largest_shift(before, after, reference.sum(), current.sum(), criterion)
    if index is None:
        return None
    return (
        int(starts[index]),
        int(stops[index]),
        float(before[index] / reference.sum()),
        float(after[index] / current.sum()),
    )


def count_out_of_range(values: np.ndarray, column: Column) -> np.ndarray:
    """Count the values outside the training range, by [(all, far outside), (below, above)]."""
    if not (edges := find_range_edges(column)):
        return np.zeros((2, 2), np.int64)
    low, high = edges
    margin = NEAR_SPANS * (high - low)
    counts = count_fine_bins(values, (low - margin, low, high, high + margin), column)
    return np.array([[counts[:2].sum(), counts[3:5].sum()], [counts[0], counts[4]]])


def count_reference_out_of_range(stored: Histogram, column: Column, far_shares: np.ndarray) -> np.ndarray:
    """Return the reference's row counts below and above the training range.

    A histogram without fine bins has no such counts. The only training rows outside the range were far outliers,
    so they are assumed to have had their current frequency, up to `MAX_OUTLIER_SHARE`.
    """
    low, high = find_range_edges(column)
    if stored.fine is None:
        row_count = sum(stored.counts)
        limit = max(MAX_OUTLIER_SHARE * row_count, 2)
        return np.array([math.ceil(min(share * row_count, limit)) for share in far_shares])
    edges, counts = stored.fine.edges, stored.fine.counts
    first, last = np.searchsorted(edges, low, "right"), np.searchsorted(edges, high, "left")
    return np.array([sum(counts[:first]), sum(counts[last + 1 : len(edges) + 1])])


class DistributionShift(NamedTuple):
    """The shift of one column, or of the score. Bins that are empty in both tables are omitted."""

    name: str
    bin_names: list[str]
    reference_counts: np.ndarray  # Rows by bin.
    current_counts: np.ndarray
    psi: float
    p_value: float
    drifted: bool
    local: LocalShift | None = None  # What drifted, if the PSI does not show it.


class RuleShift(NamedTuple):
    """The shift in the share of rows on which all of a rule's conditions have a degree of at least 0.5."""

    rule: int
    share_then: float
    share_now: float
    drifted: bool


@dataclass(frozen=True, repr=False)
class DriftResult:
    model: Model
    rows: int
    limit: float
    shifts: list[DistributionShift]  # One per used column, in descending order of PSI.
    score: DistributionShift
    mean_score: float | None
    rule_shifts: list[RuleShift]
    oddities: Counter[tuple[str, str]]
    decision_counts: tuple[int, ...]  # Rows by chosen class. Empty for regression.

    @property
    def psi(self) -> dict[str, float]:
        return {shift.name: shift.psi for shift in self.shifts}

    @property
    def score_psi(self) -> float:
        return self.score.psi

    @property
    def drifted(self) -> list[str]:
        """The columns that have drifted: by their PSI, in a subset of their values, or through a rule."""
        return [shift.name for shift in self.shifts if shift.drifted]

    @property
    def score_drifted(self) -> bool:
        return self.score.drifted

    @property
    def columns(self) -> pd.DataFrame:
        names = ["column", "psi", "p_value", "drifted"]
        records = [dict(zip(names, (s.name, s.psi, s.p_value, s.drifted), strict=True)) for s in self.shifts]
        return records_to_frame(records, names)

    @property
    def bins(self) -> pd.DataFrame:
        records = [{"column": shift.name} | record for shift in self.shifts for record in build_bin_records(shift)]
        return records_to_frame(records, ["column", "bin", "rows_then", "rows_now"], index_levels=2)

    @property
    def rules(self) -> pd.DataFrame:
        return records_to_frame(self.build_rule_records(), ["rule", "if", *RuleShift._fields[1:]])

    def build_rule_records(self) -> list[Record]:
        formatter = ModelFormatter(self.model)
        return [
            {"rule": shift.rule, "if": formatter.format_premise(formatter.rule_base.rules[shift.rule - 1])}
            | shift._asdict()
            for shift in self.rule_shifts
        ]

    def __repr__(self) -> str:
        return f"Drift(rows={self.rows}, score_psi={self.score_psi:.4f}, drifted={self.drifted})"


def build_bin_records(shift: DistributionShift) -> list[Record]:
    counts = zip(shift.bin_names, shift.reference_counts.tolist(), shift.current_counts.tolist(), strict=True)
    return [{"bin": name, "rows_then": reference, "rows_now": current} for name, reference, current in counts]


class _ColumnCounts(NamedTuple):
    bins: np.ndarray
    fine_bins: np.ndarray  # The same as `bins` if the reference has no finer ones.
    out_of_range: np.ndarray  # As from `count_out_of_range`.


class _DriftCounts(NamedTuple):
    row_count: int
    column_counts: list[_ColumnCounts]
    score_counts: _ColumnCounts
    decisions: np.ndarray
    score_sum: np.ndarray
    rule_cases: np.ndarray
    anomalies: Counter[tuple[str, str]]


def measure_drift(model: Model, shards: Shards[Any], read: BlockReader, limit: float = PSI_LIMIT) -> DriftResult:
    """Compare the rows that `read` yields from `shards` with `model.reference`, which must not be None."""
    reference, formatter = model.reference, ModelFormatter(model)
    assert reference is not None
    if not limit > 0:
        raise InputError(f"limit must be a positive PSI, such as {PSI_LIMIT}; got {limit}.")
    counts = shards.total(_compute_shard_drift_counts, read, model)
    if not counts.row_count:
        raise InputError(EMPTY_TABLE_MESSAGE)
    columns = model.scorer.columns
    level = FAMILYWISE_ERROR_RATE / max(len(columns), 1)
    shifts = [
        _measure_shift(column, reference.columns[column.name], current, formatter, limit, level)
        for column, current in zip(columns, counts.column_counts, strict=True)
    ]
    rule_shifts = _measure_rule_shifts(model, counts, limit)
    rule_causes = _list_rule_causes(rule_shifts, formatter)
    shifts = _attribute_rules(shifts, rule_causes)
    score = _measure_score_shift(model, counts, [cause for _, cause in rule_causes], limit)
    if _is_memorizing(model) and not any(shift.drifted for shift in shifts):
        score = score._replace(drifted=False, local=None)
    is_numeric = create_score_column(model).is_numeric
    mean = float(sums_to_floats(counts.score_sum).item()) / counts.row_count if is_numeric else None
    shifts.sort(key=lambda shift: -shift.psi)
    decisions = tuple(counts.decisions.tolist())
    return DriftResult(model, counts.row_count, limit, shifts, score, mean, rule_shifts, counts.anomalies, decisions)


def _scale_odds_ratio(odds_ratio: float, limit: float) -> float:
    """Return the log of `odds_ratio`, scaled to `limit`. A PSI grows with the square of a log odds ratio."""
    return math.log(odds_ratio) * math.sqrt(limit / PSI_LIMIT)


def _measure_shift(
    column: Column, stored: Histogram, observed: _ColumnCounts, formatter: ModelFormatter, limit: float, level: float
) -> DistributionShift:
    counts = np.array([stored.counts, observed.bins])
    names = format_bin_names(stored.edges, column, formatter)
    criterion = ShiftCriterion(level / 2, _scale_odds_ratio(BIN_ODDS_RATIO, limit))
    counts, names, local = _split_out_of_range(counts, names, column, stored, observed, formatter, criterion)
    local = local or _find_local_shift(column, stored.fine or stored, observed.fine_bins, formatter, criterion)
    pooled = _find_rare_categories(counts, len(column.categories))
    if len(pooled) > 1:
        names = [*np.delete(np.array(names, object), pooled), formatter.format_message("more", count=len(pooled))]
        counts = np.column_stack([np.delete(counts, pooled, axis=1), counts[:, pooled].sum(axis=1)])
    occupied = np.flatnonzero(counts.any(axis=0))
    reference, current = counts[:, occupied]
    psi = float(compute_psi_terms(reference, current).sum())
    p_value = compute_homogeneity_p_value(reference, current)
    names = [names[index] for index in occupied]
    drifted = psi >= limit and p_value < level
    return _add_cause(DistributionShift(column.name, names, reference, current, psi, p_value, drifted), local)


def _add_cause(shift: DistributionShift, cause: LocalShift | None) -> DistributionShift:
    return shift if shift.drifted or cause is None else shift._replace(drifted=True, local=cause)


def _split_out_of_range(
    counts: np.ndarray,
    names: list[str],
    column: Column,
    stored: Histogram,
    observed: _ColumnCounts,
    formatter: ModelFormatter,
    criterion: ShiftCriterion,
) -> tuple[np.ndarray, list[str], LocalShift | None]:
    """Add a bin for the rows beyond an end of the training range, if their share has shifted.

    Return `counts`, by [(reference, current), bin], and `names` with that bin, and the shift.
    """
    if not (ends := find_range_edges(column)):
        return counts, names, None
    reference_rows, current_rows = counts.sum(axis=1).tolist()
    current, far_current = observed.out_of_range
    outer_bins = [0, len(stored.edges)]
    reference = count_reference_out_of_range(stored, column, far_current / current_rows)
    if stored.fine is None:
        reference = np.minimum(reference, counts[0, outer_bins])
    side = find_largest_shift(reference, current, reference_rows, current_rows, criterion)
    if side is None:
        return counts, names, None
    name = format_bin_names([ends[side]], column, formatter)[side]
    shift = LocalShift(name, float(reference[side] / reference_rows), float(current[side] / current_rows))
    edges = sorted({*stored.edges, ends[side]})
    if len(edges) == len(stored.edges) or edges[-side] != ends[side]:  # The bins already reach past the range.
        return counts, names, shift
    outside = np.minimum([reference[side], current[side]], counts[:, outer_bins[side]])
    counts = counts.copy()
    counts[:, outer_bins[side]] -= outside
    counts = np.insert(counts, outer_bins[side] + side, outside, axis=1)
    return counts, format_bin_names(edges, column, formatter), shift


def _find_local_shift(
    column: Column, stored: Histogram, current: np.ndarray, formatter: ModelFormatter, criterion: ShiftCriterion
) -> LocalShift | None:
    edges = stored.edges
    ordered_count = len(edges) + 1 if column.is_numeric else 0
    if (result := scan_bins(np.array(stored.counts), current, ordered_count, criterion)) is None:
        return None
    start, stop, share_then, share_now = result
    if start >= ordered_count:
        return LocalShift(format_bin_names(edges, column, formatter)[start], share_then, share_now)
    bounds = [edges[index - 1] for index in (start, stop) if 0 < index < ordered_count]
    return LocalShift(format_bin_names(bounds, column, formatter)[start > 0], share_then, share_now)


def _measure_score_shift(
    model: Model, counts: _DriftCounts, rule_causes: list[LocalShift], limit: float
) -> DistributionShift:
    """Test the score's distribution, the share of each decision, and the rules too rare to show in either."""
    stored, column, formatter = model.reference, create_score_column(model), ModelFormatter(model)
    assert stored is not None
    formatter.columns = {column.name: column}
    shift = _measure_shift(column, stored.score, counts.score_counts, formatter, limit, FAMILYWISE_ERROR_RATE)
    if stored.decision_counts and stored.decision == model.decision:
        reference, current = np.array(stored.decision_counts), counts.decisions
        criterion = ShiftCriterion(FAMILYWISE_ERROR_RATE, _scale_odds_ratio(RULE_ODDS_RATIO, limit), min_share_change=0)
        if (label := find_largest_shift(reference, current, reference.sum(), counts.row_count, criterion)) is not None:
            label = int(reference.argmin()) if len(reference) == 2 else label
            shares = float(reference[label] / reference.sum()), float(current[label] / counts.row_count)
            return _add_cause(shift, LocalShift(f"→ {formatter.format_class(label)}", *shares))
    rare = (cause for cause in rule_causes if min(cause.share_then, 1 - cause.share_then) < RARE_RULE_SHARE)
    return _add_cause(shift, next(rare, None))


def _is_memorizing(model: Model) -> bool:
    """Check whether the model has rules for single training rows, so that new rows score differently without drift."""
    base = model.predictor
    if not isinstance(base, RuleBase):
        return True
    rare_rules = [rule for rule in base.rules if rule.cases < MIN_ROWS_PER_VALUE and rule.kind == "interaction"]
    return len(rare_rules) >= MIN_ROWS_PER_VALUE


def _list_rule_causes(shifts: list[RuleShift], formatter: ModelFormatter) -> list[tuple[set[str], LocalShift]]:
    """Return the columns and the shift of each rule that drifted, those with the fewest columns first."""
    causes = []
    for shift in shifts:
        if shift.drifted:
            rule = formatter.rule_base.rules[shift.rule - 1]
            cause = LocalShift(formatter.format_premise(rule), shift.share_then, shift.share_now)
            causes.append(({condition.column for condition in rule.conditions}, cause))
    return sorted(causes, key=lambda cause: len(cause[0]))


def _attribute_rules(
    shifts: list[DistributionShift], rule_causes: list[tuple[set[str], LocalShift]]
) -> list[DistributionShift]:
    """Mark all the columns of a drifted rule as drifted, unless one of them already explains it."""
    for names, cause in rule_causes:
        if not any(shift.drifted for shift in shifts if shift.name in names):
            shifts = [_add_cause(shift, cause) if shift.name in names else shift for shift in shifts]
    return shifts


def _find_rare_categories(counts: np.ndarray, category_count: int) -> np.ndarray:
    """Return the indices of the categories to pool, since sampling error adds about 1 / rows to the PSI per bin.

    Selecting on both tables' total keeps the homogeneity test unbiased.
    """
    totals = counts[:, :category_count].sum(axis=0)
    expected = totals * (counts.sum(axis=1).min() / counts.sum())
    rarer = np.argsort(-totals, kind="stable")[MIN_UNPOOLED_CATEGORIES:]
    return rarer[expected[rarer] < MIN_UNPOOLED_ROWS]


def _measure_rule_shifts(model: Model, counts: _DriftCounts, limit: float) -> list[RuleShift]:
    base = model.predictor
    if not isinstance(base, RuleBase):
        return []
    ratios = compute_log_odds_ratios(
        np.array([rule.cases for rule in base.rules]), counts.rule_cases, base.rows, counts.row_count
    )
    is_large = (ratios > _scale_odds_ratio(RULE_ODDS_RATIO, limit)).tolist()
    shifts = []
    for index, (rule, cases) in enumerate(zip(base.rules, counts.rule_cases.tolist(), strict=True)):
        table = np.array([[rule.cases, base.rows - rule.cases], [cases, counts.row_count - cases]])
        drifted = is_large[index] and compute_homogeneity_p_value(*table) < FAMILYWISE_ERROR_RATE / base.n_rules
        shifts.append(RuleShift(index + 1, rule.cases / base.rows, cases / counts.row_count, drifted))
    return shifts


def replace_reference(model: Model, shards: Shards[Any], read: BlockReader) -> Model:
    """Return `model` with its reference histograms and rule counts computed from the rows of `shards`."""
    sizes = np.array(shards.map(_count_shard_rows, read))
    if not sizes.any():
        raise InputError(EMPTY_TABLE_MESSAGE)
    offsets = PerShardArgument((np.cumsum(sizes) - sizes).tolist())
    rate = REFERENCE_SAMPLE_ROWS / sizes.sum()
    samples, decision_counts = zip(*shards.map(_sample_sorted_blocks, read, model, offsets, rate), strict=True)
    *values, scores = np.concatenate(samples, axis=1)
    histograms = {column.name: build_histogram(values[i], column) for i, column in enumerate(model.scorer.columns)}
    model = replace(model, reference=build_reference(model, histograms, scores, np.sum(decision_counts, axis=0)))
    base = model.predictor
    if not isinstance(base, RuleBase):
        return model
    counts = shards.total(_compute_shard_drift_counts, read, model)
    rules = tuple(
        replace(rule, cases=cases) for rule, cases in zip(base.rules, counts.rule_cases.tolist(), strict=True)
    )
    return replace(model, predictor=replace(base, rules=rules, rows=counts.row_count))


def _count_shard_rows(state: Any, read: BlockReader) -> int:
    return sum(values.shape[1] for values in read(state))


def _sample_sorted_blocks(
    state: Any, read: BlockReader, model: Model, offset: int, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    blocks = [np.empty((len(model.used_columns), 0))]
    for values in read(state):
        blocks.append(values[:, draw_uniform(0, "reference", offset + np.arange(values.shape[1])) < rate])
        offset += values.shape[1]
    values = np.hstack(blocks)
    scores, decision_counts = compute_scores(model, get_score_label(model), values)
    return np.sort(np.vstack([values, scores])), decision_counts


def _compute_shard_drift_counts(state: Any, read: BlockReader, model: Model) -> _DriftCounts:
    counts = _compute_block_drift_counts(np.empty((len(model.used_columns), 0)), model)
    for values in read(state):
        counts = add_results(counts, _compute_block_drift_counts(values, model))
    return counts


def _count_column(values: np.ndarray, stored: Histogram, column: Column) -> _ColumnCounts:
    counts = count_rows_by_bin(values, stored.edges, column)
    fine_counts = count_fine_bins(values, stored.fine.edges, column) if stored.fine else counts
    return _ColumnCounts(counts, fine_counts, count_out_of_range(values, column))


def _count_rule_cases(values: np.ndarray, model: Model) -> np.ndarray:
    """Count each rule's cases as training did: a value halfway between two lines counts for the upper one only."""
    base, scorer, zeros = model.predictor, model.scorer, np.zeros(values.shape[1], np.int64)
    if not isinstance(base, RuleBase) or not isinstance(scorer, RuleScorer):
        return zeros[:0]
    cases = compute_case_sums(scorer, values, zeros, zeros)[:, 0]
    for effect in base.main_effects:
        conditions = [line.condition for line in effect.lines if line.condition and line.condition.word]
        words = list(map(base.get_word, conditions))
        tied = [i for i, (lower, upper) in enumerate(pairwise(words)) if lower.falls and lower.falls == upper.rises]
        if tied:
            holds = (
                compile_conditions(conditions, scorer.columns, base.words, base.curve).compute_degrees(values) >= 0.5
            )
            tie_counts: dict[object, int] = {
                (conditions[i],): int(np.count_nonzero(holds[i] & holds[i + 1])) for i in tied
            }
            cases -= [tie_counts.get(r.conditions, 0) if r.kind == "main_effect" else 0 for r in base.rules]
    return cases


def _compute_block_drift_counts(values: np.ndarray, model: Model) -> _DriftCounts:
    reference, scorer = model.reference, model.scorer
    assert reference is not None
    scores, decisions = compute_scores(model, reference.label, values)
    return _DriftCounts(
        row_count=len(scores),
        column_counts=[
            _count_column(column_values, reference.columns[column.name], column)
            for column_values, column in zip(values, scorer.columns, strict=True)
        ],
        score_counts=_count_column(scores, reference.score, create_score_column(model)),
        decisions=decisions,
        score_sum=compute_exact_sums(scores[None]),
        rule_cases=_count_rule_cases(values, model),
        anomalies=count_anomalies(values, scorer.columns),
    )
