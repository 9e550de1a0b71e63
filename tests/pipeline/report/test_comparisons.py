"""The baselines, and each rule's counterparts in the folds."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.evaluation.metrics import compute_metrics
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import InferenceConfig, Rule, RuleBase
from fuzzy_core.shards import LocalShards
from pipeline.report.baselines import (
    BOOSTING_BASELINE,
    LOGISTIC_BASELINE,
    RULES_MODEL,
    BaselineSplit,
    ReportSample,
    build_feature_matrices,
    compare_baselines,
)
from pipeline.report.held_out import compute_fold_stability
from pipeline.results import ScoredModel

COLUMNS = (Column("x", "number", 0, 100), Column("y", "number", 0, 100))


def make_threshold_model(cut, label=1, classes=("no", "yes")):
    """A model of one rule, for x from `cut` up."""
    rule = Rule((Condition("x", "is", "high"),), label, 2.0)
    prior = (1 / len(classes),) * len(classes)
    base = RuleBase((rule,), {"x": (Word("high", rises=(cut - 1, cut + 1)),)}, "linear", InferenceConfig(), prior)
    return Model("hedge", {}, "class", classes, COLUMNS, base)


def sample(compute_labels, rows=600, seed=0):
    x, y = np.random.default_rng(seed).uniform(0, 100, (2, rows))
    return ReportSample(
        pa.table({"x": x, "y": y}),
        compute_labels(x, y),
        np.ones(rows),
        np.arange(rows),
        np.zeros(rows),
        np.ones(rows),
    )


def compute_xor(x, y):
    return np.where((x > 50) ^ (y > 50), "yes", "no")


@pytest.mark.integration
def test_boosting_leads_on_xor():
    model, test = make_threshold_model(50), sample(compute_xor, seed=1)
    comparison = compare_baselines(
        [BaselineSplit(model, sample(compute_xor), test)], COLUMNS, {"no": 1, "yes": 1}, seed=0
    )
    standings = {standing.name: standing for standing in comparison.standings}
    assert (
        standings[BOOSTING_BASELINE].scores["accuracy"] > 0.9
        and standings[BOOSTING_BASELINE].lead > 5 * standings[BOOSTING_BASELINE].margin
    )
    assert standings[LOGISTIC_BASELINE].scores["accuracy"] < 0.65
    scores, truth = model.classify_batch(test.table), test.labels == "yes"
    assert standings[RULES_MODEL].scores == pytest.approx(
        {
            "accuracy": np.mean(scores.labels == truth),
            "balanced_accuracy": balanced_accuracy_score(truth, scores.labels),
            "log_loss": log_loss(truth, scores.probabilities),
            "cost": np.mean(scores.labels != truth),
            "auc": roc_auc_score(truth, scores.probabilities[:, 1]),
        }
    )


@pytest.mark.integration
def test_baselines_use_class_weights_and_threshold():
    training, test = sample(compute_xor), sample(lambda x, y: np.full(len(x), "yes"), seed=1)
    for model, weight in ((make_threshold_model(50), 100), (make_threshold_model(50).with_decision(threshold=0.05), 1)):
        standings = compare_baselines(
            [BaselineSplit(model, training, test)], COLUMNS, {"no": 1, "yes": weight}, seed=0
        ).standings
        assert next(each for each in standings if each.name == LOGISTIC_BASELINE).scores["accuracy"] == 1


@pytest.mark.integration
def test_baseline_lead_is_cost_saving():
    model, rows = make_threshold_model(50).with_decision(costs={"yes": {"no": 7}}), sample(compute_xor)
    comparison = compare_baselines([BaselineSplit(model, rows, rows)], COLUMNS, {"no": 1, "yes": 1}, seed=0)
    rules, _, boosting, _ = comparison.standings
    assert comparison.aim == "cost" and rules.scores["cost"] == pytest.approx(np.mean(rows.labels == "no"))
    assert boosting.lead == pytest.approx(rules.scores["cost"] - boosting.scores["cost"]) and boosting.lead > 0.3


@pytest.mark.integration
def test_baseline_work_is_bounded():
    rows = sample(lambda x, y: x.astype(int).astype(str), rows=1000)
    comparison = compare_baselines(
        [BaselineSplit(make_threshold_model(50, classes=tuple(range(100))), rows, rows)] * 5,
        COLUMNS,
        dict.fromkeys(rows.labels, 1),
        seed=0,
    )
    assert (comparison.rounds, comparison.splits) == (0, 1)


def test_baseline_features_ignore_test_rows():
    training, labels = pa.table({"x": [1.0, None, 5.0], "y": [2.0, 2.0, 2.0]}), np.array([0, 1, 1])
    tests = (pa.table({"x": [value], "y": [value]}) for value in (3.0, np.nan, 1e9))
    first, *others = (build_feature_matrices(training, test, COLUMNS, labels)[0] for test in tests)
    assert all(np.array_equal(first, other) for other in others)


def test_fold_evidence_counts_only_identical_rules():
    x = np.arange(100.0)
    table = pa.table({"x": x, "class": np.where(x >= 70, "yes", "no")})
    models = [
        make_threshold_model(60),
        make_threshold_model(50),
        make_threshold_model(90),
        make_threshold_model(60, label=0),
    ]
    trials = [
        ScoredModel(model, compute_metrics(model, LocalShards([ArrowSource(table)]), ColumnRoles("class")), {})
        for model in models
    ]
    (evidence,) = compute_fold_stability(make_threshold_model(60), [0], trials, table)
    assert evidence.overlaps == pytest.approx([1, 40 / 50, 10 / 40, 0])
    assert (evidence.recurrences, evidence.cases, evidence.rate) == (2, 40, pytest.approx(30 / 40))
