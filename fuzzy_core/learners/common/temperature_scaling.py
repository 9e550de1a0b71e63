"""Calibrate the probabilities of rule bases whose weights are not log-odds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.source import Rows
from fuzzy_core.model.inference import RuleScorer, scores_to_probabilities
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.numerics import LOSS_SCALE, compute_log_probabilities, to_fixed_point

SHARPNESS_GRID = 2.0 ** np.arange(-1, 6.1, 0.5)
CALIBRATION_ROWS = 10_000
CALIBRATION_CELLS = 500_000  # Rows times classes, for each candidate.
LABEL_SMOOTHING = 0.01  # Keeps the fitted probabilities away from 0 and 1.


class ScaledRuleBase(NamedTuple):
    rule_base: RuleBase
    accuracy: float
    log_loss: float


class _LossSums(NamedTuple):
    losses: np.ndarray  # [sharpness, 2]: the log loss of the true class, and the mean over all classes.
    loss_weight_sum: int  # The weight of the sampled rows.
    correct: int


def fit_temperature(base: RuleBase, data: Dataset) -> ScaledRuleBase:
    """Choose the sharpness s in softmax(s * scores) by training log loss. The order of the scores is unchanged."""
    return fit_temperatures([base], data)[0]


def fit_temperatures(bases: Sequence[RuleBase], data: Dataset) -> list[ScaledRuleBase]:
    """Apply `fit_temperature` to `bases` with one shared sample, since sampling scans the whole table."""
    sample = data.sample_rows(CALIBRATION_ROWS)
    return [_fit_temperature_on_sample(base, sample) for base in bases]


def _fit_temperature_on_sample(base: RuleBase, data: Dataset) -> ScaledRuleBase:
    sample_rate = CALIBRATION_CELLS / (data.row_count * len(data.classes))
    sums = data.shards.total(_compute_shard_loss_sums, RuleScorer(base, data.features), sample_rate)
    best = int(np.argmin(sums.losses @ [1 - LABEL_SMOOTHING, LABEL_SMOOTHING]))
    inference = replace(base.inference, sharpness=round(float(SHARPNESS_GRID[best]), 2))
    log_loss = sums.losses[best, 0] / LOSS_SCALE / max(sums.loss_weight_sum, 1)
    return ScaledRuleBase(replace(base, inference=inference), sums.correct / data.class_weight_sums.sum(), log_loss)


def _compute_shard_loss_sums(rows: Rows, scorer: RuleScorer, sample_rate: float) -> _LossSums:
    """Sum the correct weight over all rows, and the losses over a `sample_rate` fraction of them."""
    losses = np.zeros((len(SHARPNESS_GRID), 2), np.int64)
    loss_weight_sum = 0
    correct = 0
    start = 0
    sample_mask = rows.draw_sample_mask(np.full(len(scorer.prior), sample_rate), 0, "sharpness")
    for block in rows.iter_blocks(scorer.columns):
        for span, degrees in scorer.iter_degree_blocks(block.values, sparse=True):
            scores = scorer.compute_class_scores(degrees)
            labels = block.labels[span]
            weights = block.weights[span]
            correct += int(weights[_predict_labels(scores, scorer) == labels].sum())
            sampled = sample_mask[start : start + len(labels)]
            losses += _compute_grid_losses(scores.compress(sampled, axis=1), labels[sampled], weights[sampled], scorer)
            loss_weight_sum += int(weights[sampled].sum())
            start += len(labels)
    return _LossSums(losses, loss_weight_sum, correct)


def _predict_labels(scores: np.ndarray, scorer: RuleScorer) -> np.ndarray:
    strongest = (scores * SHARPNESS_GRID[-1] + scorer.offsets[:, None]).argmax(axis=0)
    return np.where(scores.any(axis=0), strongest, scorer.prior.argmax())


def _compute_grid_losses(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, scorer: RuleScorer) -> np.ndarray:
    losses = np.zeros((len(SHARPNESS_GRID), 2), np.int64)
    for loss, sharpness in zip(losses, SHARPNESS_GRID, strict=True):
        probabilities, _ = scores_to_probabilities(scores, scorer.offsets, scorer.prior, sharpness, False)
        by_class = to_fixed_point(-compute_log_probabilities(probabilities))
        loss += weights @ by_class[np.arange(len(labels)), labels], weights @ (by_class.sum(axis=1) // len(scores))
    return losses
