from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from benchmarks.tables import make_loans
from fuzzy_core import FuzzyRoughTreeClassifier, PythagoreanTreeClassifier, load
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.learners.common.extension_sums import compute_extension_sums
from fuzzy_core.learners.trees import grower
from fuzzy_core.learners.trees.split_criteria import compute_rough_sums
from fuzzy_core.model.serialization import serialize_model
from fuzzy_core.shards import LocalShards

EXAMPLE = Path(__file__).parents[4] / "examples" / "loan_concepts.yaml"
LOANS, NEW_LOANS = make_loans(8_000), make_loans(4_000, seed=1)
parametrize_tree = pytest.mark.parametrize("tree", [FuzzyRoughTreeClassifier, PythagoreanTreeClassifier])


def fit_table(estimator, table=LOANS):
    return estimator.fit(table.drop(["class"]), table["class"])


def get_rules(estimator):
    return estimator.model_.predictor.rules


@parametrize_tree
def test_tree_multiclass_accuracy(tree):
    assert cross_val_score(tree(), *load_wine(return_X_y=True), cv=3).mean() > 0.88


@parametrize_tree
def test_tree_rare_class_ranking_and_coverage(tree):
    scores = fit_table(tree()).model_.classify_batch(NEW_LOANS)
    assert scores.covered.all()
    assert roc_auc_score(NEW_LOANS["class"].to_pylist(), scores.probabilities[:, 1]) > 0.75
    assert scores.probabilities[:, 0].mean() == pytest.approx(0.08, abs=0.015)


@parametrize_tree
def test_tree_leaves_in_depth_first_order(tree):
    base = fit_table(tree()).model_.predictor
    assert base.tree and base.n_rules > 10
    for rule in base.rules:
        assert len({condition.column for condition in rule.conditions}) == len(rule.conditions)
        for depth, condition in enumerate(rule.conditions):
            below = [n for n, other in enumerate(base.rules) if other.conditions[:depth] == rule.conditions[:depth]]
            assert below == list(range(below[0], below[-1] + 1))
            assert {base.rules[n].conditions[depth].column for n in below} == {condition.column}


@parametrize_tree
def test_tree_learns_xor(tree):
    X = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (20, 1))
    assert tree().fit(X, X[:, 0] ^ X[:, 1]).predict(X[:4]).tolist() == [0, 1, 1, 0]


@parametrize_tree
@pytest.mark.parametrize("max_rules", [2, 20])
def test_tree_size_limits_on_noise(tree, max_rules):
    rng = np.random.default_rng(0)
    fitted = tree(max_rules=max_rules, max_conditions=3, leaf_cost=0).fit(
        rng.random((300, 100)), rng.integers(0, 2, 300)
    )
    assert max_rules / 2 < fitted.n_rules_ <= max_rules
    assert max(len(rule.conditions) for rule in get_rules(fitted)) <= 3


@parametrize_tree
def test_tree_without_split_predicts_prior(tree, tmp_path):
    fitted = tree().fit([[0], [1]] * 8, [0] * 4 + [1] * 12)
    fitted.save(tmp_path / "model.json")
    assert load(tmp_path / "model.json").predict_proba([[0]])[0] == pytest.approx([0.25, 0.75])
    assert "no split" in fitted.summary_.notices[-1]


@parametrize_tree
def test_tree_one_shard_call_per_level(tree, monkeypatch):
    calls, original_imap = [], LocalShards.imap
    monkeypatch.setattr(LocalShards, "imap", lambda self, f, *args: calls.append(f) or original_imap(self, f, *args))
    table = LOANS.sort_by("class")

    def fit_shards(cuts):
        calls.clear()
        shards = LocalShards([ArrowSource(table.slice(a, b - a)) for a, b in pairwise(cuts)])
        fitted = tree(max_conditions=4).fit_shards(shards, ColumnRoles("class"))
        return serialize_model(fitted.model_), calls.count(compute_rough_sums) + calls.count(compute_extension_sums)

    single_shard = fit_shards([0, 8_000])
    assert single_shard[1] == 4
    assert fit_shards([0, 300, 300, 5_000, 8_000]) == single_shard
    monkeypatch.setattr(grower, "MAX_NODE_SUMS_PER_CALL", 1)
    content, count = fit_shards([0, 8_000])
    assert content == single_shard[0] and count > 4


@parametrize_tree
def test_tree_frequency_weights_equal_repeated_rows(tree):
    X, y = load_wine(return_X_y=True)
    counts = np.random.default_rng(0).integers(1, 4, len(y))
    repeated = tree().fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert tree().fit(X, y, counts).predict_proba(X) == pytest.approx(repeated.predict_proba(X))
    assert get_rules(tree().fit(X, y, np.full(len(y), 2.0**-10))) == get_rules(tree().fit(X, y))


def test_split_criteria_select_different_columns():
    """Only `pure` has a single-class term, but `informative` has the higher information gain."""
    table = pa.table(
        {
            "pure": ["yes"] * 4 + ["no"] * 96,
            "informative": ["a"] * 45 + ["b"] * 50 + ["a"] * 5,
            "class": [0] * 50 + [1] * 50,
        }
    )

    def get_root_column(tree, **settings):
        return get_rules(fit_table(tree(**settings), table))[0].conditions[0].column

    assert get_root_column(FuzzyRoughTreeClassifier, gain_share=0) == "pure"
    assert get_root_column(PythagoreanTreeClassifier, gain_share=0) == "informative"
    assert get_root_column(FuzzyRoughTreeClassifier) == "informative"


def test_rough_tree_truth_level_stops_growth():
    assert fit_table(FuzzyRoughTreeClassifier(truth_level=0.5)).n_rules_ <= 5


def test_rough_tree_example_hierarchy():
    fitted = fit_table(FuzzyRoughTreeClassifier(hierarchies=EXAMPLE))
    conditions = {condition.to_text() for rule in get_rules(fitted) for condition in rule.conditions}
    assert {"age is young", "housing is rented"} <= conditions
    assert not [notice for notice in fitted.summary_.notices if "region" in notice]
    assert EXAMPLE.name.encode() not in serialize_model(fitted.model_)
    inline = fit_table(FuzzyRoughTreeClassifier(hierarchies=yaml.safe_load(EXAMPLE.read_text())))
    assert serialize_model(inline.model_) == serialize_model(fitted.model_)


def test_rough_tree_drops_high_cardinality_column():
    table = pa.table({"code": [f"c{n % 20}" for n in range(200)], "x": np.arange(200) / 7, "class": [0, 1] * 100})
    fitted = fit_table(FuzzyRoughTreeClassifier(), table)
    assert "code" not in fitted.model_.used_columns
    assert any(notice.startswith("Dropped 'code'") for notice in fitted.summary_.notices)
    assert fit_table(FuzzyRoughTreeClassifier(), table.drop(["x"])).model_.used_columns == ["code"]
    parity = {"code": {"even": [f"c{n}" for n in range(0, 20, 2)], "odd": [f"c{n}" for n in range(1, 20, 2)]}}
    lifted = fit_table(FuzzyRoughTreeClassifier(hierarchies=parity), table)
    assert [(rule.conditions[0].to_text(), rule.label) for rule in get_rules(lifted)] == [
        ("code is even", 0),
        ("code is odd", 1),
    ]


def test_rough_tree_rejects_unknown_hierarchy_column():
    with pytest.raises(InputError, match="Did you mean 'housing'"):
        fit_table(FuzzyRoughTreeClassifier(hierarchies={"housng": {"rented": ["rent"]}}))


def test_tree_warns_of_too_many_branches():
    assert "'region'" in fit_table(PythagoreanTreeClassifier(max_rules=10)).summary_.notices[-2]


# Of 90 rows of class 0, 20 have x = b; and so do 8 of the 10 rows of class 1.
SKEWED = pa.table({"x": ["a"] * 70 + ["b"] * 28 + ["a"] * 2, "class": [0] * 90 + [1] * 10})


def test_pythagorean_tree_leaf_labels():
    assert [rule.label for rule in get_rules(fit_table(PythagoreanTreeClassifier(), SKEWED))] == [0, 0]
    assert [rule.label for rule in get_rules(fit_table(PythagoreanTreeClassifier(leaf_labels="grades"), SKEWED))] == [
        0,
        1,
    ]


def test_predict_grades_after_load(tmp_path):
    fit_table(PythagoreanTreeClassifier(leaf_labels="grades", inference="strongest"), SKEWED).save(
        tmp_path / "model.json"
    )
    grades = load(tmp_path / "model.json").predict_grades(pa.table({"x": ["a", "b", "never seen"]}))
    assert grades == pytest.approx(np.array([[0.6, 0, 0.8], [5 / 9, 0, 56**0.5 / 9], [0, 0, 1]]), abs=1e-4)


def test_predict_grades_strongest_inference():
    X, y = load_wine(return_X_y=True)
    fitted = PythagoreanTreeClassifier(inference="strongest").fit(X, y)
    scorer = fitted.model_.scorer
    degrees = scorer.condition_arrays.compute_degrees(np.ascontiguousarray(fitted._encode_input(X)))
    indices = [[scorer.conditions.index(condition) for condition in rule.conditions] for rule in get_rules(fitted)]
    strongest = [get_rules(fitted)[n] for n in np.argmax([degrees[terms].min(axis=0) for terms in indices], axis=0)]
    assert fitted.predict(X).tolist() == [rule.label for rule in strongest]
    assert fitted.predict_grades(X)[:, 0].tolist() == [rule.grade.membership for rule in strongest]
