"""Actual against expected, lift, double lift and the groups' rates, against direct calculations."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import PoissonRegressor
from statsmodels.stats.proportion import confint_proportions_2indep

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.evaluation import evaluate_model
from fuzzy_core.evaluation.proportions import Proportion
from pipeline.cli import main
from tests.samples import split_into_shards


def make_policies(row_count=20_000, seed=0):
    """Drivers of 18 to 20 are 1% of the rows, and claim three times as often."""
    rng = np.random.default_rng(seed)
    age = np.where(rng.random(row_count) < 0.01, rng.integers(18, 21, row_count), rng.integers(21, 80, row_count))
    X = pd.DataFrame({"age": age, "power": rng.uniform(0, 1, row_count), "years": rng.uniform(0.2, 1, row_count)})
    X["sex"] = rng.choice(["female", "male"], row_count, p=[0.3, 0.7])
    X["tariff"] = 0.2 * np.exp(1.5 * X["power"]) * np.where(age <= 20, 3, 1)
    return X, pd.Series(rng.poisson(X["tariff"] * X["years"]), name="claims")


@cache
def fit_regressor(column="power"):
    X, y = make_policies(5_000, seed=1)
    return HedgeRuleRegressor(loss="poisson", generations=0).fit(X[[column, "years"]], y, exposure="years")


@cache
def fit_classifier():
    X, y = make_policies(5_000, seed=1)
    return HedgeRuleClassifier(threshold=0.3, generations=0).fit(X[["power"]], (y > 0).astype(int))


def test_actual_expected_cut_points_start_bands():
    model, (X, y) = fit_regressor(), make_policies()
    table = model.evaluate(X, y, by={"age": [21, 25, 65], "power": [0.25, 0.5]}).actual_expected
    assert table.loc["age"].index.tolist() == ["< 21", "21 to 24", "25 to 64", "≥ 65"]
    assert table.loc["power"].index.tolist() == ["< 0.25", "0.25 to < 0.5", "≥ 0.5"]
    amounts = pd.DataFrame({"exposure": X["years"], "actual_total": y, "expected_total": model.predict(X)})
    expected = amounts.groupby(np.digitize(X["age"], [21, 25, 65])).sum()
    assert table.loc["age"][expected.columns].to_numpy() == pytest.approx(expected.to_numpy())
    assert (table.loc["age"]["ratio_lower"] > 1).tolist() == [True, False, False, False]


def test_actual_expected_date_cut_points():
    X, y = make_policies(1_000)
    X["start"] = pd.date_range("2024-01-01", periods=len(X))
    table = fit_regressor().evaluate(X, y, by={"start": ["2024-01-11", "2025-01-01"]}).actual_expected
    assert table["rows"].tolist() == [10, 356, 634]


def test_actual_expected_automatic_bands_isolate_a_thin_tail():
    table = fit_regressor().evaluate(*make_policies(), by="age").actual_expected.loc["age"]
    assert table.index[0] == "≤ 20" and table["ratio_lower"].iloc[0] > 2


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "tweedie"])
@pytest.mark.integration
def test_actual_expected_intervals_cover_the_true_ratio(loss):
    (X, y), rng = make_policies(30_000), np.random.default_rng(2)
    y = y if loss == "poisson" else rng.gamma(2 * y, 50)
    model = HedgeRuleRegressor(loss=loss, generations=0).fit(X[["power", "years"]], y, exposure="years")
    groups = {f"group{index}": rng.integers(100, size=len(X)).astype(str).astype(object) + "g" for index in range(4)}
    table = model.evaluate(X, y, by=groups).actual_expected
    assert len(table) == 400
    assert 0.92 < ((table["ratio_lower"] < 1) & (table["ratio_upper"] > 1)).mean() < 0.985


def test_lift_groups_have_equal_exposure_and_ascend():
    X, y = make_policies()
    lift = fit_regressor().evaluate(X, y, sample_weight=np.arange(len(X)) % 2).lift
    assert len(lift) >= 7 and lift["predicted"].is_monotonic_increasing
    assert lift["exposure"].median() == pytest.approx(X["years"][1::2].sum() / 10, rel=0.02)
    assert lift["actual_total"].sum() == pytest.approx(y[1::2].sum())


def test_double_lift_favors_the_true_tariff_at_any_loading():
    model, (X, y) = fit_regressor("sex"), make_policies()
    table = model.evaluate(X, y, compare="tariff").double_lift
    assert (table["compared"] - table["actual"]).abs().sum() < (table["predicted"] - table["actual"]).abs().sum() / 4
    pd.testing.assert_frame_equal(table, model.evaluate(X, y, compare=2 * X["tariff"]).double_lift)
    assert len(model.plot_lift(X, y, compare="tariff").axes) == 1


def test_double_lift_estimators_match_their_rates():
    model, (X, y) = fit_regressor("sex"), make_policies(2_000)
    other = fit_regressor()
    expected = model.evaluate(X, y, compare=other.predict(X, exposure=1)).double_lift
    pd.testing.assert_frame_equal(model.evaluate(X, y, compare=other).double_lift, expected)
    X = X[["power", "years"]]
    glm = PoissonRegressor().fit(X, y / X["years"], X["years"])
    expected = other.evaluate(X, y, compare=glm.predict(X)).double_lift
    pd.testing.assert_frame_equal(other.evaluate(X, y, compare=glm).double_lift, expected)


def test_tables_are_the_same_on_any_shards():
    X, y = make_policies(3_000)
    table, model = pa.table(X.assign(claims=y)), fit_regressor().model_
    whole, sharded = (
        evaluate_model(model, split_into_shards(table, *cuts), ColumnRoles("claims"), ["age"], "tariff")
        for cuts in ((), (0, 7, 1_100))
    )
    for name in ("outcome_records", "lift_records", "double_lift_records"):
        assert getattr(whole, name) == getattr(sharded, name)


@pytest.mark.parametrize("reference", [None, "female"])
def test_fairness_matches_direct_rates(reference):
    model, (X, y) = fit_classifier(), make_policies(4_000)
    X["power"] *= np.where(X["sex"] == "male", 1, 0.8)
    actual, chosen = y > 0, pd.Series(model.predict(X) == 1)
    table = model.evaluate(X, actual.astype(int), by="sex", reference=reference and {"sex": reference}).fairness
    other, reference = ("male", "female") if reference else ("female", "male")
    events = {
        "flagged": chosen,
        "not_flagged": ~chosen,
        "false_positive_rate": chosen[~actual],
        "false_negative_rate": ~chosen[actual],
        "error_rate": chosen != actual,
    }
    for measure, event in events.items():
        counts = event.groupby(X["sex"]).agg(["sum", "size"])
        row = table.loc["sex", other, measure]
        wilson = binomtest(*counts.loc[other]).proportion_ci(method="wilson")
        assert row["reference"] == reference and [row["rate_lower"], row["rate_upper"]] == pytest.approx(wilson)
        assert row["ratio"] == pytest.approx(np.divide(*counts.loc[other]) / np.divide(*counts.loc[reference]))
        score = confint_proportions_2indep(*counts.loc[other], *counts.loc[reference], method="log", compare="ratio")
        assert [row["ratio_lower"], row["ratio_upper"]] == pytest.approx(score, rel=0.01)


def test_fairness_uneven_weights_widen_intervals():
    model, (X, y) = fit_classifier(), make_policies(4_000)
    even, uneven = (
        model.evaluate(X, (y > 0).astype(int), weights, by="sex").fairness.eval("rate_upper - rate_lower")
        for weights in (np.full(len(X), 50), np.where(np.arange(len(X)) % 4, 1, 1e4))
    )
    assert (uneven / even).tolist() == pytest.approx([2] * 10, rel=0.15)


def test_proportion_ratio_of_zero_or_to_zero():
    none, half = Proportion.from_weights(0, 20, 20), Proportion.from_weights(50, 100, 100)
    ratio, lower, upper = none.compute_ratio(half)
    assert ratio == lower == 0 and 0.3 < upper < 0.4
    assert np.isnan(half.compute_ratio(none)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": {"age": [30, 20]}}, "increasing numbers"),
        ({"by": {"sex": [1]}}, "holds categories"),
        ({"by": {"aeg": [1]}}, "'aeg'.*a column of X"),
        ({"by": "sex", "reference": {"sex": "men"}}, "whose segments are"),
        ({"reference": {"sex": "male"}}, "columns in by"),
        ({"compare": "age"}, "must hold probabilities"),
    ],
)
def test_evaluate_invalid_arguments_raise(arguments, message):
    X, y = make_policies(500)
    with pytest.raises(InputError, match=message):
        fit_classifier().evaluate(X, (y > 0).astype(int), **arguments)


@pytest.mark.parametrize("is_regression", [True, False])
def test_evaluate_command_matches_python(is_regression, tmp_path, capsys):
    X, y = make_policies(2_000)
    if is_regression:
        model, options = fit_regressor("sex"), {"compare": fit_regressor()}
        options["compare"].save(tmp_path / "other.json")
        argument, heading, name = f"compare_model={tmp_path}/other.json", "Double lift", "double_lift"
    else:
        model, options, y = fit_classifier(), {"reference": {"sex": "female"}}, (y > 0).astype(int)
        argument, heading, name = "reference={sex:female}", "Selection and errors, by sex", "fairness"
    model.save(tmp_path / "model.json")
    X.assign(claims=y).to_csv(tmp_path / "table.csv", index=False)
    paths = [f"model={tmp_path}/model.json", f"data.path={tmp_path}/table.csv", f"output={tmp_path}/out"]
    assert not main(["evaluate", *paths, "tracking=none", "by={age:[21,25,65],sex:[]}", argument])
    assert heading in capsys.readouterr().out and heading in (tmp_path / "out/evaluation.html").read_text()
    document = json.loads((tmp_path / "out/evaluation.json").read_text())
    expected = model.evaluate(X, y, by={"age": [21, 25, 65], "sex": []}, **options)
    for table in (name, "actual_expected"):
        assert [row["ratio"] for row in document[table]] == pytest.approx(getattr(expected, table)["ratio"].tolist())


def test_evaluate_training_rows_reproduces_case_counts_with_halfway_values():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.integers(18, 80, 5_000), "score": rng.integers(0, 60, 5_000)})
    y = rng.random(len(X)) < 0.5 + 0.25 * np.sin(X["age"] / 8) + 0.2 * np.cos(X["score"] / 8)
    model = HedgeRuleClassifier(generations=0).fit(X, y)
    assert model.evaluate(X, y).rules["cases"].tolist() == [rule.cases for rule in model.model_.predictor.rules]
