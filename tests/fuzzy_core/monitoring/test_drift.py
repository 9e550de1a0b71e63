import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from fuzzy_core import ESTIMATORS, load
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import serialize_model
from fuzzy_core.monitoring.drift import measure_drift, replace_reference
from fuzzy_core.monitoring.histograms import compute_bin_edges
from fuzzy_core.shards import LocalShards
from tests.samples import make_fast_estimator, make_mixed_table

RELEASED = Path(__file__).parents[1] / "model" / "released"


def compute_expected_psi(training, current, edges=None):
    if edges is not None:
        training, current = (
            pd.cut(pd.Series(series), [-np.inf, *edges, np.inf], labels=False) for series in (training, current)
        )
    p, q = (series.value_counts(normalize=True, dropna=False) for series in (training, current))
    return ((p - q) * np.log(p / q)).sum()


def test_monitor_psi_and_firing_match_pandas(fitted, sample):
    training, current = sample(4000, 0)[0], sample(3000, 1)[0]
    current["size"] += 0.2
    drift, reference = fitted.monitor(current), fitted.model_.reference
    for name in ("size", "amount"):
        assert drift.psi[name] == pytest.approx(
            compute_expected_psi(training[name], current[name], reference.columns[name].edges)
        )
    for name in ("colour", "shop"):
        assert drift.psi[name] == pytest.approx(compute_expected_psi(training[name], current[name]))
    scores = [fitted.predict_proba(X)[:, 0] for X in (training, current)]
    assert drift.score_psi == pytest.approx(compute_expected_psi(*scores, reference.score.edges))
    assert [reference.mean_score, drift.mean_score] == pytest.approx([each.mean() for each in scores], rel=1e-5)
    assert drift.bins.loc["colour", "rows_now"].to_dict() == current["colour"].value_counts().to_dict()
    for X, share in ((training, "share_then"), (current, "share_now")):
        cases = fitted.assess(X, ["bad"] * len(X)).rule_cases
        assert drift.rules[share].tolist() == pytest.approx(cases / len(X))


@pytest.mark.integration
def test_monitor_false_positive_rate(fitted, sample):
    alarm_count = 0
    for rows in (1, 20, 60, 300, 3000):
        population, _ = sample(20 * rows, 2)
        for start in range(20):
            drift = fitted.monitor(population[start::20])
            alarm_count += bool(drift.drifted or drift.score_drifted or drift.rules["drifted"].any())
    assert alarm_count <= 1


@pytest.mark.parametrize("rows", [120, 3000])
@pytest.mark.parametrize(
    ("column", "shift"),
    [
        ("size", lambda series: series + 1),
        ("amount", lambda series: series.where(series.index % 2 == 0)),
        ("colour", lambda series: series.where(series.index % 4 > 0, "mauve")),
        ("shop", lambda series: series.where(series.index % 3 > 0, "S31")),
    ],
)
def test_monitor_flags_only_shifted_column(fitted, sample, column, shift, rows):
    X, _ = sample(rows, 3)
    drift = fitted.monitor(X.assign(**{column: shift(X[column])}))
    assert drift.drifted == [column] == drift.columns.index[drift.columns["drifted"]].tolist()
    if column == "size":
        assert drift.score.drifted and drift.rules["drifted"].any()


def test_monitor_ignores_small_significant_shift(fitted, sample):
    X, _ = sample(20_000, 4)
    X["size"] += 0.15
    assert fitted.monitor(X).columns.loc["size", "p_value"] < 1e-6 and not fitted.monitor(X).drifted
    assert fitted.monitor(X, limit=0.01).drifted[0] == "size"


@pytest.mark.parametrize("learner", ESTIMATORS)
@pytest.mark.integration
def test_monitor_every_learner_and_front(learner):
    table = make_mixed_table(400)
    X, fresh = table.drop(["class"]), make_mixed_table(400, 1).to_pandas()
    estimator = make_fast_estimator(learner).fit(X, table["class"])
    assert estimator.monitor(fresh.assign(size=fresh["size"] + 1)).drifted == ["size"]
    for model in (estimator.model_, *(point.model for point in estimator.front_)):
        drift = estimator.adopt(model).monitor(X)
        assert list(model.reference.columns) == model.used_columns
        assert drift.score_psi == 0 and not any(drift.psi.values())
        assert drift.rules["share_then"].equals(drift.rules["share_now"])


def test_monitor_regressor(regressor, counts):
    X, *_ = counts(1000, 1)
    assert not regressor.monitor(X).drifted
    X["size"] += 1
    drift = regressor.monitor(X)
    assert drift.drifted == ["size"] and drift.score.drifted
    assert drift.mean_score == pytest.approx(regressor.predict(X).mean())


@pytest.mark.integration
def test_measure_drift_shard_invariant(fitted, sample):
    values = fitted._encode_input(sample(30_000, 5)[0])
    results = []
    for cuts in ([], [0, 1, 12_345]):
        shards = LocalShards([[part] for part in np.split(values, cuts, axis=1)])
        drift = measure_drift(fitted.model_, shards, iter)
        results.append(
            (
                drift.psi,
                drift.score_psi,
                drift.mean_score,
                serialize_model(replace_reference(fitted.model_, shards, iter)),
            )
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("rows", [9, 15, 40, 500, 20_000])
def test_bin_edges_exclude_rare_values(rows):
    rng = np.random.default_rng(rows)
    for values in (rng.lognormal(10, 1, rows).round(2), rng.integers(10**8, 10**9, rows) * 1.0):
        edges = compute_bin_edges(values)
        assert not set(edges) & set(values)
        assert np.bincount(np.searchsorted(edges, values)).max() <= max(0.14 * rows, 20)


def test_bin_edges_isolate_frequent_value():
    assert compute_bin_edges(np.r_[np.zeros(3), np.ones(997)]) == (0,)
    values = np.repeat([0, 0.1, 0.3, 0.7], 100)
    for series in (values, values.astype(np.float32).astype(float)):
        assert np.bincount(np.searchsorted(compute_bin_edges(values), series)).tolist() == [100] * 4


def test_monitor_after_edit_rules(fitted, sample, tmp_path):
    estimator, file = copy.deepcopy(fitted), tmp_path / "rules.yaml"
    estimator.save_rules(file)
    content = yaml.safe_load(file.read_text())
    content["rules"] = [rule for rule in content["rules"] if "size" not in str(rule["if"])]
    content["rules"].append({"if": [["noise", "is", "high"]], "then": "bad"})
    file.write_text(yaml.safe_dump(content))
    X, y = sample(1500, 6)
    drift = estimator.edit_rules(file, X, y).monitor(X)
    assert "noise" in drift.psi and "size" not in estimator.model_.reference.columns
    assert drift.score_psi == 0 and drift.rules["share_then"].equals(drift.rules["share_now"])


def test_monitor_without_histograms_requires_reference():
    estimator, X = load(RELEASED / "1-hedge.json"), make_mixed_table(500).to_pandas()
    with pytest.raises(InputError, match=r"no histograms.*reference="):
        estimator.monitor(X)
    assert estimator.monitor(X.assign(size=X["size"] - 1), reference=X).drifted == ["size"]
    same = estimator.monitor(X, reference=X)
    assert same.score_psi == 0 and same.rules["share_then"].equals(same.rules["share_now"])
