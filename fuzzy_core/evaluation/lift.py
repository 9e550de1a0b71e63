"""Actual against expected outcomes with 95% intervals, by segment, by prediction (lift) and by disagreement."""

import math
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.source import Rows
from fuzzy_core.dataset.targets import convert_numeric_column, format_label, validate_offsets
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.evaluation.metrics import MAX_TARGET_MAGNITUDE, divide_or_nan
from fuzzy_core.evaluation.proportions import Z_95, Proportion
from fuzzy_core.evaluation.segments import Segmentation
from fuzzy_core.export.tables import Record
from fuzzy_core.model.decision import find_class_index
from fuzzy_core.model.model import Model
from fuzzy_core.monitoring.histograms import assign_bins
from fuzzy_core.numerics import compute_exact_sums, sums_to_floats
from fuzzy_core.shards import Shards

LIFT_GROUPS = 10
LIFT_SAMPLE_ROWS = 100_000  # From which the groups' edges are estimated.
OUTCOME_FIELDS = (
    *("rows", "exposure", "actual_total", "expected_total", "actual", "predicted"),
    *("ratio", "ratio_lower", "ratio_upper"),
)


class OutcomeSums(NamedTuple):
    """Sums over a group of rows with the weight w. For two classes, the outcome is 1 in the positive class."""

    row_count: float
    weight: float
    exposure: float
    actual: float
    expected: float
    compared: float  # The total that the other model or tariff expects.
    squared_residuals: float  # This and the following are weighted by w squared.
    variance: float  # Under the model's loss, with a dispersion of 1.
    squared_weight: float
    squared_weight_actual: float


class ScoredRows(NamedTuple):
    """A shard's rows, with their outcomes and their predictions per unit of exposure."""

    rows: Rows
    outcomes: np.ndarray
    rates: np.ndarray
    compared: np.ndarray | None


class OutcomeTables:
    """Sums outcomes by groups of rows, and converts the sums to records.

    `label` is the positive class of a binary model, and `is_positive` marks it among the table's classes.
    `compare` is another model, or the name of a column of predictions per unit of exposure.
    """

    def __init__(
        self, model: Model, rows: Shards[Rows], label: int | None, is_positive: np.ndarray, compare: Model | str | None
    ) -> None:
        self._target, self._row_count = model.regression_target, sum(rows.map(len))
        self._scored = rows.derive(_score_rows, model, label, is_positive, compare)
        self._power = self._target.variance_power if self._target else None
        (self._total,) = _to_outcome_sums(self._scored.total(_sum_by_rank, np.empty(0), False, self._power))

    def sum_segments(self, segmentation: Segmentation) -> list[OutcomeSums]:
        return _to_outcome_sums(self._scored.total(_sum_by_segment, segmentation, self._power))

    def build_lift_records(self, is_double: bool) -> list[Record]:
        """Tabulate groups of equal exposure, in ascending order of prediction or, if `is_double`, of disagreement."""
        parts = self._scored.map(_sample_keys, LIFT_SAMPLE_ROWS / self._row_count, is_double, self._power)
        keys, weights = np.concatenate(parts, axis=1)
        levels = np.arange(1, LIFT_GROUPS) / LIFT_GROUPS
        edges = np.unique(np.quantile(keys, levels, weights=weights, method="inverted_cdf"))
        groups = _to_outcome_sums(self._scored.total(_sum_by_rank, edges, is_double, self._power))
        # A tariff includes expenses and profit, so under a log link only its relativities are compared.
        scale = divide_or_nan(self._total.expected, self._total.compared) if self._power else 1.0
        return [
            {"group": number}
            | self.build_record(sums)
            | ({"compared": scale * sums.compared / sums.exposure} if is_double else {})
            for number, sums in enumerate((sums for sums in groups if sums.row_count), 1)
        ]

    def build_record(self, sums: OutcomeSums) -> Record:
        """Return the `OUTCOME_FIELDS`. In the totals, the table's weights average 1."""
        unit = self._total.weight / self._total.row_count
        totals = (amount / unit for amount in (sums.exposure, sums.actual, sums.expected))
        means = (divide_or_nan(amount, sums.exposure) for amount in (sums.actual, sums.expected))
        values = round(sums.row_count), *totals, *means, *self._compute_ratio(sums)
        return dict(zip(OUTCOME_FIELDS, values, strict=True))

    def _compute_ratio(self, sums: OutcomeSums) -> tuple[float, float, float]:
        """Return actual over expected, and its interval.

        The variance of a numeric total is the larger of the group's own and the loss's at the table's dispersion,
        since a thin group with no claims has almost no residuals.
        """
        if not sums.expected or (self._target and self._target.loss == "quantile"):
            return math.nan, math.nan, math.nan
        ratio = sums.actual / sums.expected
        if self._target is None:
            _, lower, upper = Proportion.from_weights(sums.actual, sums.weight, sums.squared_weight)
            return ratio, lower * sums.weight / sums.expected, upper * sums.weight / sums.expected
        pooled = sums.variance / self._total.variance * self._total.squared_residuals
        if not self._target.is_logarithmic:
            radius = Z_95 * math.sqrt(max(pooled, sums.squared_residuals)) / abs(sums.expected)
            return ratio, ratio - radius, ratio + radius
        # A score interval: the true ratios r with (ratio - r)^2 <= 2 * shift * r, as the variance grows with r.
        variance = max(pooled, sums.squared_residuals / max(ratio, 1))
        shift = (Z_95 * math.sqrt(variance) / sums.expected) ** 2 / 2
        radius = math.sqrt(shift * (shift + 2 * ratio))
        return ratio, max(ratio + shift - radius, 0.0), ratio + shift + radius


def _to_outcome_sums(sums: np.ndarray) -> list[OutcomeSums]:
    return list(map(OutcomeSums._make, sums_to_floats(sums).tolist()))


def _predict_rates(rows: Rows, model: Model, label: int | None, offsets: np.ndarray | None) -> np.ndarray:
    """Return each row's prediction per unit of exposure, or its probability of the class `label`."""
    blocks = (block.values for block in rows.iter_blocks(model.scorer.columns))
    if (target := model.regression_target) is None:
        return np.concatenate([np.empty(0), *(model.scorer(values)[0][:, label or 0] for values in blocks)])
    return target.apply_offsets(np.concatenate([np.empty(0), *map(model.predict_targets, blocks)]), offsets)


def _read_numbers(rows: Rows, name: str, role: str) -> np.ndarray:
    if name not in (names := rows.source.schema.names):
        raise InputError(f"The table has no column {name!r} for the {role}.{format_suggestion(name, names)}")
    batches = rows.source.iter_batches([name])
    return np.concatenate([np.empty(0), *(convert_numeric_column(batch[0], name, role) for batch in batches)])


def _predict_compared(rows: Rows, model: Model, label: int | None, compare: Model | str) -> np.ndarray:
    if isinstance(compare, Model):
        if compare.is_regression != model.is_regression:
            raise InputError("compare must be a model of the same kind of target: both numeric, or both of classes.")
        if label is not None:
            label = find_class_index(format_label(model.classes[label]), compare.classes, "compare")
        offsets = None
        if (target := compare.regression_target) and (name := target.offset):
            offsets = validate_offsets(_read_numbers(rows, name, "offset"), name, target.is_logarithmic)
        return _predict_rates(rows, compare, label, offsets)
    values, target = _read_numbers(rows, compare, "comparison"), model.regression_target
    if target is None:
        is_valid, requirement = (values >= 0) & (values <= 1), "probabilities"
    elif target.is_logarithmic:
        is_valid, requirement = (values >= 0) & np.isfinite(values), "finite numbers of zero or more"
    else:
        is_valid, requirement = np.isfinite(values), "finite numbers"
    if not is_valid.all():
        raise InputError(f"compare must hold {requirement} in every row, but one is {values[~is_valid][0]:g}.")
    return values


def _score_rows(
    rows: Rows, model: Model, label: int | None, is_positive: np.ndarray, compare: Model | str | None
) -> ScoredRows:
    outcomes = is_positive[rows.labels].astype(float) if rows.targets is None else rows.targets
    compared = None if compare is None else _predict_compared(rows, model, label, compare)
    return ScoredRows(rows, outcomes, _predict_rates(rows, model, label, rows.offsets), compared)


def _compute_keys(scored: ScoredRows, is_double: bool, power: float | None) -> np.ndarray:
    """Return what orders the rows. Disagreement is a difference under the identity link, and otherwise a ratio."""
    if not is_double:
        return scored.rates
    assert scored.compared is not None
    if power == 0:
        return scored.rates - scored.compared
    return scored.rates / np.maximum(scored.compared, 1 / MAX_TARGET_MAGNITUDE)


def _sample_keys(scored: ScoredRows, rate: float, is_double: bool, power: float | None) -> np.ndarray:
    """Return a sample by [(key, weight times exposure), row]."""
    rows = scored.rows
    mask = rows.draw_sample_mask(np.full(len(rows.class_scale), rate), 0, "lift")
    weights = rows.compute_float_weights(slice(0, len(rows))) * (1.0 if rows.exposure is None else rows.exposure)
    return np.array([_compute_keys(scored, is_double, power)[mask], weights[mask]])


def _sum_by_rank(scored: ScoredRows, edges: np.ndarray, is_double: bool, power: float | None) -> np.ndarray:
    return _sum_groups(scored, np.searchsorted(edges, _compute_keys(scored, is_double, power)), len(edges) + 1, power)


def _sum_by_segment(scored: ScoredRows, segmentation: Segmentation, power: float | None) -> np.ndarray:
    column, edges, names = segmentation
    bins = [assign_bins(b.values[0], edges, column) for b in scored.rows.iter_blocks([column])]
    return _sum_groups(scored, np.concatenate([np.empty(0, np.uint8), *bins]), len(names), power)


def _sum_groups(scored: ScoredRows, groups: np.ndarray, group_count: int, power: float | None) -> np.ndarray:
    """Return exact sums by [group, field of `OutcomeSums`]. `power` is the variance power, or None for classes."""
    rows, sums = scored.rows, np.zeros((group_count, len(OutcomeSums._fields)), object)
    for span in rows.iter_slices():
        weights = rows.compute_integer_weights(span).astype(float)
        ones = np.ones(len(weights))
        exposure = ones if rows.exposure is None else rows.exposure[span]
        compared = 0 * ones if scored.compared is None else scored.compared[span]
        actual, rates, compared = np.clip(
            [scored.outcomes[span], scored.rates[span], compared], -MAX_TARGET_MAGNITUDE, MAX_TARGET_MAGNITUDE
        )
        variance = rates * (1 - rates) if power is None else exposure * rates**power
        linear = weights * np.array([ones, exposure, actual, rates * exposure, compared * exposure])
        squared = weights**2 * np.array([(actual - rates * exposure) ** 2, variance, ones, actual])
        sums += compute_exact_sums(np.vstack([ones, linear, squared]), groups[span], group_count)
    return sums
