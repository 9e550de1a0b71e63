"""Split conformal calibration: prediction sets for classifiers, and intervals for regressors.

Sets use the least ambiguous score (Vovk, Gammerman and Shafer 2005; Sadinle et al. 2019), and intervals use scaled
residuals (Lei et al. 2018). For both, shards count the rounded scores and the driver takes an order statistic. The
rounding is conservative: it can only widen a set or an interval.
"""

import math
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fuzzy_core.dataset.source import ColumnRoles, Rows, Source
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.metrics import (
    MAX_TARGET_MAGNITUDE,
    compute_metrics,
    load_classification_rows,
    load_regression_rows,
)
from fuzzy_core.model.decision import ConformalIntervals, ConformalSets
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.shards import Shards

MANTISSA_STEPS = 2**12

PROBABILITY_STEPS = 100_000
PROBABILITY_GRID = np.arange(PROBABILITY_STEPS + 1) / PROBABILITY_STEPS
UNKNOWN_CLASS_STEP = -1  # For a row whose class the model lacks, so that no set contains it.


class ResidualCounts(NamedTuple):
    """Row counts by rounded-down scaled residual (`lower_tail`) and negated residual (`upper_tail`)."""

    lower_tail: Counter[float]
    upper_tail: Counter[float]
    negative_target_count: int


def calibrate_conformal(
    model: Model, held_out: Shards[Source], roles: ColumnRoles, level: float, by_class: bool = False
) -> Model:
    """Return `model` with sets or intervals whose coverage is `level`. Row weights are ignored."""
    if not 0 < level < 1:
        raise InputError(f"The conformal level must be between 0 and 1, such as 0.9; got {level}.")
    if not model.is_regression:
        return replace(model, conformal=_fit_sets(model, held_out, roles, level, by_class))
    if by_class:
        raise InputError(f"The model predicts the number {model.target!r}, so it cannot be calibrated by class.")
    return replace(model, intervals=_fit_intervals(model, held_out, roles, level))


def _fit_sets(
    model: Model, held_out: Shards[Source], roles: ColumnRoles, level: float, by_class: bool
) -> ConformalSets:
    rows, class_indices = load_classification_rows(model, held_out, roles)
    class_steps = rows.total(_count_probability_steps, model, class_indices)
    all_steps: Counter[int] = Counter()
    for steps in class_steps:
        all_steps.update(steps)
    _check_row_count(all_steps.total(), level, "sets")

    def find_floor(steps: Counter[int]) -> float:
        rank = _compute_rank(steps.total(), level)
        step = _find_order_statistic(steps, rank) if rank else 0  # A class with too few rows is in every set.
        if step == UNKNOWN_CLASS_STEP:
            raise InputError(f"Too many held-out rows are of classes that the model lacks to reach level={level}.")
        return float(PROBABILITY_GRID[step])

    floors = map(find_floor, class_steps[:-1]) if by_class else [find_floor(all_steps)] * len(model.classes)
    return ConformalSets(float(level), tuple(floors), all_steps.total(), bool(by_class))


def _fit_intervals(model: Model, held_out: Shards[Source], roles: ColumnRoles, level: float) -> ConformalIntervals:
    """Fit equal-tailed intervals, or symmetric ones for Poisson and Tweedie, whose lowest residuals are zeros."""
    lower_tail, upper_tail, negative_count = load_regression_rows(model, held_out, roles).total(
        _count_shard_residuals, model
    )
    row_count, power = lower_tail.total(), _get_scale_power(model)
    _check_row_count(row_count, level, "intervals")
    rank = _compute_rank(row_count, level)
    if 0 < power < 1 or rank < 2:
        both_tails = Counter(
            {end: count for tail in (lower_tail, upper_tail) for end, count in tail.items() if end < 0}
        )
        low = _find_order_statistic(both_tails + Counter({0.0: row_count}), rank)
        high = -low
    else:
        low = _find_order_statistic(lower_tail, rank // 2)
        high = -_find_order_statistic(upper_tail, rank - rank // 2)
    floor = 0.0 if power or not negative_count else None
    return ConformalIntervals(float(level), row_count, low + 0.0, high + 0.0, power, floor)


def _compute_rank(row_count: int, level: float) -> int:
    """Return the rank of the conformal quantile, floor((n + 1) * (1 - level)), without rounding error."""
    return math.floor((row_count + 1) * (1 - Fraction(str(level))))


def _check_row_count(row_count: int, level: float, output_name: str) -> None:
    if not _compute_rank(row_count, level):
        min_rows = math.ceil(1 / (1 - Fraction(str(level)))) - 1
        raise InputError(
            f"Conformal {output_name} at level {level} need at least {min_rows:,} held-out rows, and there are "
            f"{row_count:,}. Give more rows, or a lower level."
        )


def _find_order_statistic[Score: float](counts: Counter[Score], rank: int) -> Score:
    values = sorted(counts)
    return values[np.searchsorted(np.cumsum([counts[value] for value in values]), rank)]


def check_not_training_data(model: Model, shards: Shards[Source], roles: ColumnRoles) -> None:
    """Raise InputError if the model or an ancestor learned from rows of this table."""
    if detect_training_rows(model, shards, roles):
        raise InputError(
            f"The table holds rows that the model was fitted on, and they would make its "
            f"{'intervals' if model.is_regression else 'sets'} too small. Give rows that it never saw, or train with "
            "conformal_level, which holds some back."
        )


def detect_training_rows(model: Model, shards: Shards[Source], roles: ColumnRoles) -> bool:
    """Check whether the table overlaps the model's row filter, or reproduces its rules' training counts."""
    if model.seen_rows and model.seen_rows.detect_overlap(load_labeled_data(shards, roles).shards):
        return True
    base = model.predictor
    if not isinstance(base, RuleBase) or not any(rule.conditions and rule.correct < rule.cases for rule in base.rules):
        return False  # Such counts could repeat by chance.
    sums = compute_metrics(model, shards, roles).sums
    counts = [rule.cases if model.is_regression else [rule.cases, rule.correct] for rule in base.rules]
    return sums.rule_cases.tolist() == counts and (not model.is_regression or sums.row_count == base.rows)


def _count_probability_steps(rows: Rows, model: Model, class_indices: np.ndarray) -> list[Counter[int]]:
    """Count each class's rows by the grid step of their true-class probability. Unknown classes come last."""
    stride = len(model.classes) + 1
    counts: list[Counter[int]] = [Counter() for _ in range(stride)]
    for block in rows.iter_blocks(model.scorer.columns):
        labels, (probabilities, _) = class_indices[block.labels], model.scorer(block.values)
        is_known = labels < len(model.classes)
        steps = np.searchsorted(PROBABILITY_GRID, probabilities[np.arange(len(labels)), labels * is_known], "right") - 1
        keys, key_counts = np.unique(
            np.where(is_known, steps, UNKNOWN_CLASS_STEP) * stride + labels, return_counts=True
        )
        for key, count in zip(keys.tolist(), key_counts.tolist(), strict=True):
            counts[key % stride][key // stride] += count
    return counts


def _get_scale_power(model: Model) -> float:
    assert model.regression_target
    return model.regression_target.variance_power / 2


def _count_shard_residuals(rows: Rows, model: Model) -> ResidualCounts:
    lower_tail: Counter[float] = Counter()
    upper_tail: Counter[float] = Counter()
    negative_count = 0
    for block in rows.iter_blocks(model.scorer.columns):
        assert block.targets is not None
        predictions = model.predict_targets(block.values, block.exposure, block.offsets)
        targets = block.targets.clip(-MAX_TARGET_MAGNITUDE, MAX_TARGET_MAGNITUDE)
        residuals = (targets - predictions) / predictions ** _get_scale_power(model)
        lower_tail.update(_count_rounded_down(residuals))
        upper_tail.update(_count_rounded_down(-residuals))
        negative_count += int((block.targets < 0).sum())
    return ResidualCounts(lower_tail, upper_tail, negative_count)


def _count_rounded_down(values: np.ndarray) -> dict[float, int]:
    mantissas, exponents = np.frexp(values)
    rounded = np.ldexp(np.floor(mantissas * MANTISSA_STEPS) / MANTISSA_STEPS, exponents)
    distinct, counts = np.unique(rounded, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
