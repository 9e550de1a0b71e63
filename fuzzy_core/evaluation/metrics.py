"""Classification and regression metrics, computed from sums over shards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, xlogy

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.source import ColumnRoles, RowBlock, Rows, Source
from fuzzy_core.dataset.targets import absorb_offsets, format_label, load_labeled_data, validate_offsets
from fuzzy_core.errors import InputError
from fuzzy_core.export.tables import Record
from fuzzy_core.losses import TweedieLoss
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RegressionTarget, RuleBase
from fuzzy_core.model.rule_counts import compute_case_sums
from fuzzy_core.numerics import (
    EXACT_SUM_SCALE,
    LOSS_SCALE,
    compute_exact_sums,
    compute_log_probabilities,
    sums_to_floats,
    to_fixed_point,
)
from fuzzy_core.parsing.categories import CategoryEncoder
from fuzzy_core.shards import Shards, add_results

PREDICTION_BINS = 40  # The edges depend on the model alone, so sums from any rows can be added.
CALIBRATION_GROUPS = 10
MAX_TARGET_MAGNITUDE = 1e140  # Targets are clipped to this, so that a weighted square is finite.
LOSS_METRICS = {
    "poisson": "poisson_deviance",
    "gamma": "gamma_deviance",
    "tweedie": "tweedie_deviance",
    "quantile": "pinball_loss",
}

CALIBRATION_BINS = 10
RANKING_BINS = 2**14
BlockSumsFunction = Callable[[RowBlock], Any]


class BaseMetrics(ABC):
    """The interface that classification and regression metrics share. `sums` can be added across shards."""

    sums: Any

    @classmethod
    @abstractmethod
    def from_folds(cls, model: Model, folds: Sequence[tuple[Model, Any]]) -> Self:
        """Pool each fold's (model, metrics) in terms of `model`. Per-rule sums are dropped, as the rules differ."""

    @property
    def row_count(self) -> int:
        return self.sums.row_count

    @property
    @abstractmethod
    def calibration(self) -> np.ndarray:
        """Array of shape [bin, (row count, mean prediction, mean outcome)]."""

    @property
    def rule_cases(self) -> np.ndarray:
        return self.sums.rule_cases

    @property
    @abstractmethod
    def rule_means(self) -> np.ndarray:
        """The weighted mean target, or rate of the rule's class, among each rule's cases. NaN if it has none."""

    @abstractmethod
    def to_dict(self) -> dict[str, float]:
        """Return the scores by name."""

    @abstractmethod
    def summarize(self, label: int | None) -> Record:
        """Return the row count, mean outcome, mean prediction and scores. `label` is the positive class, if any."""


class RegressionSums(NamedTuple):
    """Sums over rows, weighted except for `row_count` and `rule_cases`. Floats are from `compute_exact_sums`."""

    row_count: int
    weight_sum: int
    below_prediction_weight: int  # Weight of the rows whose target is at most the prediction.
    in_interval_weight: int  # Weight of the rows whose target is inside the conformal interval.
    moments: np.ndarray  # [(squared distance from the training mean, squared error, absolute error, loss)]
    powers: np.ndarray  # [(target, its square)], as fractions, so that a large offset cancels exactly.
    bin_sums: np.ndarray  # [bin, (weight, exposure, prediction, target)]
    rule_cases: np.ndarray  # [rule]
    rule_sums: np.ndarray  # [rule, (weight, exposure, target)], with any offsets absorbed as in training.


@dataclass(frozen=True)
class RegressionMetrics(BaseMetrics):
    """Regression metrics. Means are per unit of exposure, and errors are of rate times exposure."""

    sums: RegressionSums
    target: RegressionTarget
    has_intervals: bool

    @classmethod
    def from_folds(cls, model: Model, folds: Sequence[tuple[Model, Self]]) -> Self:
        total = reduce(add_results, (_drop_rule_sums(metrics.sums) for _, metrics in folds))
        return replace(folds[0][1], sums=total)

    @property
    def calibration(self) -> np.ndarray:
        """Up to ten groups of similar weight, in ascending order of prediction."""
        bins = sums_to_floats(self.sums.bin_sums)
        bins = bins[bins[:, 0] > 0]
        groups = ((np.cumsum(bins[:, 0]) - bins[:, 0] / 2) / self.sums.weight_sum * CALIBRATION_GROUPS).astype(int)
        weights, exposure, predicted, actual = np.add.reduceat(bins, np.unique(groups, return_index=True)[1]).T
        row_counts = weights / self.sums.weight_sum * self.row_count
        return np.column_stack([row_counts, predicted / exposure, actual / exposure])

    @property
    def rule_shares(self) -> np.ndarray:
        return sums_to_floats(self.sums.rule_sums[:, 0]) / max(self.sums.weight_sum, 1)

    @property
    def rule_means(self) -> np.ndarray:
        return np.array([divide_or_nan(actual, exposure) for _, exposure, actual in self.sums.rule_sums])

    def to_dict(self) -> dict[str, float]:
        sums = self.sums
        square, squared_error, absolute_error, loss = sums_to_floats(sums.moments) / sums.weight_sum
        mean, mean_square = sums.powers / sums.weight_sum
        variance = float(mean_square - mean**2)
        has_variance = variance > 1e-14 * square  # A smaller variance is rounding error.
        metrics = {
            "r2": 1 - squared_error / variance if has_variance else float(squared_error == 0),  # As in scikit-learn.
            "rmse": np.sqrt(squared_error),
            "mae": absolute_error,
        }
        if name := LOSS_METRICS.get(self.target.loss):
            metrics[name] = loss
        if self.target.loss == "quantile":
            metrics["share_below"] = sums.below_prediction_weight / sums.weight_sum
        if self.has_intervals:
            metrics["interval_coverage"] = sums.in_interval_weight / sums.weight_sum
        return {name: float(value) for name, value in metrics.items()}

    def summarize(self, label: int | None) -> Record:
        _, exposure, predicted, actual = self.sums.bin_sums.sum(axis=0)
        means = {"actual": divide_or_nan(actual, exposure), "predicted": divide_or_nan(predicted, exposure)}
        return {"rows": self.row_count} | means | self.to_dict()


def load_regression_rows(model: Model, shards: Shards[Source], roles: ColumnRoles) -> Shards[Rows]:
    """Load the rows that have a target. The exposure and the offset default to the model's columns."""
    roles = replace(roles.for_scoring(), is_regression=True, exposure=roles.exposure or model.exposure)
    roles, names = replace(roles, offset=roles.offset or model.offset), shards.map(_get_source_column_names)[0]
    if roles.exposure is not None and roles.exposure not in names:
        raise build_exposure_error(model)
    check_offset_presence(model, roles.offset in names)
    labeled = load_labeled_data(shards, roles)
    model.check_columns(labeled.schema.names)
    return labeled.shards


def check_offset_presence(model: Model, is_present: bool) -> None:
    """Raise an InputError unless an offset is present exactly if the model was fitted with one."""
    if model.offset and not is_present:
        raise model.build_offset_error()
    if is_present and not model.offset:
        raise InputError("This model was trained without an offset, so an offset does not apply.")


def build_exposure_error(model: Model) -> InputError:
    return InputError(
        f"The model predicts {model.target!r} for each unit of {model.exposure!r}, so comparing it with the "
        "outcomes needs that column (in Python, exposure=)."
    )


def _compute_regression_sums(block: RowBlock, model: Model, counts_rules: bool) -> RegressionSums:
    base, scorer = model.predictor, model.scorer
    assert isinstance(base, RuleBase) and base.target and isinstance(scorer, RuleScorer)
    weights = block.weights
    targets = np.empty(0) if block.targets is None else block.targets.clip(-MAX_TARGET_MAGNITUDE, MAX_TARGET_MAGNITUDE)
    exposure = np.ones(len(weights)) if block.exposure is None else block.exposure
    rates = scorer.predict_rates(block.values)
    net = weights * np.array([np.ones(len(weights)), exposure, targets])
    if (offsets := block.offsets) is not None:
        validate_offsets(offsets, model.offset or "offset", base.target.is_logarithmic)
        net_targets, net_exposure = absorb_offsets(targets, exposure, offsets, base.target.is_logarithmic)
        net[1:] = weights * np.array([net_exposure, net_targets])
    predictions = (base.target.apply_offsets(rates, block.offsets) * exposure).clip(
        -MAX_TARGET_MAGNITUDE, MAX_TARGET_MAGNITUDE
    )
    errors = targets - predictions
    losses = compute_row_losses(targets, predictions, base.target, model.target, exposure)
    losses = losses.clip(max=MAX_TARGET_MAGNITUDE**2)
    lower, upper = model.intervals.compute_bounds(predictions) if model.intervals else (np.inf, -np.inf)
    weighted = weights * np.array([np.ones(len(weights)), exposure, predictions, targets])
    rule_indices, row_indices = _find_rule_cases(base, scorer, block.values if counts_rules else block.values[:, :0])
    centered = targets - base.prior[0]
    sums = compute_exact_sums(weights * np.array([centered, centered**2, errors**2, np.abs(errors), losses]))[0]
    first, second = Fraction(sums[0], EXACT_SUM_SCALE), Fraction(sums[1], EXACT_SUM_SCALE)
    center, weight_sum = Fraction(base.prior[0]), int(weights.sum())
    return RegressionSums(
        row_count=len(weights),
        weight_sum=weight_sum,
        below_prediction_weight=int(weights[errors <= 0].sum()),
        in_interval_weight=int(weights[(targets >= lower) & (targets <= upper)].sum()),
        moments=sums[1:],
        powers=np.array([first + center * weight_sum, second + 2 * center * first + center**2 * weight_sum], object),
        bin_sums=compute_exact_sums(weighted, _assign_prediction_bins(rates, base), PREDICTION_BINS),
        rule_cases=np.bincount(rule_indices, minlength=base.n_rules),
        rule_sums=compute_exact_sums(net.take(row_indices, axis=1), rule_indices, base.n_rules),
    )


def _get_source_column_names(source: Source) -> list[str]:
    return source.schema.names


def divide_or_nan(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else np.nan


def compute_row_losses(
    targets: np.ndarray, predictions: np.ndarray, target: RegressionTarget, name: str, exposure: np.ndarray
) -> np.ndarray:
    """Compute each row's deviance or pinball loss, without the halving or smoothing used in training."""
    if target.loss == "quantile":
        assert target.quantile is not None
        return np.maximum(target.quantile * (targets - predictions), (1 - target.quantile) * (predictions - targets))
    if not target.is_logarithmic:
        return np.zeros(len(targets))
    minimum = targets.min(initial=1)
    if minimum < 0 or (minimum == 0 and target.loss == "gamma"):
        allowed = "above zero" if target.loss == "gamma" else "zero or more"
        raise InputError(f"With the {target.loss} loss, {name!r} must be {allowed}, but one value is {minimum:g}.")
    if target.loss == "tweedie":  # As in training: the deviance of the rate, weighted by the exposure.
        positive = predictions.clip(min=1 / MAX_TARGET_MAGNITUDE)
        relative = TweedieLoss(target.variance_power).compute_loss(targets / positive, np.zeros(len(targets)))
        return 2 * exposure * (positive / exposure) ** (2 - target.variance_power) * relative
    ratios = targets / predictions.clip(min=1 / MAX_TARGET_MAGNITUDE)
    if target.loss == "poisson":
        return 2 * (xlogy(targets, ratios) - targets + predictions)
    return 2 * (ratios - np.log(ratios) - 1)


def _list_upper_bounds(base: RuleBase, scorer: RuleScorer) -> list[tuple[int, int, float]]:
    """Return (rule index, column index, bound) for each word of a main effect that shares a slope with the next."""
    bounds = {}
    for effect in base.main_effects:
        conditions = [line.condition for line in effect.lines if line.condition and line.condition.word]
        for condition, following in pairwise(conditions):
            if (falls := base.get_word(condition).falls) and falls == base.get_word(following).rises:
                bounds[(condition,)] = falls[0] + (falls[1] - falls[0]) * (0.5 - 1e-9)
    names = [column.name for column in scorer.columns]
    return [
        (index, names.index(rule.conditions[0].column), bounds[rule.conditions])
        for index, rule in enumerate(base.rules)
        if rule.kind == "main_effect" and rule.conditions in bounds
    ]


def _find_rule_cases(base: RuleBase, scorer: RuleScorer, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rule index and the row index of every case.

    As in training, a value halfway between two words of a main effect counts only for the upper one.
    """
    pairs, bounds = [np.empty((2, 0), np.int64)], _list_upper_bounds(base, scorer)
    for span, degrees in scorer.iter_degree_blocks(values):
        mask = scorer.compute_case_mask(degrees)
        for rule, column, bound in bounds:
            mask[rule] &= ~(values[column, span] > bound)
        pairs.append(np.array(np.nonzero(mask)) + np.array([[0], [span.start]]))
    rules, rows = np.hstack(pairs)
    return rules, rows


def _assign_prediction_bins(rates: np.ndarray, base: RuleBase) -> np.ndarray:
    """Bin `rates` by the quantiles of a normal raw score, with the mean and variance of independent rules."""
    assert base.target
    weights = np.array([rule.weight for rule in base.rules])
    shares = np.array([rule.share or 0.1 for rule in base.rules])
    center = base.baseline[0] + (weights * shares).sum()
    std = np.hypot.reduce(weights * np.sqrt(shares * (1 - shares)), initial=0) or 1
    raw_scores = np.log(rates.clip(min=1 / MAX_TARGET_MAGNITUDE)) if base.target.is_logarithmic else rates
    return np.minimum(ndtr((raw_scores - center) / std) * PREDICTION_BINS, PREDICTION_BINS - 1).astype(np.int64)


class ClassificationSums(NamedTuple):
    """Integer sums over rows, weighted except for the counts."""

    row_count: int
    covered_weight: int
    loss_sum: int
    confusion: np.ndarray  # [true class, chosen class]; the last true class is any that the model does not know.
    calibration: np.ndarray  # [bin, (weight, probability, outcomes)]
    ranking: np.ndarray  # [true class, bin of the log-odds], for two classes.
    rule_cases: np.ndarray  # [rule, (cases, correct)]
    rule_sums: np.ndarray  # [rule, (weight of cases, weight of correct cases)]


@dataclass(frozen=True)
class ClassificationMetrics(BaseMetrics):
    sums: ClassificationSums

    @classmethod
    def from_folds(cls, model: Model, folds: Sequence[tuple[Model, Self]]) -> Self:
        aligned = (_align_class_sums(model, fold_model, metrics.sums) for fold_model, metrics in folds)
        return cls(reduce(add_results, map(_drop_rule_sums, aligned)))

    @property
    def confusion(self) -> np.ndarray:
        """Weight by [true class, predicted class], scaled to the row count."""
        return self.sums.confusion[:-1] * self.sums.row_count / self.sums.confusion.sum()

    @property
    def calibration(self) -> np.ndarray:
        """The non-empty bins. The outcome is the second of two classes, or else that the top class is correct.

        The outcome is the second class if there are two, and otherwise that the likeliest class was right.
        """
        weights, probability, outcomes = self.sums.calibration[self.sums.calibration[:, 0] > 0].T
        row_counts = weights * self.row_count / weights.sum()
        return np.column_stack([row_counts, probability / weights / LOSS_SCALE, outcomes / weights])

    @property
    def rule_cases(self) -> np.ndarray:
        return self.sums.rule_cases[:, 0]

    @property
    def rule_means(self) -> np.ndarray:
        return np.array([divide_or_nan(correct, weight) for weight, correct in self.sums.rule_sums])

    def to_dict(self) -> dict[str, float]:
        sums = self.sums
        weight_sum, class_weights, correct = sums.confusion.sum(), sums.confusion.sum(axis=1), np.diag(sums.confusion)
        recalls = np.append(correct, 0)[class_weights > 0] / class_weights[class_weights > 0]
        metrics = {
            "accuracy": correct.sum() / weight_sum,
            "balanced_accuracy": recalls.mean(),
            "log_loss": sums.loss_sum / LOSS_SCALE / weight_sum,
            "coverage": sums.covered_weight / weight_sum,
        }
        negative, positive = sums.ranking.astype(float)
        if negative.any() and positive.any():
            pairs = (positive * (np.cumsum(negative) - negative / 2)).sum()  # BLAS would wake its threads.
            metrics["auc"] = pairs / positive.sum() / negative.sum()
            metrics["ks"] = np.abs(np.cumsum(negative) / negative.sum() - np.cumsum(positive) / positive.sum()).max()
        return {name: float(value) for name, value in metrics.items()}

    def summarize(self, label: int | None) -> Record:
        record: Record = {"rows": self.row_count}
        if label is not None:
            row_counts, probabilities, _ = self.calibration.T
            mean_probability = float(row_counts @ probabilities / row_counts.sum())
            confusion = self.sums.confusion
            positive, negative = confusion[label], confusion[1 - label]
            record |= {
                "actual": divide_or_nan(positive.sum(), confusion.sum()),
                "predicted": mean_probability if label else 1 - mean_probability,
                "flagged": divide_or_nan(confusion[:, label].sum(), confusion.sum()),
                "precision": divide_or_nan(positive[label], confusion[:, label].sum()),
                "false_negative_rate": divide_or_nan(positive[1 - label], positive.sum()),
                "false_positive_rate": divide_or_nan(negative[label], negative.sum()),
            }
        scores = self.to_dict()
        return record | {"error_rate": 1 - scores["accuracy"]} | scores


TaskMetrics = ClassificationMetrics | RegressionMetrics


def compute_metrics(model: Model, shards: Shards[Source], roles: ColumnRoles) -> TaskMetrics:
    """Score `model` on the labeled rows of `shards`."""
    return create_metrics(model, compute_total_sums(model, *prepare_scoring_rows(model, shards, roles)))


def prepare_scoring_rows(
    model: Model, shards: Shards[Source], roles: ColumnRoles
) -> tuple[Shards[Rows], BlockSumsFunction]:
    """Return the labeled rows, and the function that computes the sums of one block of them."""
    rows, class_indices = load_scoring_rows(model, shards, roles)
    return rows, create_sums_function(model, class_indices)


def load_scoring_rows(model: Model, shards: Shards[Source], roles: ColumnRoles) -> tuple[Shards[Rows], np.ndarray]:
    """Return the labeled rows, and the model's index for each of their classes, which is empty for regression."""
    if model.is_regression:
        return load_regression_rows(model, shards, roles), np.empty(0, int)
    return load_classification_rows(model, shards, roles)


def create_sums_function(model: Model, class_indices: np.ndarray, counts_rules: bool = True) -> BlockSumsFunction:
    """Return the function that sums one block. Without `counts_rules`, it skips the per-rule sums."""
    if model.is_regression:
        return partial(_compute_regression_sums, model=model, counts_rules=counts_rules)
    return partial(_compute_classification_sums, model=model, class_indices=class_indices, counts_rules=counts_rules)


def compute_total_sums(model: Model, rows: Shards[Rows], sum_block: BlockSumsFunction) -> Any:
    return rows.total(_compute_shard_sums, model.scorer.columns, sum_block)


def create_metrics(model: Model, sums: Any) -> TaskMetrics:
    if model.regression_target:
        return RegressionMetrics(sums, model.regression_target, model.intervals is not None)
    return ClassificationMetrics(sums)


def load_classification_rows(
    model: Model, shards: Shards[Source], roles: ColumnRoles
) -> tuple[Shards[Rows], np.ndarray]:
    """Return the labeled rows, and the model's index for each of their classes (`len(model.classes)` if unknown)."""
    labeled = load_labeled_data(shards, roles.for_scoring())
    model.check_columns(labeled.schema.names)
    class_names = [format_label(label) for label in model.classes]
    # Another program may write true as True or 1.
    get_code = CategoryEncoder(class_names, ()).get_code
    class_indices = np.array(
        [class_names.index(text) if text in class_names else int(get_code(text)) for text in labeled.class_names]
    )
    if len(class_indices) > 1 and (class_indices == len(class_names)).all():
        raise InputError(
            f"None of the classes in {roles.target!r} (such as {labeled.class_names[0]!r}) is one that the model "
            f"knows (such as {class_names[0]!r})."
        )
    return labeled.shards, class_indices


def _compute_shard_sums(rows: Rows, columns: Sequence[Column], sum_block: BlockSumsFunction) -> Any:
    return reduce(add_results, map(sum_block, rows.iter_blocks(columns)), sum_block(RowBlock.create_empty(columns)))


def _sum_by_group(groups: np.ndarray, amounts: np.ndarray, group_count: int) -> np.ndarray:
    sums = np.zeros(group_count, np.int64)
    np.add.at(sums, groups, amounts)
    return sums


def _compute_classification_sums(
    block: RowBlock, model: Model, class_indices: np.ndarray, counts_rules: bool
) -> ClassificationSums:
    values, labels, weights = block.values, class_indices[block.labels], block.weights
    class_count, scorer = len(model.classes), model.scorer
    probabilities, covered = scorer(values)
    if model.has_neutral_unknowns:
        covered &= ~model.find_unknown(values).any(axis=0)
    is_known = labels < class_count
    true_probabilities = probabilities[np.arange(len(labels)), np.where(is_known, labels, 0)] * is_known
    confusion = _sum_by_group(
        labels * class_count + model.choose_labels(probabilities), weights, (class_count + 1) * class_count
    )
    if class_count == 2:
        confidence, outcomes = probabilities[:, 1], labels == 1
    else:
        confidence, outcomes = probabilities.max(axis=1), labels == probabilities.argmax(axis=1)
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    amounts = (weights, weights * to_fixed_point(confidence), weights * outcomes)
    cases = np.zeros((0, 4), int)
    base = model.predictor
    if counts_rules and isinstance(base, RuleBase) and base.main_effects and isinstance(scorer, RuleScorer):
        rules, rows = _find_rule_cases(base, scorer, values)
        is_correct = labels[rows] == scorer.labels[rules]
        parts = np.ones_like(rules), is_correct.astype(np.int64), weights[rows], weights[rows] * is_correct
        cases = np.column_stack([_sum_by_group(rules, part, base.n_rules) for part in parts])
    elif counts_rules and isinstance(scorer, RuleScorer):
        cases = compute_case_sums(scorer, values, labels, weights)
    return ClassificationSums(
        row_count=len(labels),
        covered_weight=int(weights[covered].sum()),
        loss_sum=int(weights @ to_fixed_point(-compute_log_probabilities(true_probabilities))),
        confusion=confusion.reshape(class_count + 1, class_count),
        calibration=np.column_stack([_sum_by_group(bins, amount, CALIBRATION_BINS) for amount in amounts]),
        ranking=_compute_ranking_histogram(probabilities, labels, weights),
        rule_cases=cases[:, :2],
        rule_sums=cases[:, 2:],
    )


def _compute_ranking_histogram(probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if probabilities.shape[1] != 2:
        return np.zeros((2, 0), np.int64)
    logs = compute_log_probabilities(probabilities)
    log_odds = logs[:, 1] - logs[:, 0]
    bins = ((log_odds / (1 + np.abs(log_odds)) + 1) / 2 * RANKING_BINS).astype(np.int64)
    return _sum_by_group(labels * RANKING_BINS + bins, weights, 3 * RANKING_BINS).reshape(3, RANKING_BINS)[:2]


def pool_fold_metrics(model: Model, folds: Sequence[tuple[Model, Any]]) -> TaskMetrics:
    """Pool each fold's (model, metrics) with the `from_folds` of the model's task."""
    return (RegressionMetrics if model.is_regression else ClassificationMetrics).from_folds(model, folds)


def _drop_rule_sums(sums: Any) -> Any:
    return sums._replace(rule_cases=sums.rule_cases[:0], rule_sums=sums.rule_sums[:0])


def _align_class_sums(model: Model, fold_model: Model, sums: ClassificationSums) -> ClassificationSums:
    """Reindex a fold's `sums` by the classes of `model`. The fold may lack a rare class."""
    class_count = len(model.classes)
    index_by_label = {format_label(label): index for index, label in enumerate(model.classes)}
    class_indices = [index_by_label.get(format_label(label), class_count) for label in fold_model.classes]
    confusion = np.zeros((class_count + 1, class_count + 1), np.int64)
    np.add.at(confusion, np.ix_([*class_indices, class_count], class_indices), sums.confusion)
    ranking = sums.ranking if class_count == 2 else sums.ranking[:, :0]
    return sums._replace(confusion=confusion[:, :class_count], ranking=ranking)
