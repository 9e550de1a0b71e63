"""Every classifier on columns with special codes, outliers, informative missing values and personal data."""

import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core import ESTIMATORS, OPHASGERDClassifier, load
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.editing.terms import restore_columns
from fuzzy_core.model.serialization import serialize_model
from tests.samples import make_fast_estimator, make_mixed_table, split_into_shards

parametrize_learners = pytest.mark.parametrize("learner", ESTIMATORS)
ROW_COUNT = 600
X = np.random.default_rng(0).normal(size=ROW_COUNT)
SUBSET_MASK = np.random.default_rng(1).random(ROW_COUNT) < 0.3


@parametrize_learners
@pytest.mark.parametrize("declared", [None, {"score": [-99999]}])
def test_special_value_is_separate_category(learner, declared, tmp_path):
    table, y = pa.table({"score": np.where(SUBSET_MASK, -99999, (600 + 80 * X).round())}), SUBSET_MASK | (X > 0.5)
    estimator = make_fast_estimator(learner, special_values=declared).fit(table, y)
    assert any("-99999" in warning for warning in estimator.summary_.notices) == (declared is None)
    estimator.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    assert loaded.predict(pa.table({"score": [-99999, 450, 750]})).tolist() == [True, False, True]
    assert loaded.score(table, y) > 0.85 and "score" in loaded.rules_text()


@parametrize_learners
def test_fit_ignores_outliers_and_placeholder_dates(learner):
    ends = np.where(SUBSET_MASK, np.datetime64("9999-12-31"), np.datetime64("2024-01-01") + (100 * X).astype(int))
    for cells, min_accuracy in ((np.r_[-1.7e308, 1.7e308, X[2:]], 0.9), (np.r_[1e9, X[1:]], 0.9), (ends, 0.78)):
        table = pa.table({"x": cells})
        assert make_fast_estimator(learner).fit(table, X > 0).score(table, X > 0) > min_accuracy


@parametrize_learners
@pytest.mark.parametrize("cells", [[f"T{row}" for row in range(ROW_COUNT)], 10**6 + np.arange(ROW_COUNT)])
def test_identifier_missingness_is_predictive(learner, cells):
    table, y = (
        pa.table({"x": X, "ticket id": pa.array(cells, mask=~SUBSET_MASK)}),
        SUBSET_MASK ^ (np.arange(ROW_COUNT) < 8),
    )
    estimator = make_fast_estimator(learner).fit(table, y)
    assert estimator.score(table, y) > 0.95
    assert any("'ticket id' alone gives the class away" in warning for warning in estimator.summary_.notices)


@parametrize_learners
def test_outputs_omit_rare_and_unused_values(learner):
    table = pa.table(
        {
            "x": X,
            "email": [None if row % 50 else f"user{row}@example.org" for row in range(ROW_COUNT)],
            "name": [f"Person {row // 5}" for row in range(ROW_COUNT)],
            "town": np.where(SUBSET_MASK, "Oldtown", "Newtown"),
            "salary": np.where(np.arange(ROW_COUNT) % 2, 51_234, 67_891),
        }
    )
    estimator = make_fast_estimator(learner).fit(table, X > 0)
    for model in [estimator.model_, *(point.model for point in estimator.front_)]:
        private_values = ["example.org", "Person", repr(float(X.max()))[:8]]
        private_values += [
            text for name, text in (("town", "Oldtown"), ("salary", "51234")) if name not in model.used_columns
        ]
        output = serialize_model(model).decode() + (estimator.summary_.to_text() if model is estimator.model_ else "")
        assert not [text for text in private_values if text in output + "".join(estimator.summary_.notices)]


def test_restore_columns_recovers_unused_words():
    table = make_mixed_table()
    model = make_fast_estimator("chi", max_conditions=1).fit(table.drop(["class"]), table["class"]).model_
    assert list(model.predictor.words) == ["size"]
    words = restore_columns(model, ["amount", "colour"], split_into_shards(table), ColumnRoles("class")).predictor.words
    assert [word.name for word in words["colour"]] == ["blue", "green", "red"]
    assert {"low", "medium", "very high"} <= {word.name for word in words["amount"]}


def test_fit_accepts_random_state_instance():
    table = make_mixed_table()
    X, y = table.drop(["class"]), table["class"]
    first, second = (
        serialize_model(make_fast_estimator("ifrg", random_state=np.random.RandomState(0)).fit(X, y).model_)
        for _ in range(2)
    )
    assert first == second


@pytest.mark.parametrize("learner", ["chi", "rough_tree"])
def test_max_rules_truncation_warns(learner):
    table = make_mixed_table(2_000)
    settings = {"columns": "all"} if learner == "chi" else {}
    estimator = make_fast_estimator(learner, max_rules=6, **settings).fit(table.drop(["class"]), table["class"])
    assert any("reached its limit of 6" in warning for warning in estimator.summary_.notices)


@pytest.mark.parametrize("learner", ["rough_tree", "pythagorean_tree"])
def test_tree_splits_on_high_cardinality_missingness(learner):
    boats = pa.table({"boat": pa.array([f"B{row % 14}" for row in range(ROW_COUNT)], mask=~SUBSET_MASK)})
    assert "boat is present" in make_fast_estimator(learner, max_rules=10).fit(boats, SUBSET_MASK).rules_text()


def test_many_classes_reduce_only_default_budgets():
    labels = np.arange(900) % 300
    table = pa.table({"x": labels + np.resize(X, 900)})
    estimator = OPHASGERDClassifier(generations=0, selection_population=4).fit(table, labels.astype(str))
    assert "11% of their usual generations" in estimator.summary_.notices[-1]
    assert estimator.searches_[-1].evaluations <= 4 * 12
