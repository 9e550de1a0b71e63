"""Compute scikit-learn's `feature_importances_` and `decision_function` for a fitted model."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.decision import CostDecision, Decision, ThresholdDecision
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.neighborhoods import Neighborhoods
from fuzzy_core.model.rule_base import RuleBase

ColumnImportances = Iterator[tuple[str, float]]  # A column name may repeat.

EPSILON = float(np.finfo(float).eps)
SMALLEST_NORMAL = float(np.finfo(float).tiny)


def compute_feature_importances(model: Model) -> np.ndarray:
    """Return importances by [input column]. They sum to 1, unless the model uses no column."""
    base = model.predictor
    if isinstance(base, Neighborhoods):
        importances = _compute_fisher_scores(base)
    else:
        importances = _compute_impurity_decreases(base) if base.tree else _compute_rule_importances(base)
    totals = dict.fromkeys((column.name for column in model.columns), 0.0)
    for name, importance in importances:
        totals[name] += importance
    sums = np.array(list(totals.values()))
    return sums / (sums.sum() or 1)


def _get_rule_supports(base: RuleBase) -> list[float]:
    """Return each rule's fraction of the training rows, estimated from its case count if `share` is unset."""
    cases = sum(rule.cases for rule in base.rules) + 1
    return [rule.cases / cases if rule.share is None else rule.share for rule in base.rules]


def _compute_rule_importances(base: RuleBase) -> ColumnImportances:
    """Yield each rule's importance, divided equally among its columns.

    For additive rules it is RuleFit's |weight| sqrt(s (1 - s)), where s is the mean firing (Friedman and Popescu 2008).
    For competing rules it is |weight| s.
    """
    for rule, share in zip(base.rules, _get_rule_supports(base), strict=True):
        support = rule.means[-1] if rule.means else share
        importance = abs(rule.weight) * (np.sqrt(support * (1 - support)) if base.is_additive else support)
        columns = dict.fromkeys(condition.column for condition in rule.conditions)
        yield from ((column, importance / len(columns)) for column in columns)


def _compute_impurity_decreases(base: RuleBase) -> ColumnImportances:
    """Yield each split's decrease in Gini impurity, weighted by the fraction of rows that reach it."""
    node_weights: dict[tuple[Condition, ...], np.ndarray] = defaultdict(lambda: np.zeros(len(base.prior)))
    for rule, share in zip(base.rules, _get_rule_supports(base), strict=True):
        class_shares = np.array(rule.shares or np.arange(len(base.prior)) == rule.label, float)
        for depth in range(len(rule.conditions) + 1):
            node_weights[rule.conditions[:depth]] += share * class_shares / class_shares.sum()
    for path, weights in node_weights.items():
        if path and weights.sum():
            parent = node_weights[path[:-1]]
            yield path[-1].column, weights.sum() * np.square(weights / weights.sum() - parent / parent.sum()).sum()


def _compute_fisher_scores(base: Neighborhoods) -> ColumnImportances:
    """Yield each axis's ratio of between-class variance to within-class variance."""
    prior = np.array(base.prior)
    means = np.array([gaussian.mean for gaussian in base.clouds])
    within = prior @ np.array([np.diag(gaussian.covariance) for gaussian in base.clouds]).reshape(means.shape)
    between = prior @ np.square(means - prior @ means)
    yield from zip((axis.column for axis in base.axes), (between / within).tolist(), strict=True)


def compute_cutoff_log_odds(decision: Decision | None) -> float:
    """Return the log-odds of class 1 at which a binary decision flips."""
    if isinstance(decision, ThresholdDecision):
        return float(_compute_clipped_logit(decision.probability)) * (1 if decision.label else -1)
    if isinstance(decision, CostDecision):
        (true_negative, false_positive), (false_negative, true_positive) = decision.matrix
        regrets = np.array([false_positive - true_negative, false_negative - true_positive])
        return float(-np.diff(np.log(np.maximum(regrets, max(EPSILON * regrets.max(), SMALLEST_NORMAL))))[0])
    return 0.0


def compute_margins(model: Model, values: np.ndarray) -> np.ndarray:
    """Return decision scores that agree with the predicted class: by [row] if binary, otherwise by [row, class]."""
    probabilities, _ = model.scorer(values)
    logits = _compute_logits(model, values, probabilities)
    if len(model.classes) == 2:
        margin = logits[:, 1] - logits[:, 0] - compute_cutoff_log_odds(model.decision)
        # At the cutoff, the sign must agree with the decision's rounding and tie-breaking.
        is_positive = model.choose_labels(probabilities) == 1
        return np.where(is_positive, np.maximum(margin, SMALLEST_NORMAL), np.minimum(margin, 0))
    if isinstance(model.decision, CostDecision):
        return -model.decision.compute_expected_costs(probabilities).T
    scores = logits - (logits * model.predictor.prior).sum(axis=1, keepdims=True)
    if isinstance(model.decision, ThresholdDecision):
        label = model.decision.label
        margin = _compute_clipped_logit(probabilities[:, label]) - _compute_clipped_logit(model.decision.probability)
        best_other = np.delete(scores, label, axis=1).max(axis=1)
        above = np.maximum(best_other + margin, np.nextafter(best_other, np.inf))
        below = np.minimum(best_other + margin, np.nextafter(best_other, -np.inf))
        scores[:, label] = np.where(model.choose_labels(probabilities) == label, above, below)
    return scores


def _compute_logits(model: Model, values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return log-probabilities by [row, class], up to an additive constant per row."""
    base, scorer = model.predictor, model.scorer
    if isinstance(base, RuleBase) and isinstance(scorer, RuleScorer) and base.is_additive:
        return scorer.compute_raw_scores(values).T
    has_zeros = isinstance(base, RuleBase) and base.inference.link == "share"
    return np.log(np.maximum(probabilities, EPSILON if has_zeros else SMALLEST_NORMAL))


def _compute_clipped_logit(probability: np.ndarray | float) -> np.ndarray:
    clipped = np.clip(probability, EPSILON, 1 - EPSILON)
    return np.log(clipped) - np.log1p(-clipped)
