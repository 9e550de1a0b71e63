import sqlite3
from contextlib import closing
from itertools import product

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.rule_base import InferenceConfig, Rule
from tests.awkward import (
    BAD_LABEL,
    GOOD_LABEL,
    HOUSING_CATEGORIES,
    HOUSING_COLUMN,
    INCOME_COLUMN,
    RULE_BASE_LEARNERS,
    get_fitted_estimator,
    make_edge_case_table,
    make_minimal_estimator,
)

TABLE = 'my "table"; --'


def run_query(model, X, name=TABLE, **options):
    with closing(sqlite3.connect(":memory:")) as database:
        X.to_sql(name, database, index=False)
        return pd.read_sql(model.rules_sql(name, **options), database)


def assert_matches_model(scored, model, X):
    assert scored["prediction"].tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(scored.filter(regex="^p_"), model.predict_proba(X), rtol=0, atol=1e-12)
    assert scored["covered"].tolist() == [explanation.covered for explanation in model.explain(X)]


@pytest.fixture(scope="module")
def rows():
    X, _ = make_edge_case_table(600, seed=1)
    X.loc[:9, HOUSING_COLUMN] = [
        f" {HOUSING_CATEGORIES[0].upper()} ",
        HOUSING_CATEGORIES[2].upper(),
        "Thuê n",
        "boat",
        "",
        None,
        *HOUSING_CATEGORIES,
        "boat",
    ]
    X.loc[10:13, INCOME_COLUMN] = [1e6, -1e6, np.inf, -np.inf]
    X.loc[14:20, "select"] = pd.NaT
    X.loc[21] = X.loc[20].mask(X.columns.isin([INCOME_COLUMN, HOUSING_COLUMN]))
    return X.astype({"debt": float}).assign(debt=lambda X: X["debt"].mask(X.index.isin([21, 22])))


@pytest.mark.parametrize("learner", RULE_BASE_LEARNERS)
@pytest.mark.parametrize(
    "decision", [{}, {"threshold": {BAD_LABEL: 0.2}}, {"costs": {BAD_LABEL: {GOOD_LABEL: 5, BAD_LABEL: -1}}}]
)
@pytest.mark.integration
def test_query_matches_predict(learner, decision, rows):
    model = get_fitted_estimator(learner).decide_by(**decision)
    assert_matches_model(run_query(model, rows), model, rows)


@pytest.mark.parametrize(
    "inference", [InferenceConfig("min", "max", "share"), InferenceConfig("min", "max", sharpness=64)]
)
@pytest.mark.integration
def test_query_resolves_ties_with_many_rules(inference):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(0, 13, (3000, 7)), columns=list("abcdefg"))
    model = make_minimal_estimator("chi").fit(X, X["a"] // 4 + X["b"] // 4 - 2)
    grid = (Word("low", falls=(0, 6)), Word("medium", (0, 6), (6, 12)), Word("high", rises=(6, 12)))
    base = replace(model.model_.predictor, words=dict.fromkeys(X, grid))
    columns = tuple(Column(name, "number", 0, 12) for name in X)
    cells = product(*([Condition(name, "is", word.name) for word in words] for name, words in base.words.items()))
    rules = tuple(Rule(cell, int(rng.integers(3)), 1.0) for cell in cells if rng.random() < 0.6)
    model.adopt(replace(model.model_, columns=columns, predictor=replace(base, rules=rules, inference=inference)))
    ranked = np.sort(model.predict_proba(X[:100]))
    assert len(rules) > 1000 and (ranked[:, -1] == ranked[:, -2]).any()
    assert_matches_model(run_query(model, X[:100]), model, X[:100])


def test_query_selects_keep_columns_and_sets(rows):
    model = get_fitted_estimator("hedge").calibrate(*make_edge_case_table(300, seed=2))
    scored = run_query(model, rows, "cells", keep=[INCOME_COLUMN, "debt"])
    assert list(scored)[:6] == [INCOME_COLUMN, "debt", "prediction", f"p_{BAD_LABEL}", f"p_{GOOD_LABEL}", "covered"]
    pd.testing.assert_series_equal(scored[INCOME_COLUMN], rows[INCOME_COLUMN])
    assert (scored[[f"in_set_{BAD_LABEL}", f"in_set_{GOOD_LABEL}"]].to_numpy() == model.predict_sets(rows)).all()


def test_query_text_table():
    X, model = make_edge_case_table(200, seed=3)[0], get_fitted_estimator("hedge")
    assert INCOME_COLUMN in model.model_.used_columns
    assert_matches_model(run_query(model, X.astype(str).fillna("").replace("nan", "")), model, X)


def test_query_float_codes_and_boolean_labels():
    codes = pd.Series([1, 2, 3, None] * 30, dtype="Int64")
    X = pd.DataFrame({"code": codes.astype("category")})
    model = make_minimal_estimator("hedge").fit(X, (codes == 2).fillna(False).astype(bool))
    assert run_query(model, pd.DataFrame({"code": codes.astype(float)}))["prediction"].tolist() == [0, 1, 0, 0] * 30


def test_query_missing_column_raises(rows):
    with pytest.raises(pd.errors.DatabaseError, match="no such column"):
        run_query(get_fitted_estimator("hedge"), rows.drop(columns="debt"))


def test_rules_sql_rejects_invalid_arguments():
    with pytest.raises(InputError, match="no SQL form"):
        get_fitted_estimator("neighborhood").rules_sql("t")
    with pytest.raises(InputError, match="'covered'"):
        get_fitted_estimator("hedge").rules_sql("t", keep=["covered"])
