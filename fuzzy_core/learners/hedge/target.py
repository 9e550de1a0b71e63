"""What a fit predicts: how a table's targets reach the loss, and how the loss's weights reach a saved model.

A numeric target is standardized for the loss, so that one set of constants serves any units.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.outliers import Clipping, TargetLimits, find_target_limits, sample_targets
from fuzzy_core.dataset.source import RowBlock, Rows
from fuzzy_core.dataset.targets import Label, absorb_offsets, format_label, validate_offsets
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Curve
from fuzzy_core.losses import GammaLoss, Loss, PinballLoss, PoissonLoss, SquaredErrorLoss, TweedieLoss, create_log_loss
from fuzzy_core.model.decision import find_class_index
from fuzzy_core.model.inference import RuleScorer, argmax_rows
from fuzzy_core.model.rule_base import InferenceConfig, RegressionTarget, RuleBase
from fuzzy_core.numerics import EXACT_SUM_SCALE, compute_exact_sums, compute_log_probabilities

SUM_BITS = 56  # Leaves int64 room for a mean of 128 a row.
MAX_FRACTION_BITS = 30
LOG_ODDS_DECIMALS = 3
SIGNS = {"higher": 1, "lower": -1, "1": 1, "-1": -1}
MIN_EXPOSURE_SHARE = 1e-3  # Of the median exposure. The loss raises smaller exposures to it, which bounds their rates.
QUANTILE_BANDWIDTH = 0.15  # Of the smoothing in the search, as a share of the targets' mean absolute deviation.


@dataclass(frozen=True)
class Response(ABC):
    """A saved raw score is `raw_shift` plus `raw_scale` times the score that the loss sees."""

    loss: Loss
    row_count: int
    mean_weight: float
    means: np.ndarray  # By [output]: the weighted mean of its targets.
    decimals: int  # Of a saved weight.

    @property
    def unit(self) -> float:
        """The integer that stands for 1 in a sum over rows. It is a square, and 2^22 at 10^10 rows."""
        return 4.0 ** (min(SUM_BITS - self.row_count.bit_length(), MAX_FRACTION_BITS) // 2)

    @property
    def raw_shift(self) -> float:
        return 0.0

    @property
    def raw_scale(self) -> float:
        return 1.0

    @property
    def clips_targets(self) -> bool:
        """Whether `get_targets_and_weights` alters any target, so that weights fitted to those must not be saved."""
        return False

    def compute_baseline(self) -> np.ndarray:
        """Return the intercepts of a model without features, by [output]."""
        return self.loss.compute_baseline(self.means)

    def to_fixed_point(self, amounts: np.ndarray) -> np.ndarray:
        return np.rint(amounts * self.unit).astype(np.int64)

    @abstractmethod
    def get_targets_and_weights(self, block: RowBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets as the loss sees them, and weights that average 1 over the table."""

    @abstractmethod
    def parse_outcome(self, outcome: Label, setting: str) -> tuple[int, int]:
        """Return the output and the sign of a rule for the `outcome` that a user gave in `setting`."""

    @abstractmethod
    def create_empty_base(self, curve: Curve) -> RuleBase:
        """Return a rule base without rules, whose baseline is yet to be set."""

    @abstractmethod
    def score_rows(self, scorer: RuleScorer, values: np.ndarray, block: RowBlock) -> tuple[np.ndarray, ...]:
        """Return by [row] the loss, the error, and what the error is a share of. The rest is accuracy or R squared."""


@dataclass(frozen=True)
class ClassResponse(Response):
    """Two classes have one output, the log-odds of the second, which a rule for the first lowers."""

    classes: tuple[Label, ...]
    prior: tuple[float, ...]

    @classmethod
    def from_dataset(cls, data: Dataset) -> ClassResponse:
        loss, weight_sums = create_log_loss(len(data.classes)), data.class_weight_sums
        means, mean_weight = weight_sums[-loss.output_count :] / weight_sums.sum(), weight_sums.sum() / data.row_count
        return cls(loss, data.row_count, mean_weight, means, LOG_ODDS_DECIMALS, data.classes, data.prior)

    def get_targets_and_weights(self, block: RowBlock) -> tuple[np.ndarray, np.ndarray]:
        return block.labels.astype(float), block.weights / self.mean_weight

    def parse_outcome(self, outcome: Label, setting: str) -> tuple[int, int]:
        label = find_class_index(outcome, self.classes, setting)
        return (0, 2 * label - 1) if self.loss.output_count == 1 else (label, 1)

    def create_empty_base(self, curve: Curve) -> RuleBase:
        return RuleBase((), {}, curve, InferenceConfig(from_prior=True), self.prior, baseline=(0.0,) * len(self.prior))

    def score_rows(self, scorer: RuleScorer, values: np.ndarray, block: RowBlock) -> tuple[np.ndarray, ...]:
        probabilities, _ = scorer(values)
        of_labels = probabilities[np.arange(len(block.labels)), block.labels]
        errors = argmax_rows(probabilities) != block.labels
        return -compute_log_probabilities(of_labels), errors, np.ones(len(errors))


class Moments(NamedTuple):
    """Weighted moments of the target per unit of exposure."""

    mean_weight: float
    mean: float
    deviation: float


@dataclass(frozen=True)
class RateConverter:
    """Converts rows to targets per unit of exposure and their weights. Typing errors get the weight 0."""

    limits: TargetLimits
    clipping: Clipping
    min_exposure: float = 0.0
    weighs_exposure: bool = True  # False for a quantile, whose share is one of rows and not of exposure.
    weight_power: float = 0.0  # See `compute_offset_weights`.

    def compute_offset_weights(self, block: RowBlock) -> np.ndarray | float:
        """Return the factors that make an offset in the exposure equivalent to one in the score.

        With variance power p, the deviance of (y, m * exp(o)) is exp(o) ** (2 - p) times that of (y / exp(o), m). The
        exposure supplies one factor exp(o), so `weight_power` is 1 - p. It is 0 under the identity link.
        """
        return 1.0 if block.offsets is None else np.exp(self.weight_power * block.offsets)

    def convert_block(self, block: RowBlock) -> tuple[np.ndarray, np.ndarray]:
        targets, is_valid = self.limits.clip_targets(block, self.clipping)
        exposure = 1.0 if block.exposure is None else np.maximum(block.exposure, self.min_exposure)
        weights = block.weights * is_valid * self.compute_offset_weights(block)
        return targets / exposure, weights * (exposure if self.weighs_exposure else 1.0)

    def compute_moments(self, data: Dataset) -> Moments:
        weight, total = data.shards.total(_sum_powers, self, 0.0, 1.0, (0, 1))
        mean = total / weight
        span = max(data.shards.map(_find_max_deviation, self, mean)) or abs(mean) or 1.0
        (squares,) = data.shards.total(_sum_powers, self, mean, span, (2,))
        return Moments(weight / (EXACT_SUM_SCALE * data.row_count), mean, span * (math.sqrt(squares / weight) or 1))


@dataclass(frozen=True)
class NumericResponse(Response):
    """Its targets choose the structure, and so have their extreme values compressed, until `remove_clipping`."""

    target: RegressionTarget
    rates: RateConverter
    center: float  # 0 under a log link.
    scale: float
    resolution: float  # The least difference between two sampled rates.
    unclipped: Moments  # Of the rates that the saved weights are fitted to.

    @classmethod
    def from_dataset(cls, data: Dataset, target: RegressionTarget) -> NumericResponse:
        """Describe the target of `data`, which has been through `absorb_dataset_offsets`."""
        _check_range(data, target.loss)
        sample = sample_targets(data)
        assert sample.exposure is not None
        is_mean = target.loss != "quantile"
        typical_exposure = float(np.median(sample.exposure)) if is_mean else 0.0
        limits = find_target_limits(data, sample, typical_exposure)
        weight_power = 1 - target.variance_power if target.is_logarithmic else 0.0
        rates = RateConverter(limits, "structure", MIN_EXPOSURE_SHARE * typical_exposure, is_mean, weight_power)
        moments = rates.compute_moments(data)
        unclipped = dataclasses.replace(rates, clipping="weights").compute_moments(data) if limits.clips else moments
        center, scale = _choose_standardization(target, moments)
        sampled, weights = rates.convert_block(sample)
        return cls(
            loss=_create_loss(target, (sampled - center) / scale, weights),
            row_count=data.row_count,
            mean_weight=moments.mean_weight,
            means=np.array([(moments.mean - center) / scale]),
            decimals=LOG_ODDS_DECIMALS + 1 - (0 if target.is_logarithmic else math.floor(math.log10(scale))),
            target=target,
            rates=rates,
            center=center,
            scale=scale,
            resolution=float(np.diff(np.unique(sampled)).min(initial=scale)),
            unclipped=unclipped,
        )

    @property
    def raw_shift(self) -> float:
        return math.log(self.scale) if self.target.is_logarithmic else self.center

    @property
    def raw_scale(self) -> float:
        return 1.0 if self.target.is_logarithmic else self.scale

    @property
    def clips_targets(self) -> bool:
        return self.rates.limits.clips

    def remove_clipping(self) -> NumericResponse:
        """Return the response that the saved weights are fitted to, standardized by its own moments."""
        center, scale = _choose_standardization(self.target, self.unclipped)
        means = np.array([(self.unclipped.mean - center) / scale])
        rates = dataclasses.replace(self.rates, clipping="weights")
        return dataclasses.replace(self, rates=rates, center=center, scale=scale, means=means)

    def get_targets_and_weights(self, block: RowBlock) -> tuple[np.ndarray, np.ndarray]:
        rates, weights = self.rates.convert_block(block)
        return (rates - self.center) / self.scale, weights / self.mean_weight

    def parse_outcome(self, outcome: Label, setting: str) -> tuple[int, int]:
        text = format_label(outcome)
        if text.casefold() not in SIGNS:
            raise InputError(f"{setting} says {text!r}, but a numeric target can only get 'higher' or 'lower'.")
        return 0, SIGNS[text.casefold()]

    def create_empty_base(self, curve: Curve) -> RuleBase:
        inference = InferenceConfig(link="log" if self.target.is_logarithmic else "identity")
        return RuleBase((), {}, curve, inference, (self.unclipped.mean,), baseline=(0.0,), target=self.target)

    def score_rows(self, scorer: RuleScorer, values: np.ndarray, block: RowBlock) -> tuple[np.ndarray, ...]:
        response = self.remove_clipping()
        targets, _ = response.get_targets_and_weights(block)
        raw = (scorer.compute_raw_scores(values)[0] - response.raw_shift) / response.raw_scale
        estimates = np.exp(raw) if self.target.is_logarithmic else raw
        deviation = self.unclipped.deviation / response.scale
        errors, deviations = (np.square((targets - each) / deviation) for each in (estimates, response.means[0]))
        return self.loss.compute_loss(targets, raw), errors, deviations


def absorb_dataset_offsets(data: Dataset, target: RegressionTarget) -> Dataset:
    """Move any offsets into the exposure (log link) or the targets, so that every rate is that at an offset of 0."""
    if target.offset is None:
        return data
    return dataclasses.replace(data, shards=data.shards.derive(_absorb_shard_offsets, target))


def _absorb_shard_offsets(rows: Rows, target: RegressionTarget) -> Rows:
    assert rows.targets is not None and rows.offsets is not None and target.offset is not None
    offsets = validate_offsets(rows.offsets, target.offset, target.is_logarithmic)
    targets, exposure = absorb_offsets(rows.targets, rows.exposure, offsets, target.is_logarithmic)
    return dataclasses.replace(rows, targets=targets, exposure=exposure)


def _choose_standardization(target: RegressionTarget, moments: Moments) -> tuple[float, float]:
    """Return the center and the scale."""
    return (0.0, moments.mean) if target.is_logarithmic else (moments.mean, moments.deviation)


def _check_range(data: Dataset, loss: str) -> None:
    assert data.target is not None
    low, name = data.target.low, data.summary.target
    if loss == "poisson" and low < 0:
        raise InputError(f"The Poisson loss is for counts, which cannot be negative, but {name!r} holds {low:g}.")
    if loss == "tweedie" and low < 0:
        raise InputError(f"The Tweedie loss needs amounts of zero or more, but {name!r} holds {low:g}.")
    if loss == "gamma" and low <= 0:
        raise InputError(f"The gamma loss needs amounts above zero, but {name!r} holds {low:g}. Leave those rows out.")


def _create_loss(target: RegressionTarget, standardized: np.ndarray, weights: np.ndarray) -> Loss:
    if target.loss == "tweedie":
        return TweedieLoss(target.variance_power)
    if target.quantile is None:
        return {"squared_error": SquaredErrorLoss(), "poisson": PoissonLoss(), "gamma": GammaLoss()}[target.loss]
    start = float(np.quantile(standardized, target.quantile, weights=weights, method="inverted_cdf"))
    bandwidth = QUANTILE_BANDWIDTH * float(np.average(np.abs(standardized), weights=weights))
    return PinballLoss(target.quantile, bandwidth, start)


def _sum_powers(rows: Rows, rates: RateConverter, center: float, scale: float, powers: tuple[int, ...]) -> np.ndarray:
    """Return the exact weighted sum of each power of the standardized rates."""
    sums = np.zeros(len(powers), object)
    for block in rows.iter_blocks([]):
        values, weights = rates.convert_block(block)
        sums += compute_exact_sums(np.array([weights * ((values - center) / scale) ** power for power in powers]))[0]
    return sums


def _find_max_deviation(rows: Rows, rates: RateConverter, center: float) -> float:
    deviations = (np.abs(rates.convert_block(block)[0] - center).max() for block in rows.iter_blocks([]))
    return float(max(deviations, default=0.0))
