import json

import numpy as np
import pytest
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks.tables import make_loans
from fuzzy_core import OPHASGERDClassifier, SGERDClassifier

PUBLISHED = {"scaling": "minmax", "favour_rare_classes": False}
QUICK = {"population": 10, "generations": 5, "selection_generations": 30}
WINE = train_test_split(*load_wine(return_X_y=True), random_state=0)


def format_rules(model):
    return [(" AND ".join(c.to_text() for c in rule.conditions), rule.label) for rule in model.model_.predictor.rules]


def get_peaks(model, column):
    return {word.name: word.rises[1] if word.rises else word.falls[0] for word in model.model_.predictor.words[column]}


def test_sgerd_matches_published_iris_rules():
    model = SGERDClassifier(max_conditions=1, max_rules=3, offer="fittest", **PUBLISHED)
    assert format_rules(model.fit(*load_iris(return_X_y=True))) == [
        ("x3 is low (1 of 3)", 0),
        ("x3 is medium (3 of 5)", 1),
        ("x2 is high (4 of 5)", 2),
    ]


def test_sgerd_fixed_triangle_peaks():
    X = np.arange(121.0)[:, None]
    peaks = get_peaks(SGERDClassifier(**PUBLISHED).fit(X, X[:, 0] > 50), "x0")
    assert list(peaks.values()) == [0, 0, 0, 0, 30, 40, 60, 60, 80, 90, 120, 120, 120, 120]
    assert peaks["low (2 of 4)"] == 40


@pytest.mark.parametrize("offer", ["helpful", "fittest"])
def test_sgerd_added_rules_increase_accuracy(offer):
    X, _, y, _ = WINE
    models = [SGERDClassifier(offer=offer, max_rules=max_rules).fit(X, y) for max_rules in (3, 4, None)]
    assert [label for _, label in format_rules(models[0])] == [0, 1, 2]
    assert models[1].n_rules_ == 4
    assert models[0].score(X, y) < models[1].score(X, y) <= models[2].score(X, y)


def test_opha_sgerd_default_word_peaks():
    X = np.arange(161.0)[:, None]
    peaks = get_peaks(OPHASGERDClassifier(generations=0, **PUBLISHED).fit(X, X[:, 0] > 50), "x0")
    names = ["lowest", "very low", "low", "slightly low", "medium", "slightly high", "high", "very high", "highest"]
    assert peaks == dict(zip(names, range(0, 161, 20), strict=True))


@pytest.mark.parametrize(
    ("criterion", "coding"),
    [("product", "real"), ("difference", "real"), ("subspace", "binary"), ("learned_subspace", "real")],
)
def test_opha_sgerd_tunes_words_and_generalizes(criterion, coding):
    X, new_X, y, new_y = WINE
    model = OPHASGERDClassifier(criterion=criterion, coding=coding, max_rules=7, **QUICK).fit(X, y)
    words, rules = model.searches_
    assert words.fitness[-1] > words.fitness[0]
    assert model.n_rules_ <= 7
    assert {rule.weight for rule in model.model_.predictor.rules} == {1}
    objective = 0.99 * 100 * model.score(X, y) - 0.001 * model.n_rules_ - 0.009 * model.n_conditions_
    assert rules.fitness[-1] == pytest.approx(objective, abs=2.5)  # The search reads bins, and the model raw values.
    assert model.score(new_X, new_y) > 0.8


def test_opha_sgerd_learned_threshold():
    X, _, y, _ = WINE
    fixed, learned = (OPHASGERDClassifier(criterion=c, **QUICK).fit(X, y) for c in ("subspace", "learned_subspace"))
    assert fixed.searches_[0].fitness != learned.searches_[0].fitness


def test_opha_sgerd_length_penalty():
    X, _, y, _ = WINE
    unpenalized, penalized = (OPHASGERDClassifier(length_penalty=p, **QUICK).fit(X, y) for p in (0, 0.49))
    assert penalized.n_conditions_ < unpenalized.n_conditions_


@pytest.mark.parametrize("model", [SGERDClassifier(), OPHASGERDClassifier(**QUICK)], ids=["sgerd", "opha_sgerd"])
@pytest.mark.integration
def test_sgerd_rare_class_calibration(model):
    train, test = make_loans(8_000), make_loans(8_000, seed=1)
    model.fit(train.drop(["class"]), train["class"])
    defaulted, risk = np.array(test["class"]) == "default", model.predict_proba(test.drop(["class"]))[:, 0]
    assert {label for _, label in format_rules(model)} == {0, 1}
    assert roc_auc_score(defaulted, risk) > 0.66
    assert risk.mean() == pytest.approx(defaulted.mean(), abs=0.03)


@pytest.mark.integration
def test_ho2012_experiment_runs(hedgerules, tmp_path):
    budget = ["learner.population=8", "learner.generations=1", "learner.selection_generations=2"]
    hedgerules("train", "experiment=ho2012", *budget, "tracking=none", "validation=none", "output=out")
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["evaluations"] == 8
    assert json.loads((tmp_path / "out" / "model.json").read_text())["model"]["settings"]["coding"] == "binary"
