"""Fit a saved rule base's baseline and weights to the raw values of every row, from exact integer sums."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.linalg import null_space
from scipy.linalg.lapack import dposv

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.outliers import TargetLimits
from fuzzy_core.dataset.source import Rows
from fuzzy_core.learners.hedge.params import MIN_PINNED_WEIGHT
from fuzzy_core.learners.hedge.target import NumericResponse, Response
from fuzzy_core.losses import MultinomialLoss, PinballLoss
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.numerics import EXACT_SUM_SCALE, compute_exact_sums, kernel
from fuzzy_core.shards import Shards

MAX_COUPLED_WEIGHTS = 800  # With more, the Hessian between two classes' rules is left out.
MAX_RIDGE_UPDATES = 4
MAX_NEWTON_STEPS = 25
TOLERANCE = 1e-5  # The fall in the loss of a row that a further step must promise.
FIRST_BANDWIDTH_SHARE = 0.1  # Of the search's, since the rules have explained part of the spread.
BANDWIDTH_DIVISOR = 3  # Between two stages of a quantile's fit.
MAX_SMOOTHED_SHARE = 0.1  # The stages end once the smoothing affects at most this share of the rows.
MIN_BANDWIDTH = 1e-7  # In standard deviations of the target.
BASELINE_DECIMALS = 6  # Beyond those of a rule's weight, so that rounding does not undo the balance.
RADIX_BITS = 16
TIE_NOISE = 1e-6  # A smaller share of a tie's largest coefficient is rounding error, and must not tie a weight.
DOMINANT_LOG_FACTOR = math.log(1000)


class Parameters(NamedTuple):
    """By [parameter], in the units of the loss: first each output's baseline, and then the rules."""

    outputs: np.ndarray
    effects: np.ndarray

    @classmethod
    def from_rule_base(cls, base: RuleBase, response: Response) -> Parameters:
        baselines = [(output, start - response.raw_shift) for output, start in enumerate(base.get_baselines())]
        outputs, effects = zip(*baselines, *map(base.get_effect, base.rules), strict=True)
        return cls(np.array(outputs), np.array(effects) / response.raw_scale)


def refit_weights(
    base: RuleBase,
    data: Dataset,
    response: Response,
    ridge: float,
    ties: np.ndarray | None = None,
    monotone: Mapping[str, int] | None = None,
) -> RuleBase:
    """Fit the weights that are not `fixed`, and any baseline. A numeric target is fitted unclipped, and balanced.

    `ridge` is in the units of `response`. Each row of `ties` [tie, rule] is a contrast of the rules' effects that must
    be 0. `monotone` has the direction that the main effects of some columns must keep. Interaction rules and pinned
    rules keep their sign.
    """
    ties = np.empty((0, base.n_rules)) if ties is None else ties
    ties = ties * (np.abs(ties) > TIE_NOISE * np.abs(ties).max(axis=1, keepdims=True, initial=0))
    ridges, tolerance = np.full(base.n_rules, ridge), TOLERANCE * data.row_count
    for _ in range(base.n_rules + 1):
        if not isinstance(response, NumericResponse):
            fitted = _fit_parameters(base, data, response, ridges, ties, tolerance, response.loss.max_step)
        elif isinstance(response.loss, PinballLoss):
            fitted = _refit_quantile(base, data, response, response.loss, ridges, ties)
        else:
            fitted = _refit_mean(base, data, response, ridges, ties, tolerance)
        violations = _find_monotone_violations(fitted, monotone or {})
        new_ties = [tie for tie in violations if not any(np.array_equal(tie, old) for old in ties)]
        if not new_ties:
            break
        ties = np.vstack([ties, *new_ties])
    return fitted


def _find_monotone_violations(base: RuleBase, monotone: Mapping[str, int]) -> np.ndarray:
    """Return by [violation, rule] the contrasts of neighboring words whose effects go against `monotone`."""
    effects, violations = np.array([base.get_effect(rule)[1] for rule in base.rules]), []
    for effect in base.main_effects:
        conditions = [line.condition for line in effect.lines if line.condition and line.condition.word]
        ordered = [(condition,) for condition in conditions if not base.get_word(condition).codes]
        is_line = [[r.conditions == line and r.kind == "main_effect" for r in base.rules] for line in ordered]
        steps = np.diff(np.array(is_line, float).reshape(-1, base.n_rules), axis=0)
        violations += list(steps[steps @ effects * monotone.get(effect.column, 0) < 0])
    return np.array(violations).reshape(len(violations), base.n_rules)


def balance_baseline(base: RuleBase, data: Dataset, response: Response) -> RuleBase:
    """Solve for the baseline of a numeric target exactly, on the unclipped targets of all rows but typing errors.

    Under squared error and Poisson the weighted predictions then add up to the weighted targets. Under gamma the mean
    ratio of target to prediction is 1, Tweedie lies between those two, and a quantile has its share of the weight
    below it. Classes are unchanged.
    """
    if not isinstance(response, NumericResponse):
        return base
    limits, target = response.rates.limits, response.target
    if target.quantile is not None:
        scorer = RuleScorer(replace(base, baseline=(0.0,)), data.features)
        baseline = _select_quantile(data.shards.derive(_compute_residuals, scorer, limits), target.quantile)
        return replace(base, baseline=(round(baseline, response.decimals + 1) + 0.0,))
    actual, predicted, exposure = data.shards.total(_sum_totals, RuleScorer(base, data.features), response)
    shift = math.log(actual / predicted) if target.is_logarithmic else (actual - predicted) / exposure
    return replace(base, baseline=(round(base.baseline[0] + shift, response.decimals + BASELINE_DECIMALS) + 0.0,))


def _refit_mean(
    base: RuleBase, data: Dataset, response: NumericResponse, ridges: np.ndarray, ties: np.ndarray, tolerance: float
) -> RuleBase:
    """Fit the unclipped targets. If a few rules then have huge factors, the others keep their fit to clipped targets.

    Under Poisson and Tweedie a row's influence grows with its mean, so the rows of such a rule would bend every
    other effect to their own residuals.
    """
    fitted = _fit_unclipped(base, data, response, ridges, ties, tolerance)
    dominant = [set(rule.conditions) for rule in fitted.rules if rule.weight > DOMINANT_LOG_FACTOR]
    is_dominant = [any(premise <= set(rule.conditions) for premise in dominant) for rule in fitted.rules]
    if not (response.clips_targets and 1 <= response.target.variance_power < 2 and any(is_dominant)):
        return fitted
    clipped = _fit_parameters(base, data, response, ridges, ties, tolerance, response.loss.max_step)
    parts = zip(fitted.rules, clipped.rules, is_dominant, strict=True)
    held = replace(clipped, rules=tuple(new if is_free else replace(old, fixed=True) for new, old, is_free in parts))
    fitted = _fit_unclipped(held, data, response, ridges, ties, tolerance)
    parts = zip(fitted.rules, clipped.rules, is_dominant, strict=True)
    return replace(fitted, rules=tuple(new if is_free else old for new, old, is_free in parts))


def _fit_unclipped(
    base: RuleBase, data: Dataset, response: NumericResponse, ridges: np.ndarray, ties: np.ndarray, tolerance: float
) -> RuleBase:
    unclipped, is_logarithmic = response.remove_clipping(), response.target.is_logarithmic
    scale_ratio = response.scale / unclipped.scale
    loss_ratio = scale_ratio ** (2 - response.target.variance_power)
    if is_logarithmic and response.clips_targets:  # Bounds the first gradient, which is summed as an integer.
        base = balance_baseline(base, data, response)
    ridge_ratio, floor_ratio = (loss_ratio, 1.0) if is_logarithmic else (1.0, scale_ratio)
    tolerance *= loss_ratio * (0.01 if response.clips_targets else 1)
    for _ in range(MAX_RIDGE_UPDATES):
        relaxed = _relax_ridges(ridges, base, response)
        step = response.loss.max_step
        base = _fit_parameters(base, data, unclipped, relaxed * ridge_ratio, ties, tolerance, step, floor_ratio)
        if (_relax_ridges(ridges, base, response) >= relaxed / 2).all():
            break
    return balance_baseline(base, data, response)


def _refit_quantile(
    base: RuleBase, data: Dataset, response: NumericResponse, loss: PinballLoss, ridges: np.ndarray, ties: np.ndarray
) -> RuleBase:
    """Fit with ever less smoothing, which biases a skewed quantile. Each stage's unit is its bandwidth."""
    limits, quantile = response.rates.limits, loss.quantile
    bandwidth = loss.bandwidth * response.scale * FIRST_BANDWIDTH_SHARE
    if limits.clips:  # Newton's method needs curvature at the rows whose targets were compressed.
        bandwidth = max(bandwidth, (limits.max_distance - limits.fence) / 8)
    radius = 2 + abs(math.log(quantile / (1 - quantile)))  # Of the residuals that smoothing affects, in bandwidths.
    max_share = max(min(MAX_SMOOTHED_SHARE, quantile / 2, (1 - quantile) / 2), 2 * (base.n_rules + 1) / data.row_count)
    step = max(BANDWIDTH_DIVISOR * radius, response.scale / bandwidth)
    stage = dataclasses.replace(response.remove_clipping(), loss=PinballLoss(quantile, 1.0), center=limits.median)
    is_first = True  # Later stages leave too few rows near the quantile for standard errors.
    while True:
        decimals = max(response.decimals, 2 - math.floor(math.log10(bandwidth)))
        stage = dataclasses.replace(stage, scale=bandwidth, decimals=decimals)
        scale_ratio = response.scale / bandwidth
        relaxed = _relax_ridges(ridges, base, response) / scale_ratio
        base = _fit_parameters(
            base, data, stage, relaxed, ties, 0.05, step, min(scale_ratio, 1 / MIN_PINNED_WEIGHT), is_first
        )
        near = data.shards.total(_sum_near_weight, RuleScorer(base, data.features), stage, radius * bandwidth)
        if near <= max_share * data.class_weight_sums.sum():
            break
        if radius * bandwidth < max(response.resolution / 200, MIN_BANDWIDTH * response.scale):
            # The remaining rows are ties. Rounding off the smoothing's bias puts the predictions exactly on them.
            decimals = -math.ceil(math.log10(4 * radius * bandwidth))
            rounded = (r if r.fixed or r.pinned else replace(r, weight=round(r.weight, decimals)) for r in base.rules)
            base = replace(base, rules=tuple(rounded))
            break
        bandwidth, step, is_first = bandwidth / BANDWIDTH_DIVISOR, BANDWIDTH_DIVISOR * radius, False
    return balance_baseline(base, data, stage)


def _relax_ridges(ridges: np.ndarray, base: RuleBase, response: NumericResponse) -> np.ndarray:
    """Give the prior heavy tails: a standardized weight above 1 has its ridge divided by its square."""
    return ridges / np.square(np.maximum(np.abs(Parameters.from_rule_base(base, response).effects[1:]), 1))


def _fit_parameters(
    base: RuleBase,
    data: Dataset,
    response: Response,
    ridges: np.ndarray,
    ties: np.ndarray,
    tolerance: float,
    max_step: float,
    floor_ratio: float = 1.0,
    estimates_errors: bool = True,
) -> RuleBase:
    """Minimize the penalized loss of `response`. `floor_ratio` multiplies the least weight of a pinned rule."""
    output_count, scorer = response.loss.output_count, RuleScorer(base, data.features)
    outputs, effects = Parameters.from_rule_base(base, response)
    is_free = np.array([bool(base.baseline)] * output_count + [not rule.fixed for rule in base.rules])
    is_free[0] &= output_count == 1  # A softmax needs one score held.
    ties = np.hstack([np.zeros((len(ties), output_count)), ties])
    is_tied = is_free & ties.any(axis=0)
    # The variables are the sizes of the untied effects, and then coordinates in the null space of the ties.
    basis = np.diag(np.copysign(1, effects))[:, is_free & ~is_tied]
    floors = np.array(
        [-np.inf] * output_count
        + [
            MIN_PINNED_WEIGHT * floor_ratio if rule.pinned else 0 if rule.kind == "interaction" else -np.inf
            for rule in base.rules
        ]
    )[is_free & ~is_tied]
    offsets = effects * ~is_free
    if is_tied.any():
        directions = null_space(ties[:, is_tied])
        basis = np.hstack([basis, np.eye(len(effects))[:, is_tied] @ directions])
        floors = np.append(floors, [-np.inf] * directions.shape[1])
        offsets[is_tied] = np.linalg.lstsq(ties[:, is_tied], -ties @ offsets)[0]
    ridge = basis.T * np.append(np.zeros(output_count), ridges) @ basis

    def evaluate(trial: np.ndarray) -> Derivatives:
        parameters = Parameters(outputs, offsets + basis @ trial)
        loss, gradient, hessian = data.shards.total(sum_derivatives, scorer, response, parameters)
        gradient, hessian = gradient @ basis / response.unit + ridge @ trial, basis.T @ hessian @ basis / response.unit
        if isinstance(response.loss, PinballLoss):  # Damping: a rule with no row near its quantile has no curvature.
            hessian += np.diag(np.abs(gradient) / max_step)
        return Derivatives(loss / EXACT_SUM_SCALE + trial @ ridge @ trial / 2, gradient, hessian + ridge)

    if len(floors):
        effects = offsets + basis @ minimize_newton(evaluate, effects @ basis, floors, tolerance, max_step)
    if estimates_errors:
        base = _add_errors(base, data, response, Parameters(outputs, effects), basis, ridge)
    effects = effects * response.raw_scale
    effects[:output_count] += response.raw_shift
    saved = (effects.round(response.decimals) + 0.0).tolist()
    parts = zip(base.rules, outputs[output_count:].tolist(), saved[output_count:], strict=True)
    base = replace(base, rules=tuple(rule if rule.fixed else base.set_effect(rule, *part) for rule, *part in parts))
    return base.set_baselines(saved[:output_count]) if base.baseline else base


def _add_errors(
    base: RuleBase, data: Dataset, response: Response, parameters: Parameters, basis: np.ndarray, ridge: np.ndarray
) -> RuleBase:
    """Return `base` with standard errors: the larger of the model's and the robust one, with other outputs held."""
    scorer, (outputs, _) = RuleScorer(base, data.features), parameters
    gram, scatter = (
        data.shards.total(sum_derivatives, scorer, response, parameters, is_scatter)[2]
        * (outputs[:, None] == outputs)
        / response.unit
        for is_scatter in (False, True)
    )
    ratio = scatter.diagonal()[: base.output_count].sum() / max(gram.diagonal()[: base.output_count].sum(), 1e-300)
    dispersion = max(ratio, float(response.loss.is_classification))
    solved = _solve_damped(basis.T @ gram @ basis + ridge, basis.T).T if basis.size else basis
    robust = solved @ (basis.T @ scatter @ basis + dispersion * ridge)
    variances = np.maximum(dispersion * (solved * basis).sum(axis=1), (robust * solved).sum(axis=1))
    errors = (np.sqrt(np.maximum(variances, 0)) * response.raw_scale).round(response.decimals + 1)
    rules = zip(base.rules, errors[base.output_count :].tolist(), strict=True)
    return replace(base, rules=tuple(replace(rule, error=None if rule.fixed else error) for rule, error in rules))


class Derivatives(NamedTuple):
    objective: float
    gradient: np.ndarray
    hessian: np.ndarray


def _solve_damped(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve by Cholesky, with the diagonal raised (Levenberg-Marquardt) until rounding leaves the matrix definite."""
    damping = 1e-9
    while True:
        _, solved, failed = dposv(matrix + np.diag(damping * (np.abs(matrix.diagonal()) + 1e-3)), right)
        if not failed or damping > 1e6:
            return solved
        damping *= 100


def compute_newton_step(gradient: np.ndarray, hessian: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Return the step to the quadratic model's minimum that lowers no variable by more than its `slack`."""
    step = _solve_damped(hessian, -gradient)
    is_bound = np.zeros(len(step), bool)
    for _ in range(len(step)):
        is_crossing = step < -slack
        if not is_crossing.any():
            is_leaving = is_bound & (gradient + hessian @ step < 0)
            if not is_leaving.any():
                break
            is_bound &= ~is_leaving
        is_bound |= is_crossing
        step[is_bound] = -slack[is_bound]
        if (is_free := ~is_bound).any():
            rows = hessian[is_free]
            step[is_free] = _solve_damped(rows[:, is_free], -gradient[is_free] - rows[:, is_bound] @ step[is_bound])
    return np.maximum(step, -slack)


def minimize_newton(
    evaluate: Callable[[np.ndarray], Derivatives],
    start: np.ndarray,
    floors: np.ndarray,
    tolerance: float,
    max_step: float,
) -> np.ndarray:
    """Minimize above `floors` by a projected Newton method. A step that promises under `tolerance` is the last."""
    point = np.maximum(start, floors)
    best = evaluate(point)
    for _ in range(MAX_NEWTON_STEPS):
        step = compute_newton_step(best.gradient, best.hessian, point - floors)
        promised, length = -(best.gradient @ step + step @ best.hessian @ step / 2), np.abs(step).max(initial=0)
        if promised < tolerance:
            return point if length > max_step or promised <= 0 else np.maximum(point + step, floors)
        trial = np.maximum(point + step * min(max_step / length, 1), floors)
        if (derivatives := evaluate(trial)).objective < best.objective:
            point, best = trial, derivatives
        else:
            max_step = min(max_step, length) / 3
    return point


def _sum_totals(rows: Rows, scorer: RuleScorer, response: NumericResponse) -> np.ndarray:
    """Return the exact weighted sums of the target, the prediction and the exposure, as in the baseline's gradient."""
    sums, start = np.zeros(3, object), 0
    for block in rows.iter_blocks(scorer.columns):
        targets, is_valid = response.rates.limits.clip_targets(block, "none")
        weights = rows.compute_float_weights(slice(start, start + len(targets))) * is_valid
        start += len(targets)
        exposure = np.ones(len(targets)) if block.exposure is None else block.exposure
        rates = scorer.predict_rates(block.values)
        weights *= response.rates.compute_offset_weights(block) * rates**response.rates.weight_power
        sums += compute_exact_sums(weights * np.array([targets, rates * exposure, exposure]))[0]
    return sums


def _sum_near_weight(rows: Rows, scorer: RuleScorer, response: NumericResponse, radius: float) -> int:
    """Return the weight of the rows whose rate is within `radius` of its prediction."""
    total = 0
    for block in rows.iter_blocks(scorer.columns):
        rates, _ = response.rates.convert_block(block)
        total += int(block.weights[np.abs(rates - scorer.predict_rates(block.values)) <= radius].sum())
    return total


class _Residuals(NamedTuple):
    keys: np.ndarray  # uint64, in the same order as the residuals that they encode.
    weights: np.ndarray


def _compute_residuals(rows: Rows, scorer: RuleScorer, limits: TargetLimits) -> _Residuals:
    residuals, weights = [np.empty(0)], [np.empty(0, np.int64)]
    for block in rows.iter_blocks(scorer.columns):
        targets, is_valid = limits.clip_targets(block, "none")
        rates = targets if block.exposure is None else targets / block.exposure
        residuals.append(rates - scorer.predict_rates(block.values))
        weights.append(block.weights * is_valid)
    bits = np.concatenate(residuals).view(np.uint64)
    return _Residuals(np.where(bits >> 63, ~bits, bits | (1 << 63)), np.concatenate(weights))


def _select_quantile(residuals: Shards[_Residuals], quantile: float) -> float:
    """Return the exact weighted quantile by radix selection, so that no row leaves its shard."""
    prefix, rank = 0, None
    for shift in range(64 - RADIX_BITS, -1, -RADIX_BITS):
        histogram = residuals.total(_sum_digit_weights, prefix, shift)
        cumulative = np.cumsum(histogram)
        rank = math.ceil(quantile * int(cumulative[-1])) if rank is None else rank
        digit = int(np.searchsorted(cumulative, rank))
        rank -= int(cumulative[digit] - histogram[digit])
        prefix = prefix << RADIX_BITS | digit
    key = np.uint64(prefix)
    return float((key ^ (1 << 63) if key >> 63 else ~key).view(np.float64))


def _sum_digit_weights(residuals: _Residuals, prefix: int, shift: int) -> np.ndarray:
    """Return the weight at each value of the digit above bit `shift`, among the keys that start with `prefix`."""
    leading = residuals.keys >> shift
    matches = leading >> RADIX_BITS == prefix
    histogram = np.zeros(2**RADIX_BITS, np.int64)
    np.add.at(histogram, (leading[matches] % 2**RADIX_BITS).astype(np.intp), residuals.weights[matches])
    return histogram


def sum_derivatives(
    rows: Rows, scorer: RuleScorer, response: Response, parameters: Parameters, is_scatter: bool = False
) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the loss as an exact sum, and its gradient and Hessian in the parameters, in units of `response.unit`.

    With `is_scatter`, the covariance of the gradient takes the place of the Hessian.
    """
    loss, size, outputs = response.loss, len(parameters.effects), response.loss.output_count
    groups = [np.flatnonzero(parameters.outputs == output) for output in range(outputs)]
    coupled = isinstance(loss, MultinomialLoss) and size <= MAX_COUPLED_WEIGHTS and not is_scatter
    value, gradient, hessian = 0, np.zeros(size, np.int64), np.zeros((size, size), np.int64)
    diagonal_blocks = [np.zeros((len(group),) * 2, np.int64) for group in groups]
    for block in rows.iter_blocks(scorer.columns):
        all_targets, all_weights = response.get_targets_and_weights(block)
        for span, degrees in scorer.iter_degree_blocks(block.values, min_rows=1024):
            targets, row_weights = all_targets[span], all_weights[span]
            firing = np.concatenate([np.ones((outputs, len(targets))), scorer.compute_firing(degrees)])
            raw = np.zeros((outputs, len(targets)))
            for scores, group in zip(raw, groups, strict=True):
                _add_scores(firing, group, parameters.effects, scores)
            first, second = loss.compute_gradient_hessian(targets, raw)
            second = np.square(first) * row_weights if is_scatter else second
            value += compute_exact_sums((loss.compute_loss(targets, raw) * row_weights).reshape(1, -1))[0, 0]
            _add_products(firing, parameters.outputs, first * (row_weights * response.unit), gradient)
            # Integer factors multiply and add exactly in float64, so BLAS may take them in any order.
            scale = np.sqrt(row_weights * response.unit)
            factors = _round_products(firing, parameters.outputs, np.sqrt(second) * scale)
            for block_sums, group in zip(diagonal_blocks, groups, strict=True):
                part = factors[group] if outputs > 1 else factors
                block_sums += (part @ part.T).astype(np.int64)
            if coupled and isinstance(loss, MultinomialLoss):
                factors = _round_products(firing, parameters.outputs, loss.compute_probabilities(raw) * scale)
                hessian -= (factors @ factors.T).astype(np.int64)
    for block_sums, group in zip(diagonal_blocks, groups, strict=True):
        hessian[np.ix_(group, group)] = block_sums
    return value, gradient, hessian


@kernel
def _round_products(firing: np.ndarray, outputs: np.ndarray, by_output: np.ndarray) -> np.ndarray:
    products = np.empty(firing.shape)
    for rule in range(len(firing)):
        fired, factor, out = firing[rule], by_output[outputs[rule]], products[rule]
        for row in range(len(out)):
            out[row] = np.rint(fired[row] * factor[row])
    return products


@kernel
def _add_products(firing: np.ndarray, outputs: np.ndarray, by_output: np.ndarray, sums: np.ndarray) -> None:
    for rule in range(len(firing)):
        fired, factor, total = firing[rule], by_output[outputs[rule]], np.int64(0)
        for row in range(len(fired)):
            total += np.int64(np.rint(fired[row] * factor[row]))
        sums[rule] += total


@kernel
def _add_scores(firing: np.ndarray, rules: np.ndarray, effects: np.ndarray, scores: np.ndarray) -> None:
    """Add effect times firing. A matrix product's rounding would depend on the row's position in its block."""
    for rule in rules:
        fired, effect = firing[rule], effects[rule]
        for row in range(len(scores)):
            scores[row] += effect * fired[row]
