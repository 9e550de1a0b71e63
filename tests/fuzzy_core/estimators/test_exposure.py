"""Every way to score a table reads the model's exposure column."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV

from fuzzy_core import HedgeRuleRegressor
from fuzzy_core.errors import InputError
from pipeline.cli import main


def make_visits(row_count=1_200, seed=0, zero_count=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"ward": rng.choice([*"ABCDE"], row_count), "nights": rng.integers(5, 200, row_count)})
    y = pd.Series(rng.poisson(X["nights"] * np.where(X["ward"] == "B", 0.2, 0.04)), name="visits")
    X.loc[: zero_count - 1, "nights"] = 0
    return X, y


def make_regressor(**settings):
    return HedgeRuleRegressor(loss="poisson", generations=0, **settings)


@pytest.mark.integration
def test_exposure_methods_match_commands(tmp_path):
    model = make_regressor().fit(*make_visits(), exposure="nights").calibrate(*make_visits(seed=1))
    X, y = make_visits(seed=2, zero_count=9)
    counts = model.predict(X, exposure=1) * X["nights"].to_numpy()
    r2 = r2_score(y[9:], counts[9:])
    assert r2 > 0.8 and model.predict(X) == pytest.approx(counts)
    assert model.predict(X.rename(columns={"nights": "Nights"})) == pytest.approx(counts)
    assert model.explain(X[20:21])[0].prediction == pytest.approx(counts[20])
    assert [model.score(X, y), model.evaluate(X, y).metrics["r2"]] == pytest.approx([r2, r2])

    model.save(tmp_path / "model.json")
    X.assign(visits=y).to_csv(tmp_path / "table.csv", index=False)
    arguments = [f"model={tmp_path}/model.json", f"data.path={tmp_path}/table.csv"]
    main(["predict", *arguments, f"output={tmp_path}/scored.csv"])
    main(["evaluate", *arguments, f"output={tmp_path}/evaluation"])
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert scored["prediction"].to_numpy() == pytest.approx(counts, rel=1e-5)
    assert scored[["lower", "upper"]].to_numpy() == pytest.approx(model.predict_interval(X), rel=1e-5)
    assert json.loads((tmp_path / "evaluation/metrics.json").read_text())["r2"] == pytest.approx(r2, abs=1e-4)


@pytest.mark.parametrize("as_series", [False, True])
def test_exposure_grid_search_scores_counts(as_series):
    X, y = make_visits()
    search = GridSearchCV(make_regressor(), {"condition_cost": [1e6, 1]}, cv=2, error_score="raise")
    search.fit(X, y, exposure=X["nights"] if as_series else "nights")
    assert search.best_params_ == {"condition_cost": 1} and search.best_score_ > 0.8


def test_score_missing_exposure_raises():
    X, y = make_visits()
    with pytest.raises(InputError, match=r"each unit of 'nights'.*needs that column"):
        make_regressor().fit(X, y, exposure="nights").score(X[["ward"]], y)


@pytest.mark.parametrize("conformal_level", [None, 0.9])
def test_fit_warns_on_zero_exposure(conformal_level):
    X, y = make_visits(zero_count=15)
    model = make_regressor(conformal_level=conformal_level).fit(X, y, exposure="nights")
    (warning,) = (warning for warning in model.summary_.notices if warning.key == "zero_exposure")
    assert (warning.params["rows"], warning.params["total"]) == (15, y[:15].sum())
    assert not model.predict(X)[:15].any()
    assert conformal_level or model.predict(X).sum() == pytest.approx(y[15:].sum())


def test_exposure_scalar_broadcasts():
    X, y = make_visits()
    X = X[["ward"]]
    model = make_regressor().fit(X, y, exposure=0.25)
    assert model.predict(X, exposure=0.25) == pytest.approx(model.predict(X) / 4)
    assert model.evaluate(X, y, exposure=0.25).metrics["r2"] == pytest.approx(model.score(X, y, exposure=0.25))
    assert model.predict(X).mean() == pytest.approx(4 * y.mean())
