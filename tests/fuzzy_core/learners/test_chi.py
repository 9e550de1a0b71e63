import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.tables import make_loans
from fuzzy_core import ChiClassifier
from fuzzy_core.model.inference import PREFIX_TREE_MIN_RULES
from tests.reference.sgerd import generate_chi_rules

PUBLISHED = {"scaling": "minmax", "columns": "all"}
WORDS = ["low", "medium", "high"]


def make_grid_table(rows, columns):
    """Create integers from 0 to 100, some midway between two words, with three imbalanced classes."""
    rng = np.random.default_rng(0)
    X = np.vstack([np.zeros(columns), np.full(columns, 100), rng.integers(0, 101, (rows - 2, columns))])
    return X, np.digitize(X[:, 0] + X[:, 1] + rng.normal(0, 20, rows), [110, 150])


def compute_degrees(X):
    return np.maximum(1 - np.abs(X[..., None] - [0, 50, 100]) / 50, 0)


def get_rules_by_cell(model):
    rules = model.model_.predictor.rules
    return {tuple(WORDS.index(condition.word) for condition in rule.conditions): rule for rule in rules}


@pytest.mark.parametrize("class_costs", [False, True])
def test_chi_rules_match_reference(class_costs):
    X, y = make_grid_table(300, 4)
    expected = generate_chi_rules(
        compute_degrees(X), y, np.bincount(y).max() / np.bincount(y) if class_costs else np.ones(3)
    )
    actual = get_rules_by_cell(ChiClassifier(class_costs=class_costs, **PUBLISHED).fit(X, y))
    assert actual.keys() == expected.keys()
    for cell, rule in actual.items():
        assert (rule.label, rule.weight) == pytest.approx(expected[cell], abs=1e-3)
        cases = (compute_degrees(X)[:, np.arange(4), cell] >= 0.5).all(axis=1)
        assert (rule.cases, rule.correct) == (cases.sum(), (y[cases] == rule.label).sum())


@pytest.mark.parametrize(("inference", "combine"), [("winner", np.maximum), ("additive", np.add)])
@pytest.mark.integration
def test_chi_inference_with_many_rules(inference, combine):
    X, y = make_grid_table(1_500, 6)
    model, scores = ChiClassifier(inference=inference, **PUBLISHED).fit(X, y), np.zeros((3, len(X)))
    for cell, rule in get_rules_by_cell(model).items():
        scores[rule.label] = combine(
            scores[rule.label], rule.weight * compute_degrees(X)[:, np.arange(6), cell].prod(axis=1)
        )
    assert model.n_rules_ >= PREFIX_TREE_MIN_RULES
    assert np.array_equal(model.predict(X), scores.argmax(axis=0))


def test_chi_selects_interacting_columns():
    X = np.random.default_rng(0).random((600, 12))
    model = ChiClassifier(words=2).fit(X, (X[:, 3] > 0.2) & ((X[:, 3] > 0.5) ^ (X[:, 9] > 0.5)))
    assert model.model_.used_columns == ["x3", "x9"]


@pytest.mark.parametrize("columns", ["chosen", "all"])
def test_chi_limits_keep_rare_class(columns):
    X = np.random.default_rng(0).standard_normal((3_000, 100))
    X[:20] += 8
    model = ChiClassifier(columns=columns, max_conditions=40, max_rules=30, class_costs=True)
    rules = model.fit(X, np.arange(3_000) < 20).model_.predictor.rules
    assert len(rules) <= 30
    assert max(len(rule.conditions) for rule in rules) <= 40
    assert {rule.label for rule in rules} == {0, 1}


def test_chi_exact_categories_and_missing_values():
    rng = np.random.default_rng(0)
    doors, fuel = rng.choice([2, 3, 10, np.nan], 200), rng.choice(["diesel", "petrol"], 200)
    X, y = pa.table({"doors": doors, "fuel": fuel}), ((doors == 3) | np.isnan(doors)) ^ (fuel == "petrol")
    model = ChiClassifier(columns="all").fit(X, y)
    premises = {" AND ".join(c.to_text() for c in rule.conditions) for rule in model.model_.predictor.rules}
    assert premises == {f"doors is {d} AND fuel is {f}" for d in (2, 3, 10, "missing") for f in ("diesel", "petrol")}
    assert model.score(X, y) == 1


def test_chi_without_rules_predicts_prior():
    X = np.array([[0.0], [1.0]] * 4)
    model = ChiClassifier().fit(X, [0, 0, 1, 1] * 2)
    assert model.n_rules_ == 0
    assert (model.predict_proba(X) == 0.5).all()


def test_chi_rare_class_ranking():
    train, test = make_loans(30_000), make_loans(10_000, seed=1)
    model = ChiClassifier().fit(train.drop(["class"]), train["class"])
    assert roc_auc_score(test["class"].to_pylist(), model.predict_proba(test.drop(["class"]))[:, 1]) > 0.72
