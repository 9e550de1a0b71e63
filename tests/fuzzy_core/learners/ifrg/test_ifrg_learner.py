import pytest
from sklearn.datasets import load_breast_cancer, load_iris

from fuzzy_core import IFRGClassifier
from tests.samples import make_fast_estimator

X, Y = load_iris(return_X_y=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"shape": "triangle", "partition": "k1"},
        {"shape": "trapezoid", "scaling": "minmax"},
        {"criterion": "confidence", "max_word_length": 1},
        {"criterion": "support", "search_conditions": 3},
        {"optimiser": "swarm"},
    ],
)
def test_ifrg_variants_fit_iris(settings):
    assert make_fast_estimator("ifrg", **settings).fit(X, Y).score(X, Y) > 0.88


def test_ifrg_searches_improve_fitness():
    fitted = IFRGClassifier(generations=8, selection_generations=40).fit(*load_breast_cancer(return_X_y=True))
    assert [log.stage for log in fitted.searches_] == ["words", "rules"]
    assert all(log.fitness[-1] > log.fitness[0] for log in fitted.searches_)
    sizes = [point.model.n_conditions for point in fitted.front_]
    assert sorted(sizes) == sorted(set(sizes)) and len(sizes) > 2
    assert all(0 <= rule.weight <= 1 for rule in fitted.model_.predictor.rules)
