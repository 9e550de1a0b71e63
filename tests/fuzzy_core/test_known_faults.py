"""Bugs reported against other rule learners, as regression tests for every learner here."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import softmax

from fuzzy_core import ESTIMATORS, load
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import serialize_model
from tests.samples import make_fast_estimator, make_mixed_table, split_into_shards

pytestmark = pytest.mark.integration
parametrize_learners = pytest.mark.parametrize("learner", ESTIMATORS)
parametrize_rule_learners = pytest.mark.parametrize("learner", [name for name in ESTIMATORS if name != "neighborhood"])


def make_frame(row_count=300, seed=0, classes=2):
    table = make_mixed_table(row_count, seed, classes).to_pandas()
    return table.drop(columns="class"), table["class"]


def save_and_load(estimator, directory):
    estimator.save(directory / "model.json")
    return load(directory / "model.json")


@parametrize_learners
@pytest.mark.parametrize("labels", [("bad", "good"), (2, 7), (False, True)])
def test_predict_preserves_label_dtype(learner, labels, tmp_path):
    X, y = make_frame()
    y = np.array(labels)[(y == "b").to_numpy().astype(int)]
    predicted = save_and_load(make_fast_estimator(learner).fit(X, y), tmp_path).predict(X)
    assert predicted.dtype == y.dtype and (predicted == y).mean() > 0.7


@parametrize_rule_learners
def test_multiclass_rules_name_one_class(learner):
    estimator = make_fast_estimator(learner).fit(*make_frame(600, classes=3))
    assert estimator.rules_table()["then"].isin(list("abc")).sum() == estimator.n_rules_ > 2
    if learner != "hedge":  # A scorecard prints each premise once, with a column for each class.
        assert sum(estimator.rules_text().count(f"THEN {label}") for label in "abc") == estimator.n_rules_


@parametrize_rule_learners
def test_duplicate_shards_yield_unique_rules(learner):
    estimator = make_fast_estimator(learner).fit_shards(
        split_into_shards(pa.concat_tables([make_mixed_table()] * 2), 300), ColumnRoles("class")
    )
    rules = estimator.model_.predictor.rules
    assert len({(frozenset(rule.conditions), rule.label) for rule in rules}) == len(rules) > 1


@parametrize_rule_learners
def test_size_limits_are_enforced(learner):
    X = np.random.default_rng(0).integers(0, 2, (2000, 9)).astype(float)
    y = X.reshape(-1, 3, 3).all(axis=2).any(axis=1)  # Three rules of three conditions.

    def measure_size(**limits):
        rules = make_fast_estimator(learner, **limits).fit(X, y).model_.predictor.rules
        return len(rules), max(len(rule.conditions) for rule in rules)

    rule_count, max_length = measure_size(max_rules=20, max_conditions=3)
    assert rule_count >= 2 and max_length > 1  # Otherwise the limits below would not bind.
    assert measure_size(max_rules=20, max_conditions=1)[1] == 1
    assert measure_size(max_rules=2, max_conditions=3)[0] <= 2 < rule_count


@parametrize_rule_learners
def test_words_cover_every_value(learner):
    x = np.linspace(0, 100, 400)
    words = make_fast_estimator(learner).fit(x[:, None], (x > 30) & (x < 70)).model_.predictor.words["x0"]
    corners = np.array([word.get_corners() for word in words])
    for value in [*corners[np.isfinite(corners)], 0, 100, 1000, -1000]:
        assert ((corners[:, 0] < value) & (value < corners[:, 3])).any()


@parametrize_learners
def test_rare_class_responds_to_weights_and_threshold(learner, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(1000) < 10
    X = rng.normal(size=(1000, 2)) + 1.8 * y[:, None]
    unweighted = make_fast_estimator(learner).fit(X, y)
    probabilities = unweighted.predict_proba(X)[:, 1]
    assert len(np.unique(probabilities.round(3))) > 5 and probabilities[y].mean() > probabilities[~y].mean()
    balanced = make_fast_estimator(learner, class_weight="balanced").fit(X, y)
    assert balanced.predict(X)[y].mean() > max(unweighted.predict(X)[y].mean(), 0.6)
    threshold = float(np.median(np.unique(probabilities)[-6:]))
    assert (
        save_and_load(unweighted.decide_by(threshold=threshold), tmp_path).predict(X) == (probabilities >= threshold)
    ).all()


@parametrize_learners
def test_special_characters_survive_round_trip(learner, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"class": rng.choice(["own, mortgaged", "rent"], 300), "x (m)": rng.normal(size=300)})
    estimator = make_fast_estimator(learner).fit(X, (X["class"] == "rent") & (X["x (m)"] > -0.5))
    assert save_and_load(estimator, tmp_path).model_ == estimator.model_
    assert estimator.model_.used_columns == ["class", "x (m)"]


@parametrize_rule_learners
def test_categories_are_matched_by_name(learner):
    X = pd.DataFrame({"purpose": ["car", "tv", "boat"] * 40})
    estimator = make_fast_estimator(learner).fit(X, X["purpose"] == "car")
    assert {condition.word for rule in estimator.model_.predictor.rules for condition in rule.conditions} <= {
        "car",
        "tv",
        "boat",
    }
    assert estimator.score(X, X["purpose"] == "car") == 1


@parametrize_rule_learners
def test_uncovered_row_uses_prior_or_mean_score(learner):
    X, y = np.repeat([[0.0, 0.0], [1.0, 1.0]], [10, 30], axis=0), np.repeat(["a", "z"], [10, 30])
    estimator = make_fast_estimator(learner).fit(X, y)
    scores = estimator.model_.classify_batch(pa.table({"x0": [0.0, 1.0, None], "x1": [1.0, 0.0, None]}))
    assert not scores.covered[-1] and scores.probabilities.sum(axis=1) == pytest.approx(1)
    expected_scores = np.log(estimator.predict_proba(X)).mean(axis=0) if learner == "hedge" else np.log([0.25, 0.75])
    assert scores.probabilities[-1] == pytest.approx(softmax(expected_scores), abs=1e-3)
    assert estimator.score(X, y) == 1


@parametrize_learners
def test_columns_are_matched_by_name(learner):
    X, y = make_frame()
    estimator, table = make_fast_estimator(learner).fit(X, y), pa.Table.from_pandas(X)
    reordered = table.select(table.column_names[::-1])
    assert (estimator.model_.classify_batch(reordered).probabilities == estimator.predict_proba(X)).all()
    with pytest.raises(InputError, match="'size'"):
        estimator.model_.classify_batch(table.drop(["size"]))
    assert (estimator.predict_proba(X[X.columns[::-1]]) == estimator.predict_proba(X)).all()


@parametrize_learners
def test_categories_ignore_case_and_count_unseen(learner):
    X = pd.DataFrame({"housing": ["rent", "own", "free"] * 40})
    model = make_fast_estimator(learner).fit(X, X["housing"] == "rent").model_
    scores = model.classify_batch(pa.table({"housing": ["rent", "Rent", "boat"]}))
    assert scores.probabilities[0].tolist() == scores.probabilities[1].tolist()
    assert scores.anomalies == {("housing", "unseen"): 1}


@parametrize_learners
def test_identifiers_and_rows_are_not_saved(learner, caplog):
    X, y = make_frame()
    X["customer_no"], X["name"] = y.argsort().argsort() + 7_000_000, [f"person {row}" for row in range(len(y))]
    model = make_fast_estimator(learner).fit(X, y).model_
    assert "'customer_no', 'name'" in caplog.text and not {"customer_no", "name"} & set(model.used_columns)
    saved = serialize_model(model).decode()
    assert "person" not in saved and sum(repr(value) in saved for value in X["size"]) <= 2  # The column's range.


@parametrize_rule_learners
def test_words_are_distinct_on_skewed_columns(learner):
    rng = np.random.default_rng(0)
    arrears, amount = rng.geometric(0.3, 2000) * (rng.random(2000) > 0.85), rng.lognormal(8, 1.5, 2000)
    X = np.column_stack([arrears, amount])
    estimator = make_fast_estimator(learner).fit(X, (arrears > 1) | (amount > 9000))
    for name, words in estimator.model_.predictor.words.items():
        if (learner, name) == ("hedge", "x0"):
            continue  # Conditions on a count use numeric thresholds.
        assert len({word.get_corners() for word in words}) == len(words) > 1
    encoded = estimator.model_.encode_batch(pa.table({"x0": arrears, "x1": amount}))
    degrees = estimator.model_.scorer.condition_arrays.compute_degrees(encoded)
    assert (degrees.max(axis=1) > 0.4).all()


@parametrize_learners
def test_missing_values_are_accepted(learner):
    X, y = make_frame()
    X.loc[::7, "colour"] = None
    estimator = make_fast_estimator(learner).fit(X, y)
    X.loc[::5, ["size", "noise"]] = np.nan
    assert estimator.predict_proba(X).sum(axis=1) == pytest.approx(1)
    assert estimator.score(X, y) > 0.65
