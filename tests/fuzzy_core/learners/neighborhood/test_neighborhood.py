import tracemalloc
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from benchmarks.tables import make_loans
from fuzzy_core import NeighborhoodRoughClassifier
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.learners.neighborhood.approximations import AXIS_RESOLUTION, MAX_AXES
from fuzzy_core.model.serialization import serialize_model
from fuzzy_core.shards import LocalShards
from tests.reference import neighborhoods as reference

PAPER = {"decision": "mahalanobis", "shrinkage": 0}


@pytest.mark.parametrize("distance", list(reference.SCIPY_METRICS))
def test_neighborhood_paper_settings_match_reference(distance):
    rng = np.random.default_rng(0)
    y = np.arange(600) % 3
    X = np.rint(np.clip(rng.normal(0.25 + 0.25 * y[:, None], 0.15, (600, 3)), 0, 1) * AXIS_RESOLUTION) / AXIS_RESOLUTION
    fitted = NeighborhoodRoughClassifier(w=0.07, distance=distance, **PAPER).fit(X, y)
    rules, delta = fitted.model_.predictor, reference.compute_radius(X, distance, 0.07)
    lower, upper = reference.compute_approximations(X, y, distance, delta)
    assert rules.radius == pytest.approx(delta)
    assert [gaussian.lower for gaussian in rules.clouds] == lower.sum(axis=1).tolist()
    assert [gaussian.boundary for gaussian in rules.clouds] == (upper & ~lower).sum(axis=1).tolist()
    assert {point.w: point.size for point in rules.w_curve}[0.07] == lower.sum()
    expected = np.array([[reference.compute_squared_mahalanobis(row, X[group]) for row in X] for group in lower])
    scorer = fitted.model_.scorer
    assert scorer.compute_distances(scorer.compute_coordinates(X.T)) == pytest.approx(expected, rel=1e-3)
    assert fitted.predict(X).tolist() == expected.argmin(axis=0).tolist()


def test_neighborhood_multiclass_accuracy():
    assert cross_val_score(NeighborhoodRoughClassifier(), *load_wine(return_X_y=True), cv=3).mean() > 0.94


def test_radius_curve_uses_held_out_rows():
    """With 30 axes and 40 rows per class, training accuracy is near 1 even on noise."""
    X, y = np.random.default_rng(0).random((80, 30)), np.arange(80) % 2
    fitted = NeighborhoodRoughClassifier(w=0, **PAPER).fit(X, y)
    curve = fitted.model_.predictor.w_curve
    assert fitted.score(X, y) > 0.95 and curve[0].accuracy < 0.7
    assert [point.size for point in curve] == sorted((point.size for point in curve), reverse=True)


def test_radius_selection_excludes_outliers():
    """Outliers of class 1 lie inside class 0, and inflate class 1's covariance unless the radius excludes them."""
    rng = np.random.default_rng(0)
    y = np.arange(600) % 2
    X = rng.normal(0, 1, (600, 2)) + 5 * (y * (np.arange(600) > 60))[:, None]
    rules = NeighborhoodRoughClassifier(**PAPER).fit(X, y).model_.predictor
    assert rules.w > 0 and rules.clouds[1].lower < rules.clouds[1].rows


def test_empty_lower_approximation_uses_whole_class():
    X, y = load_iris(return_X_y=True)
    fitted = NeighborhoodRoughClassifier(w=1).fit(X, y)
    assert [(c.lower, c.upper, c.whole_class) for c in fitted.model_.predictor.clouds] == [(0, 150, True)] * 3
    assert "whole class" in fitted.summary_.notices[-1]
    assert fitted.score(X, y) > 0.95


@pytest.mark.parametrize("settings", [{}, PAPER])
def test_neighborhood_singular_covariance(settings):
    X, y = load_iris(return_X_y=True)
    X, y = np.column_stack([X, X[:, 0], y == 0]), np.append(y[:-1], 3)
    fitted = NeighborhoodRoughClassifier(**settings).fit(X, y)
    assert fitted.predict_proba(X * 10).sum(axis=1) == pytest.approx(1)
    assert fitted.score(X, y) > 0.9


@pytest.mark.parametrize("reference_rows", [100_000, 1_000])
@pytest.mark.integration
def test_neighborhood_independent_of_sharding(reference_rows):
    table, new = make_loans(4_000).sort_by("class"), make_loans(4_000, seed=1)

    def fit_shards(cuts):
        shards = LocalShards([ArrowSource(table.slice(a, b - a)) for a, b in pairwise(cuts)])
        return NeighborhoodRoughClassifier(reference_rows=reference_rows).fit_shards(shards, ColumnRoles("class"))

    single_shard = fit_shards([0, 4_000])
    assert serialize_model(fit_shards([0, 100, 100, 2_500, 4_000]).model_) == serialize_model(single_shard.model_)
    assert any("seeded sample" in notice for notice in single_shard.summary_.notices) == (reference_rows < 4_000)
    probabilities = single_shard.model_.classify_batch(new).probabilities
    assert roc_auc_score(new["class"].to_pylist(), probabilities[:, 1]) > 0.72
    assert probabilities[:, 0].mean() == pytest.approx(0.08, abs=0.03)


def test_neighborhood_more_shards_than_rows():
    table = pa.table({"x": [0.0, 0.1, 0.9, 1.0], "class": [0, 0, 1, 1]})
    shards = LocalShards([ArrowSource(table.slice(row, 1)) for row in range(6)])
    fitted = NeighborhoodRoughClassifier().fit_shards(shards, ColumnRoles("class"))
    assert fitted.model_.classify_batch(table).labels.tolist() == [0, 0, 1, 1]


def test_neighborhood_unseen_missing_value_uses_mean():
    X, y = load_iris(return_X_y=True)
    fitted, row = NeighborhoodRoughClassifier().fit(X, y), X[70, :3]
    missing, mean = fitted.predict_proba([[*row, np.nan], [*row, X[:, 3].mean()]])
    assert missing == pytest.approx(mean, abs=1e-3)


def test_axis_selection_wide_table():
    X = np.random.default_rng(0).random((400, 200))
    fitted = NeighborhoodRoughClassifier(shrinkage=1).fit(X, X[:, -1] > 0.5)
    assert len(fitted.model_.predictor.axes) == MAX_AXES and "x199" in fitted.model_.used_columns
    assert any("72 weakest" in notice for notice in fitted.summary_.notices)


def test_axis_selection_many_categories():
    codes = np.random.default_rng(0).integers(0, 30, (8, 1_500))
    table = pa.table({f"c{index}": cells.astype(str) for index, cells in enumerate(codes)})
    assert NeighborhoodRoughClassifier(shrinkage=1).fit(table, codes[-1] % 2).score(table, codes[-1] % 2) == 1


@pytest.mark.integration
def test_neighborhood_memory_below_distance_matrix():
    X = np.random.default_rng(0).random((20_000, 2))
    NeighborhoodRoughClassifier().fit(X[:50], X[:50, 0] > 0.5)
    tracemalloc.start()
    NeighborhoodRoughClassifier().fit(X, X[:, 0] > 0.5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(X) ** 2 / 10
