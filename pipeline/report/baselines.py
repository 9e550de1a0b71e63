"""Linear, gradient boosting and constant baselines, fitted on a bounded sample of the training rows."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, TweedieRegressor
from threadpoolctl import threadpool_limits

from fuzzy_core.dataset.columns import Column, encode_columns
from fuzzy_core.dataset.dataset import compute_sampling_rates
from fuzzy_core.dataset.folds import compute_class_offsets
from fuzzy_core.dataset.source import FilteredSource, Rows, read_table
from fuzzy_core.dataset.targets import LabeledData, absorb_offsets, format_label
from fuzzy_core.evaluation.metrics import compute_row_losses
from fuzzy_core.evaluation.proportions import Z_95
from fuzzy_core.model.decision import CostDecision
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RegressionTarget
from fuzzy_core.numerics import compute_log_probabilities

MAX_SAMPLE_ROWS, MIN_SAMPLE_ROWS = 20_000, 500
MAX_SAMPLE_CELLS = 400_000

MAX_ONE_HOT_CATEGORIES = 20
MAX_BASELINE_FEATURES = 100

RULES_MODEL, LOGISTIC_BASELINE, BOOSTING_BASELINE, PRIOR_BASELINE = "rules", "linear", "boosting", "guess"
MAX_BOOSTING_ROUNDS, MIN_BOOSTING_ROUNDS, MAX_LEAF_NODES, MIN_SAMPLES_LEAF = 50, 20, 16, 10
# The budget is in leaves grown, not in seconds, so that the report is deterministic.
BOOSTING_LEAF_BUDGET = 9_000
CELLS_PER_LEAF = 12_000  # Reading this many cells for one tree takes as long as growing a leaf.

Predictions = dict[str, np.ndarray]  # One split's test predictions or probabilities, by model name.
RowScores = dict[str, tuple[np.ndarray, np.ndarray]]  # Per-row values and weights, by score name.

LINEAR_BASELINE, CONSTANT_BASELINE = "linear_number", "constant"
RIDGE_ALPHA = 1e-3  # Per row.


@dataclass(frozen=True)
class ReportSample:
    table: pa.Table
    labels: np.ndarray  # Each row's class, or its stratum for regression, as text.
    weights: np.ndarray  # Row weights divided by the class's sampling rate.
    row_indices: np.ndarray  # Among the table's labeled rows.
    targets: np.ndarray  # Zeros for classification.
    exposure: np.ndarray
    offsets: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def filter_rows(self, mask: np.ndarray) -> ReportSample:
        arrays = (self.labels, self.weights, self.row_indices, self.targets, self.exposure)
        offsets = None if self.offsets is None else self.offsets[mask]
        return replace(ReportSample(self.table.filter(mask), *(array[mask] for array in arrays)), offsets=offsets)


def draw_report_sample(labeled: LabeledData, names: list[str], seed: int) -> ReportSample:
    """Draw a stratified sample of the columns `names`, independent of sharding. Rare classes keep all their rows."""
    class_rows, rng = labeled.class_counts, np.random.default_rng(seed)
    size = int(np.clip(MAX_SAMPLE_CELLS // max(len(names), 1), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
    counts = np.ceil(class_rows * compute_sampling_rates(class_rows, size)).astype(int).clip(max=class_rows)
    labels = np.repeat(np.arange(len(counts)), counts)
    ranks = [rng.choice(rows, count, replace=False) for rows, count in zip(class_rows, counts, strict=True)]
    positions = (np.cumsum(class_rows) - class_rows)[labels] + np.concatenate(ranks)
    starts = compute_class_offsets(np.array(labeled.shards.map(Rows.count_by_class)))
    tables, *arrays = zip(*labeled.shards.map(_fetch_sample_rows, names, labels, positions, starts), strict=True)
    sample_indices, weights, *rest = map(np.concatenate, arrays)
    weights = weights * (class_rows / counts)[labels[sample_indices]]
    return ReportSample(pa.concat_tables(tables), np.array(labeled.class_names)[labels[sample_indices]], weights, *rest)


def _fetch_sample_rows(
    rows: Rows, names: list[str], labels: np.ndarray, positions: np.ndarray, starts: np.ndarray
) -> tuple[pa.Table, *tuple[np.ndarray, ...]]:
    """Return this shard's sampled rows, their indices in the sample, and the other `ReportSample` arrays."""
    counts, ranks = rows.count_by_class(), positions - starts[labels]
    local = np.flatnonzero((ranks >= 0) & (ranks < counts[labels]))
    row_indices = np.argsort(rows.labels, kind="stable")[(np.cumsum(counts) - counts)[labels[local]] + ranks[local]]
    mask = np.zeros(len(rows), bool)
    mask[row_indices] = True
    table = read_table(FilteredSource(rows.source, mask), names).combine_chunks()
    weights = np.ones(len(local)) if rows.row_weights is None else rows.row_weights[mask]
    targets = np.zeros(len(local)) if rows.targets is None else rows.targets[mask]
    exposure = np.ones(len(local)) if rows.exposure is None else rows.exposure[mask]
    offsets = np.zeros(len(local)) if rows.offsets is None else rows.offsets[mask]
    global_indices = rows.row_offset + np.sort(row_indices)
    return table, local[np.argsort(row_indices)], weights, global_indices, targets, exposure, offsets


def build_feature_matrices(
    training: pa.Table, test: pa.Table, columns: Sequence[Column], labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and test matrices [row, feature], standardized and selected on the training rows."""
    train_count = training.num_rows
    values = np.hstack([encode_columns(training, columns), encode_columns(test, columns)])
    features = np.vstack(
        [
            _encode_column_features(column_values, column, train_count)
            for column_values, column in zip(values, columns, strict=True)
        ]
    )
    features -= features[:, :train_count].mean(axis=1, keepdims=True)
    std = features[:, :train_count].std(axis=1, keepdims=True)
    features /= np.where(std > 0, std, 1)
    if len(features) > MAX_BASELINE_FEATURES:
        # With unit variance, the spread of the class means orders the features as an F test does.
        between = sum(
            features[:, :train_count][:, labels == label].sum(axis=1) ** 2 / np.sum(labels == label)
            for label in set(labels)
        )
        features = features[np.sort(np.argsort(-between, kind="stable")[:MAX_BASELINE_FEATURES])]
    return features.T[:train_count], features.T[train_count:]


def _encode_column_features(values: np.ndarray, column: Column, train_count: int) -> np.ndarray:
    """Impute the median or one-hot encode frequent categories, and add a missing-value indicator if needed."""
    is_missing = ~np.isfinite(values)
    present = values[:train_count][~is_missing[:train_count]]
    if column.is_numeric:
        features = [np.where(is_missing, np.median(present) if len(present) else 0.0, values)]
    else:
        counts = np.bincount(present.astype(int), minlength=1)
        features = [values == code for code in np.argsort(-counts, kind="stable")[:MAX_ONE_HOT_CATEGORIES]]
    return np.array([*features, is_missing] if len(present) < train_count else features, float)


class BaselineSplit(NamedTuple):
    """A model with samples of its training rows and of its held-out rows."""

    model: Model
    training: ReportSample
    test: ReportSample


class BaselineScore(NamedTuple):
    name: str
    scores: dict[str, float]
    lead: float  # Improvement over the rules in the primary metric.
    margin: float  # Half the width of the lead's 95% interval.


@dataclass(frozen=True)
class BaselineComparison:
    standings: list[BaselineScore]
    aim: str  # The name of the primary metric.
    splits: int  # The number of splits within the boosting budget.
    training_rows: int  # In the first split.
    test_rows: int  # In all splits.
    rounds: int  # Zero if there are too many classes to boost.


def compare_baselines(
    splits: Sequence[BaselineSplit], columns: Sequence[Column], class_weights: Mapping[str, float], seed: int
) -> BaselineComparison:
    """Fit the baselines with the rules' loss, class weights and decision rule, and score all on the same rows."""
    model = splits[0].model
    rounds, split_count = compute_boosting_budget(splits[0], len(columns))
    splits = splits[:split_count]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if target := model.regression_target:
            rounds = max(rounds, MIN_BOOSTING_ROUNDS)
            predictions = [_predict_regression_split(split, columns, target, rounds, seed) for split in splits]
            row_scores = _score_regression_rows(splits, predictions, target)
        else:
            predictions = [_predict_class_split(split, columns, class_weights, rounds, seed) for split in splits]
            row_scores = _score_classification_rows(splits, predictions)
    metric = _select_primary_metric(model, class_weights)
    results = [_summarize_scores(name, scores, row_scores[RULES_MODEL], metric) for name, scores in row_scores.items()]
    if len(model.classes) == 2:
        _add_auc(results, splits, predictions)
    test_rows = sum(len(split.test) for split in splits)
    return BaselineComparison(results, metric, len(splits), len(splits[0].training), test_rows, rounds)


def _select_primary_metric(model: Model, class_weights: Mapping[str, float]) -> str:
    """Name the metric that ranks the models. Costs, a threshold and class weights do not optimize accuracy."""
    if model.is_regression:
        return "explained"
    if isinstance(model.decision, CostDecision):
        return "cost"
    return "balanced_accuracy" if model.decision or len(set(class_weights.values())) > 1 else "accuracy"


def compute_boosting_budget(split: BaselineSplit, column_count: int) -> tuple[int, int]:
    """Return the numbers of boosting rounds and of splits that fit in `BOOSTING_LEAF_BUDGET`."""
    class_count, row_count = len(split.model.classes), len(split.training)
    tree_cost = (
        min(MAX_LEAF_NODES, row_count / MIN_SAMPLES_LEAF / 2 + 2) * (1 + min(column_count, 100) / 100)
        + row_count * column_count / CELLS_PER_LEAF
    )
    round_cost = tree_cost * (class_count if class_count > 2 else 1)
    rounds = min(MAX_BOOSTING_ROUNDS, int(BOOSTING_LEAF_BUDGET / round_cost))
    return (rounds, int(BOOSTING_LEAF_BUDGET / round_cost / rounds)) if rounds >= MIN_BOOSTING_ROUNDS else (0, 1)


def _predict_class_split(
    split: BaselineSplit, columns: Sequence[Column], class_weights: Mapping[str, float], rounds: int, seed: int
) -> Predictions:
    model, training, test = split
    class_count = len(model.classes)
    labels = _encode_labels(training, model)
    weights = training.weights * np.array([class_weights[text] for text in training.labels])
    weights /= weights.mean()
    features, test_features = build_feature_matrices(training.table, test.table, columns, labels)
    learners = {LOGISTIC_BASELINE: LogisticRegression(max_iter=100, tol=1e-3)}
    if rounds:
        learners[BOOSTING_BASELINE] = HistGradientBoostingClassifier(**get_boosting_params(rounds, seed))
    probabilities = {RULES_MODEL: model.classify_batch(test.table).probabilities}
    for name, learner in learners.items():
        learner.fit(features, labels, sample_weight=weights if np.ptp(weights) else None)
        probabilities[name] = np.zeros((len(test), class_count))
        probabilities[name][:, learner.classes_] = learner.predict_proba(test_features)
    probabilities[PRIOR_BASELINE] = np.tile(np.bincount(labels, weights, class_count) / len(labels), (len(test), 1))
    return probabilities


def _encode_labels(sample: ReportSample, model: Model) -> np.ndarray:
    """Return each row's index in `model.classes`, or -1 for an unknown class."""
    indices = {format_label(label): index for index, label in enumerate(model.classes)}
    return np.array([indices.get(text, -1) for text in sample.labels])


def _score_classification_rows(splits: Sequence[BaselineSplit], predictions: list[Predictions]) -> dict[str, RowScores]:
    weights = np.concatenate([split.test.weights for split in splits])
    classes = np.unique(np.concatenate([split.test.labels for split in splits]), return_inverse=True)[1]
    balanced_weights = weights / np.bincount(classes, weights)[classes]
    labels = [_encode_labels(split.test, split.model) for split in splits]
    row_scores = {}
    for name in predictions[0]:
        by_split = zip(splits, predictions, labels, strict=True)
        is_correct, loss, cost = np.hstack([_score_probabilities(p[name], y, split.model) for split, p, y in by_split])
        row_scores[name] = {
            "accuracy": (is_correct, weights),
            "balanced_accuracy": (is_correct, balanced_weights),
            "log_loss": (loss, weights),
            "cost": (cost, weights),
        }
    return row_scores


def _score_probabilities(probabilities: np.ndarray, labels: np.ndarray, model: Model) -> np.ndarray:
    """Return [(is correct, log loss, cost), row]. A row of an unknown class has the largest cost."""
    predicted, is_known, decision = model.choose_labels(probabilities), labels >= 0, model.decision
    costs = np.array(decision.matrix) if isinstance(decision, CostDecision) else 1 - np.eye(len(model.classes))
    loss = -compute_log_probabilities(probabilities[np.arange(len(labels)), labels] * is_known)
    return np.array([predicted == labels, loss, np.where(is_known, costs[labels, predicted], costs.max())])


def get_boosting_params(rounds: int, seed: int) -> dict[str, Any]:
    """Return the booster's parameters. The learning rate grows as `rounds` falls, to keep their product fixed."""
    return {
        "max_iter": rounds,
        "learning_rate": 7.5 / rounds,
        "max_leaf_nodes": MAX_LEAF_NODES,
        "min_samples_leaf": MIN_SAMPLES_LEAF,
        "l2_regularization": 1.0,
        "max_features": 0.5,
        "max_bins": 64,
        "early_stopping": False,
        "random_state": seed,
    }


def _summarize_scores(name: str, row_scores: RowScores, rule_scores: RowScores, metric: str) -> BaselineScore:
    """Average `row_scores`, and estimate the lead in `metric` from paired differences with `rule_scores`."""
    scores = {key: float(np.average(values, weights=weights)) for key, (values, weights) in row_scores.items()}
    if "rmse" in scores:
        scores["rmse"] **= 0.5
    values, weights = row_scores[metric]
    gains = (values - rule_scores[metric][0]) * (-1 if metric == "cost" else 1)
    lead = np.average(gains, weights=weights)
    margin = Z_95 * np.linalg.norm(weights * (gains - lead)) / weights.sum()
    return BaselineScore(name, scores, float(lead), float(margin))


def _add_auc(results: list[BaselineScore], splits: Sequence[BaselineSplit], predictions: list[Predictions]) -> None:
    """Add the mean AUC over splits. Probabilities from different fits are not comparable, so are not pooled."""
    for result in results:
        areas = []
        for (model, _, test), probabilities in zip(splits, predictions, strict=True):
            is_positive = test.labels == format_label(model.classes[-1])
            if is_positive.any() and not is_positive.all():
                areas.append(_compute_auc(is_positive, probabilities[result.name][:, -1], test.weights))
        if areas:
            result.scores["auc"] = float(np.mean(areas))


def _compute_auc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Equal to scikit-learn's `roc_auc_score`, whose input checks would take a tenth of a small report's time."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positive, negative = (np.bincount(ranks, weights * mask) for mask in (is_positive, ~is_positive))
    return float((positive * (np.cumsum(negative) - negative / 2)).sum() / positive.sum() / negative.sum())


def _score_regression_rows(
    splits: Sequence[BaselineSplit], predictions: list[Predictions], target: RegressionTarget
) -> dict[str, RowScores]:
    """Score each row. "explained" is D squared: the fraction of the constant baseline's loss that is removed."""
    targets = np.concatenate([split.test.targets for split in splits])
    weights = np.concatenate([split.test.weights for split in splits])
    exposure = np.concatenate([split.test.exposure for split in splits])
    pooled = {name: np.concatenate([by_name[name] for by_name in predictions]) for name in predictions[0]}

    def compute_losses(predicted: np.ndarray) -> np.ndarray:
        if target.loss == "squared_error":
            return np.square(targets - predicted)
        return compute_row_losses(targets, predicted, target, splits[0].model.target, exposure)

    null_loss = np.average(compute_losses(pooled[CONSTANT_BASELINE]), weights=weights) or 1.0
    return {
        name: {
            "rmse": (np.square(targets - predicted), weights),
            "mae": (np.abs(targets - predicted), weights),
            "explained": (1 - compute_losses(predicted) / null_loss, weights),
        }
        for name, predicted in pooled.items()
    }


def _predict_regression_split(
    split: BaselineSplit, columns: Sequence[Column], target: RegressionTarget, rounds: int, seed: int
) -> Predictions:
    """Fit each baseline to the rate at an offset of 0, with rows weighted by exposure, and predict the test targets."""
    model, training, test = split
    offsets = np.zeros(len(training)) if training.offsets is None else training.offsets
    targets, exposure = absorb_offsets(training.targets, training.exposure, offsets, target.is_logarithmic)
    rates, weights = targets / exposure, training.weights * training.exposure
    if target.is_logarithmic:
        weights *= np.exp((2 - target.variance_power) * offsets)
    weights /= weights.mean()
    scale = np.average(np.abs(rates), weights=weights)
    predicted = {RULES_MODEL: model.predict_targets(model.encode_batch(test.table))}
    if scale:  # A count may be zero in all of a fold's rows, and then there is nothing to fit.
        features, test_features = build_feature_matrices(training.table, test.table, columns, training.labels)
        linear = _fit_predict_linear(features, rates / scale, weights, test_features, target)
        predicted[LINEAR_BASELINE] = scale * linear
        params = get_boosting_params(rounds, seed)
        loss = "poisson" if target.loss == "tweedie" else target.loss  # scikit-learn's boosting has no Tweedie loss.
        booster = HistGradientBoostingRegressor(loss=loss, quantile=target.quantile, **params)
        booster.fit(features, rates / scale, weights if np.ptp(weights) else None)
        predicted[BOOSTING_BASELINE] = scale * booster.predict(test_features)
    constant = np.full(len(test), _compute_best_constant(rates, weights, target))
    names = (RULES_MODEL, LINEAR_BASELINE, BOOSTING_BASELINE, CONSTANT_BASELINE)
    return {name: target.apply_offsets(predicted.get(name, constant), test.offsets) * test.exposure for name in names}


def _fit_predict_linear(
    features: np.ndarray, rates: np.ndarray, weights: np.ndarray, test_features: np.ndarray, target: RegressionTarget
) -> np.ndarray:
    """Fit a GLM and predict. A quantile shifts least squares by its residuals' quantile: the exact fit is slow."""
    if target.is_logarithmic:
        learner = TweedieRegressor(power=target.variance_power, link="log", alpha=RIDGE_ALPHA, tol=1e-3)
        return learner.fit(features, rates, weights).predict(test_features)
    ridge = Ridge(alpha=RIDGE_ALPHA * len(rates)).fit(features, rates, weights)
    return ridge.predict(test_features) + _compute_best_constant(rates - ridge.predict(features), weights, target)


def _compute_best_constant(values: np.ndarray, weights: np.ndarray, target: RegressionTarget) -> float:
    if target.loss == "quantile":
        return float(np.quantile(values, target.quantile or 0.5, weights=weights, method="inverted_cdf"))
    return float(np.average(values, weights=weights))
