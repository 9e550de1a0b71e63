"""Test the sentences with which the evaluation and drift pages open."""

import copy

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.export.front import get_training_scores
from fuzzy_core.export.markup import Paragraph
from pipeline.report.drift import build_drift_blocks
from pipeline.report.evaluation import EvaluationReport
from tests.fuzzy_core.model.scorecards import make_table, make_targets


@pytest.fixture(scope="module")
def fitted():
    X, scores = make_table()
    y = make_targets(scores)["binary"]
    return HedgeRuleClassifier(generations=0, threshold={"bad": 0.3}).fit(X, y), X, y


def list_drift_findings(estimator, rows):
    return [block.text for block in build_drift_blocks(estimator.monitor(rows)) if isinstance(block, Paragraph)]


def test_evaluation_findings_have_scores_segment_and_cutoff(fitted):
    estimator, X, y = fitted
    shifted = np.where(X["home"] == "family", "bad", y)
    findings = EvaluationReport(estimator.evaluate(X, shifted, by="home")).build_findings()
    headline, segment, rate, cutoff, *_ = (finding.text for finding in findings)
    now, then = (estimator.evaluate(X, labels).metrics["auc"] for labels in (shifted, y))
    assert headline.startswith(f"AUC is {now:.3f} on {len(X):,} rows, against {then:.3f} on") and now != then
    assert f"where home is family: 100.0% on {np.sum(X['home'] == 'family')} rows" in segment
    assert f"In training, the actual figure was {np.mean(y == 'bad'):.1%}." in rate
    is_flagged = estimator.predict(X) == "bad"
    flagged, caught = is_flagged.mean(), is_flagged[shifted == "bad"].mean()
    assert f"cut-off of 30.0%, it flagged {flagged:.1%} of the rows and caught {caught:.1%} of the bad rows" in cutoff


def test_training_scores_use_row_weights_without_class_weights(fitted):
    _, X, y = fitted
    weights = 1 + np.arange(len(y)) % 3
    estimator = HedgeRuleClassifier(generations=0, class_weight={"bad": 5}).fit(X, y, sample_weight=weights)
    scores, probabilities = get_training_scores(estimator.model_), estimator.predict_proba(X)
    assert scores["auc"] == pytest.approx(roc_auc_score(y, probabilities[:, 1], sample_weight=weights), abs=1e-3)
    assert scores["log_loss"] == pytest.approx(log_loss(y, probabilities, sample_weight=weights), abs=1e-3)


def test_training_scores_omit_accuracy_after_new_threshold(fitted):
    estimator = fitted[0]
    changed = get_training_scores(copy.copy(estimator).decide_by(threshold={"bad": 0.6}).model_)
    assert "accuracy" in get_training_scores(estimator.model_) and "accuracy" not in changed and "auc" in changed


def test_drift_findings_have_category_move_and_cutoff(fitted):
    estimator, X, _ = fitted
    shifted = X.assign(home=X["home"].mask(X.index % 2 == 0, "family"))
    findings = list_drift_findings(estimator, shifted)
    then, now = ((rows["home"] == "family").mean() for rows in (X, shifted))
    assert f"In “home”, rows with “family” went from {then:.0%} to {now:.0%}." in findings
    then, now = ((estimator.predict(rows) == "bad").mean() for rows in (X, shifted))
    assert (
        f"At its own cut-off, the model chose bad for {then:.0%} of the rows, and now does for {now:.0%}." in findings
    )


@pytest.mark.parametrize(("offset", "direction"), [(10, "up"), (-10, "down")])
def test_drift_findings_have_numeric_direction(fitted, offset, direction):
    estimator, X, _ = fitted
    assert list_drift_findings(estimator, X.assign(age=X["age"] + offset))[1].startswith(
        f"“age” has moved {direction}."
    )
