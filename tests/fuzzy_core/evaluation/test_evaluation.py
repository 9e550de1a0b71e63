import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import ks_2samp
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.evaluation import evaluate_model
from tests.samples import make_fast_estimator, make_mixed_table, split_into_shards


@pytest.fixture(scope="module")
def new_rows(fitted, sample):
    X, y = sample(3000, 1)
    rng = np.random.default_rng(0)
    return X.assign(
        region=rng.choice(["north", "NA", "south", None], len(X)),
        w=rng.integers(1, 5, len(X)),
        status=y,
        bad=y == "bad",
        p=fitted.predict_proba(X)[:, 0],
        flagged=fitted.predict(X) == "bad",
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_evaluate_cutoffs_and_segments_match_pandas(fitted, new_rows, weighted):
    result = fitted.evaluate(new_rows, new_rows["status"], new_rows["w"] if weighted else None, by=["region", "colour"])
    rows = new_rows.loc[new_rows.index.repeat(new_rows["w"])] if weighted else new_rows
    ks = ks_2samp(rows.p[rows.bad], rows.p[~rows.bad]).statistic
    assert result.outcome == "bad" and result.metrics["ks"] == pytest.approx(ks, abs=2e-3)
    assert result.cutoffs["ks"].max() == pytest.approx(result.metrics["ks"]) and len(result.cutoffs) > 10
    for record in result.cutoffs.itertuples():
        above = rows.p >= record.cutoff
        expected = above.mean(), rows.bad[above].mean(), above[rows.bad].mean(), above[~rows.bad].mean()
        assert (record.flagged, record.rate, record.caught, record.false_alarms) == pytest.approx(expected)
    for column in ("region", "colour"):
        for name, group in rows.groupby(rows[column].fillna("blank")):
            expected = {
                "rows": group.index.nunique(),
                "actual": group.bad.mean(),
                "flagged": group.flagged.mean(),
                "error_rate": (group.flagged != group.bad).mean(),
                "precision": group.bad[group.flagged].mean(),
                "false_negative_rate": 1 - group.flagged[group.bad].mean(),
                "false_positive_rate": group.flagged[~group.bad].mean(),
            }
            actual = result.segments.loc[column].loc[name]
            assert actual[list(expected)].to_dict() == pytest.approx(expected)
            assert actual["predicted"] == pytest.approx(group.p.mean(), abs=1e-5)
            assert actual["auc"] == pytest.approx(roc_auc_score(group.bad, group.p), abs=1e-3)
    groups = rows.groupby(np.floor(10 * rows.p))[["p", "bad"]].mean()
    assert result.calibration[["predicted", "actual"]].to_numpy() == pytest.approx(groups.to_numpy(), abs=1e-5)


def test_cutoffs_second_class():
    table = make_mixed_table(600, classes=2).to_pandas()
    y = table.pop("class")
    estimator = make_fast_estimator("rough_tree", threshold={"b": 0.3}).fit(table, y)
    result, p = estimator.evaluate(table, y), estimator.predict_proba(table)[:, 1]
    assert result.outcome == "b"
    assert result.cutoffs["caught"].tolist() == pytest.approx(
        [(p >= c)[y == "b"].mean() for c in result.cutoffs.cutoff]
    )


def test_rules_training_and_current_rates(fitted, sample):
    same = fitted.evaluate(*sample(4000, 0)).rules
    assert same["rate_then"].equals(same["rate_now"]) and same["share_then"].equals(same["share_now"])
    X, y = sample(4000, 2)
    result = fitted.evaluate(X, y.where(X.index >= 30))
    assert not result.rules["moved"].any() and (result.metrics["rows"], result.unlabelled) == (3970, 30)
    rules = fitted.evaluate(X, y.where(X["shop"] != "S7", "good")).rules
    (record,) = rules[rules["if"] == "shop is S7"].itertuples()
    assert record.moved and record.rate_now == 0 < record.rate_then and record.cases == (X["shop"] == "S7").sum()


def test_rules_rates_ignore_class_weights(sample):
    X, y = sample(600, 0)
    weights = 1 + np.arange(600) % 3
    rules = (
        make_fast_estimator("hedge", class_weight="balanced", max_rules=4)
        .fit(X, y, weights)
        .evaluate(X, y, weights)
        .rules
    )
    assert rules["rate_then"].tolist() == pytest.approx(rules["rate_now"].tolist())


def test_segments_numeric_and_date_columns(fitted, new_rows):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(new_rows.index % 91, "D")
    by = {"day": days, "w": new_rows["w"], "amount": new_rows["amount"], "age": 18 + new_rows.index % 60}
    rows = fitted.evaluate(new_rows, new_rows["status"], by=by).segments["rows"]
    assert rows["day"].to_dict() == days.strftime("%Y-%m").value_counts().to_dict()
    assert rows["w"].to_dict() == new_rows["w"].astype(str).value_counts().to_dict()
    assert rows["amount"]["blank"] == new_rows["amount"].isna().sum() and len(rows["amount"]) == 6
    for name, count in rows["age"][1:-1].items():
        assert count == pd.Series(by["age"]).between(*map(int, name.split(" to "))).sum()


def test_segments_pooling_and_invalid_columns(fitted, sample):
    X, y = sample(12_000, 1)
    rows = fitted.evaluate(X, y, by=(X.index % 150).astype(str)).segments["rows"]
    assert len(rows) == 101 and rows["segment", "another value"] == 50 * 80
    for by, message in [
        ("color", "Did you mean 'colour'"),
        (X.index.astype(str), "coarser"),
        ({"a": [1]}, "one value"),
    ]:
        with pytest.raises(InputError, match=message):
            fitted.evaluate(X, y, by=by)


def test_evaluate_shard_invariant(fitted, new_rows):
    table = pa.Table.from_pandas(new_rows.sort_values("region"), preserve_index=False)
    first, second = (
        evaluate_model(fitted.model_, split_into_shards(table, *cuts), ColumnRoles("status", "w"), ["region", "size"])
        for cuts in ([], [0, 1, 999])
    )
    assert first.metrics == second.metrics and first.segments.equals(second.segments)


def test_evaluate_multiclass_has_no_cutoffs():
    X = make_mixed_table(300).to_pandas()
    y = X.pop("class")
    estimator = make_fast_estimator("neighborhood").fit(X, y)
    result = estimator.evaluate(X, y, by="flag")
    errors = (y != estimator.predict(X)).groupby(X["flag"]).mean()
    assert result.segments["error_rate"].tolist() == pytest.approx(errors.tolist())
    assert result.cutoffs.empty and result.rules.empty


def test_evaluate_poisson_with_exposure(regressor, counts):
    X, claims, years = counts(1500, 1)
    result = regressor.evaluate(X, claims, by="flag", exposure=years)
    rows = X.assign(claims=claims, years=years, predicted=regressor.predict(X, years))
    for flag, group in rows.groupby("flag"):
        expected = {
            "actual": group.claims.sum() / group.years.sum(),
            "predicted": group.predicted.sum() / group.years.sum(),
            "mae": (group.claims - group.predicted).abs().mean(),
            "poisson_deviance": mean_poisson_deviance(group.claims, group.predicted),
        }
        assert result.segments.loc["flag"].loc[str(flag), list(expected)].to_dict() == pytest.approx(expected)
    X, claims, years = counts(2000, 0)
    rules = regressor.evaluate(X, claims, exposure=years).rules
    assert rules["rate_now"].tolist() == pytest.approx(rules["rate_then"].tolist(), rel=1e-4)
