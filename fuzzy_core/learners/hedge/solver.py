"""Fit the weights of fixed features by L-BFGS, preconditioned with a sampled Hessian."""

from typing import NamedTuple

import numpy as np

from fuzzy_core.learners.hedge.shard import Scorer, Shard
from fuzzy_core.learners.hedge.task import Task
from fuzzy_core.learners.hedge.terms import Design

SUFFICIENT_DECREASE = 1e-4
RESCUE_FACTOR = 3


class Solution(NamedTuple):
    weights: np.ndarray  # By [output, feature].
    loss: float


def invert_hessians(hessians: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Invert each output's Hessian in its free weights. The result is zero for the others."""
    inverses = np.zeros_like(hessians)
    for inverse, hessian, mask in zip(inverses, hessians, is_free, strict=True):
        indices = np.ix_(mask, mask)
        block = hessian[indices]
        inverse[indices] = np.linalg.inv(block + np.diag(1e-10 * block.diagonal() + 1e-9))
    return inverses


def fit_weights(
    task: Task,
    design: Design,
    weights: np.ndarray,
    inverses: np.ndarray,
    ridge: np.ndarray,
    tolerance: float,
    max_passes: int,
    expected_loss: float = np.inf,
) -> Solution:
    """Minimize the loss plus half of each output's `weights @ ridge @ weights`.

    `inverses` is from `invert_hessians`. Stop when a step promises less than `tolerance`, or after `max_passes`,
    or after RESCUE_FACTOR times as many while the loss is above `expected_loss`.
    """

    is_free = np.ascontiguousarray(np.einsum("kii->ki", inverses)[:, design.main_count :] != 0)

    def evaluate(trial: np.ndarray) -> tuple[float, float, np.ndarray]:
        loss, histogram, sums = task.table.compute_total(Shard.sum_gradient, Scorer.from_design(design, trial), is_free)
        shrinkage = np.matvec(ridge, trial)
        gradient = shrinkage - np.hstack([design.project_histogram(histogram), sums])
        return float(loss), float(loss + np.vdot(shrinkage, trial) / 2), gradient

    def precondition(vector: np.ndarray) -> np.ndarray:
        return np.matvec(inverses, vector)

    loss, objective, gradient = evaluate(weights)
    history: list[tuple[np.ndarray, np.ndarray, float]] = []
    scale = 1.0 if len(weights) == 1 else 0.6  # Two classes that compete each take the step that would serve both.
    length = 1.0
    for pass_count in range(1, RESCUE_FACTOR * max_passes):
        if pass_count >= max_passes and loss <= expected_loss:
            break
        direction, factors = -gradient, []
        for step, change, curvature in reversed(history):
            factors.append(np.vdot(step, direction) / curvature)
            direction = direction - factors[-1] * change
        direction = scale * precondition(direction)
        for (step, change, curvature), factor in zip(history, reversed(factors), strict=True):
            direction += (factor - np.vdot(change, direction) / curvature) * step
        slope = float(np.vdot(gradient, direction))
        if -slope * length / 2 < tolerance:
            break
        step = length * direction
        trial_loss, trial_objective, trial_gradient = evaluate(weights + step)
        if not trial_objective <= objective + SUFFICIENT_DECREASE * length * slope:
            length *= float(np.clip(-slope * length / 2 / (trial_objective - objective - slope * length), 0.1, 0.5))
            continue
        change = trial_gradient - gradient
        if (curvature := float(np.vdot(step, change))) > 0:
            history.append((step, change, curvature))
            scale = float(np.clip(curvature / np.vdot(change, precondition(change)), 0.1, 10))
        weights, loss, objective, gradient, length = weights + step, trial_loss, trial_objective, trial_gradient, 1.0
    return Solution(weights, loss)
