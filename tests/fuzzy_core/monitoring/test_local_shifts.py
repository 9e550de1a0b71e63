"""Drift that is confined to few rows, and the false-positive rate of all the drift tests together."""

import copy

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from fuzzy_core.model.model import DriftReference
from fuzzy_core.monitoring.drift import measure_drift
from fuzzy_core.shards import LocalShards
from tests.samples import make_fast_estimator


def generate_payments(row_count, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "amount": rng.lognormal(4, 1, row_count),
            "refund": np.where(rng.random(row_count) < 0.96, 0, rng.lognormal(3, 0.5, row_count)),
            "items": rng.integers(0, 5, row_count),
            "fee": rng.choice([0.1, 0.3, 0.7], row_count, p=[0.6, 0.38, 0.02]),
            "channel": rng.choice(["shop", "web", "proxy"], row_count, p=[0.6, 0.395, 0.005]),
        }
    )


@pytest.fixture(scope="module")
def classifier():
    X = generate_payments(12_000, 0)
    risk = 0.8 * np.log(X["amount"]) + 2 * (X.refund > 0) + 0.5 * X["items"] + 3 * X.fee + 9 * (X.channel == "proxy")
    y = np.where(risk + np.random.default_rng(1).logistic(size=len(X)) > 8.5, "fraud", "ok")
    estimator = make_fast_estimator("hedge", max_rules=10).fit(X, y)
    assert set(estimator.model_.used_columns) == set(X)
    return estimator


def downgrade_to_format_2(estimator):
    stored = estimator.model_.reference
    columns = {name: replace(histogram, fine=None) for name, histogram in stored.columns.items()}
    reference = DriftReference(columns, replace(stored.score, fine=None), stored.label, stored.mean_score)
    return copy.deepcopy(estimator).adopt(replace(estimator.model_, reference=reference))


@pytest.fixture(scope="module", params=[2, 3], ids="format_{}".format)
def any_format(request, classifier):
    return classifier if request.param == 3 else downgrade_to_format_2(classifier)


def test_monitor_rare_category_shift(any_format):
    X = generate_payments(8000, 2)
    X.loc[:160, "channel"] = "proxy"
    drift = any_format.monitor(X)
    assert drift.drifted == ["channel"] and drift.score_drifted
    assert max(drift.psi["channel"], drift.score_psi) < drift.limit


@pytest.mark.parametrize(("old", "new"), [(4, 400), (4, 5), (0, -1)])
def test_monitor_out_of_range_values(any_format, old, new):
    X = generate_payments(300, 3)
    drift = any_format.monitor(X.replace({"items": {old: new}}))
    assert drift.drifted == ["items"] and drift.psi["items"] > 0.25
    assert drift.bins.loc["items", "rows_now"].sum() == 300


def test_monitor_scaled_up_tail(any_format):
    X = generate_payments(3000, 4)
    X["amount"] *= np.where(X["amount"] > X["amount"].quantile(0.97), 100, 1)
    assert any_format.monitor(X).drifted == ["amount"]


def test_monitor_scaled_down_tail(classifier):
    X = generate_payments(3000, 4)
    X["amount"] /= np.where(X["amount"] > X["amount"].quantile(0.98), 10, 1)
    drift = classifier.monitor(X)
    assert drift.drifted == ["amount"] and drift.psi["amount"] < drift.limit


@pytest.mark.parametrize("factor", [0.01, 0.5, 2, 100])
def test_monitor_zero_inflated_shift(classifier, factor):
    X = generate_payments(3000, 5)
    assert classifier.monitor(X.assign(refund=factor * X.refund)).drifted == ["refund"]


def test_monitor_joint_shift_with_equal_marginals():
    rng = np.random.default_rng(6)
    X = pd.DataFrame({name: rng.choice(["yes", "no"], 8000, p=[0.08, 0.92]) for name in ("abroad", "night")})
    pinned = [{"if": [["abroad", "is", "yes"], ["night", "is", "yes"]], "then": True}]
    estimator = make_fast_estimator("hedge", pinned=pinned).fit(X, (X.abroad == "yes") & (X.night == "yes"))
    correlated = X.copy()
    correlated.loc[:2000, "night"] = X.abroad
    drift = estimator.monitor(correlated)
    assert sorted(drift.drifted) == ["abroad", "night"] and drift.score_drifted


def test_monitor_decision_share_shift(classifier):
    X = generate_payments(12_000, 0)
    stored = classifier.model_.reference
    fraud, ok = stored.decision_counts
    assert fraud == (classifier.predict(X) == "fraud").sum()
    model = replace(classifier.model_, reference=replace(stored, decision_counts=(fraud // 3, ok + fraud - fraud // 3)))
    shards = LocalShards([[classifier._encode_input(X)]])
    assert measure_drift(model, shards, iter).score.local.subset == "→ fraud"
    assert not measure_drift(model.with_decision(threshold=0.1), shards, iter).score_drifted


def test_monitor_ignores_float32_rounding(any_format):
    X = generate_payments(12_000, 0)
    drift = any_format.monitor(X.assign(fee=X.fee.astype("float32").astype(float) * (1 + 5e-8)))
    assert all(shift.local is None for shift in drift.shifts)


def test_monitor_ignores_training_outliers():
    def generate_outliers(seed):
        values = np.random.default_rng(seed).normal(size=8000)
        return pd.DataFrame({"x": np.where(np.arange(8000) < 40, 1e6 * (3 + values), values)})

    estimator = make_fast_estimator("hedge").fit(generate_outliers(0), generate_outliers(0).x > 0)
    assert estimator.model_.columns[0].high < 100
    assert not estimator.monitor(generate_outliers(1)).drifted
    assert not downgrade_to_format_2(estimator).monitor(generate_outliers(1)).drifted


@pytest.mark.integration
@pytest.mark.parametrize("row_count", [30, 5000])
def test_monitor_fresh_samples_no_drift(any_format, row_count):
    drifts = (any_format.monitor(generate_payments(row_count, [7, seed])) for seed in range(100))
    assert sum(bool(drift.drifted or drift.score_drifted) for drift in drifts) <= 1


@pytest.mark.parametrize("learner", ["chi", "neighborhood"])
def test_monitor_memorizing_model_no_drift(learner):
    rng = np.random.default_rng(8)
    estimator = make_fast_estimator(learner).fit(rng.random((600, 7)), rng.integers(0, 2, 600))
    assert not estimator.monitor(rng.random((2000, 7))).score_drifted
    assert estimator.monitor(rng.random((2000, 7)) ** 8).score_drifted
