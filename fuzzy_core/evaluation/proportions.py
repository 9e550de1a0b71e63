"""Proportions and their ratios with 95% intervals, and each group's rates of selection and of errors."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fuzzy_core.export.tables import Record

Z_95 = 1.959964
FAIRNESS_FIELDS = (
    *("column", "segment", "measure", "reference"),
    *("rate", "rate_lower", "rate_upper", "ratio", "ratio_lower", "ratio_upper"),
)


def compute_wilson_interval(share: np.ndarray | float, count: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% score interval of Wilson (1927) for a proportion `share` of `count` trials."""
    shrinkage = Z_95**2 / np.asarray(count)
    center, radius = share + shrinkage / 2, np.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4)
    return np.maximum((center - radius) / (1 + shrinkage), 0), np.minimum((center + radius) / (1 + shrinkage), 1)


class Proportion(NamedTuple):
    rate: float
    lower: float
    upper: float

    @classmethod
    def from_weights(cls, successes: float, weight: float, squared_weight: float) -> Proportion:
        """Estimate from sums over rows. The trials are Kish's effective sample size."""
        if weight <= 0 or squared_weight <= 0:
            return cls(math.nan, math.nan, math.nan)
        rate = min(successes / weight, 1.0)
        lower, upper = compute_wilson_interval(rate, weight**2 / squared_weight)
        return cls(rate, min(float(lower), rate), max(float(upper), rate))

    def compute_ratio(self, reference: Proportion) -> tuple[float, float, float]:
        """Return the ratio to an independent `reference`, and its MOVER interval from the two Wilson intervals."""
        if math.isnan(self.rate) or not reference.rate > 0:
            return math.nan, math.nan, math.nan
        inverse_bound = reference._compute_lower_ratio(self)
        upper = 1 / inverse_bound if inverse_bound else math.inf
        return self.rate / reference.rate, self._compute_lower_ratio(reference), upper

    def _compute_lower_ratio(self, other: Proportion) -> float:
        """Return the lower root r of (p - r * q)^2 = (p - p_lower)^2 + r^2 * (q_upper - q)^2."""
        quadratic = other.upper * (2 * other.rate - other.upper)
        linear, constant = self.rate * other.rate, self.lower * (2 * self.rate - self.lower)
        return constant / (linear + math.sqrt(max(linear**2 - quadratic * constant, 0))) if constant else 0.0


def compute_group_rates(
    confusion: np.ndarray, label: int | None, squared_weight: float, positive_squared_weight: float
) -> dict[str, Proportion]:
    """Return a group's rates from its weights by [true class, chosen class]. `label` is the positive class of two."""
    weight = float(confusion.sum())
    rates = {"error_rate": Proportion.from_weights(weight - float(confusion.trace()), weight, squared_weight)}
    if label is None:
        return rates
    chosen, positive = confusion.sum(axis=0).tolist(), confusion[label].tolist()
    negative = (confusion.sum(axis=0) - confusion[label]).tolist()
    return {
        "flagged": Proportion.from_weights(chosen[label], weight, squared_weight),
        "not_flagged": Proportion.from_weights(chosen[1 - label], weight, squared_weight),
        "false_positive_rate": Proportion.from_weights(
            negative[label], sum(negative), squared_weight - positive_squared_weight
        ),
        "false_negative_rate": Proportion.from_weights(positive[1 - label], sum(positive), positive_squared_weight),
    } | rates


def build_fairness_records(column: str, rates: Mapping[str, Mapping[str, Proportion]], reference: str) -> list[Record]:
    """Compare `rates`, by segment and measure, with those of the segment `reference`, whose ratios have no interval."""
    records: list[Record] = []
    for segment, by_measure in rates.items():
        for measure, rate in by_measure.items():
            is_reference = segment == reference
            ratio = (1.0, math.nan, math.nan) if is_reference else rate.compute_ratio(rates[reference][measure])
            values = column, segment, measure, reference, *rate, *ratio
            records.append(dict(zip(FAIRNESS_FIELDS, values, strict=True)))
    return records
