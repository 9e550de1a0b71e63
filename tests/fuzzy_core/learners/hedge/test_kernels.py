"""The kernels and the passes over the rows, against plain formulas."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fuzzy_core.dataset.columns import Column, encode_columns
from fuzzy_core.dataset.numeric_profile import WeightedValues
from fuzzy_core.learners.hedge import kernels, shard
from fuzzy_core.learners.hedge import table as binned_table
from fuzzy_core.learners.hedge.binning import WORDS, compute_semantic_points, create_grid, name_words
from fuzzy_core.learners.hedge.candidates import _select_forward
from fuzzy_core.learners.hedge.membership_tuning import WordTuner
from fuzzy_core.learners.hedge.selection import (
    Pool,
    PoolSums,
    _find_slope_conflicts,
    _select_stepwise,
    _sweep,
    _sweep_block,
)
from fuzzy_core.learners.hedge.solver import fit_weights, invert_hessians
from fuzzy_core.learners.hedge.terms import INTERCEPT, LOOKUP, MASK, RAMP, Design, Feature, Individual, Kind, Term
from tests.samples import make_dataset
from tests.scorecards import make_loans, make_task

INCOME, AGE, USAGE, PURPOSE = 0, 1, 4, 5
FEATURES = (
    INTERCEPT,
    Feature(Kind.MAIN, (Term(INCOME, 10, 25),)),
    Feature(Kind.MAIN, (Term(INCOME, 10, 40),)),
    Feature(Kind.MAIN, (Term(AGE, 15, 20),)),
    Feature(Kind.MAIN, (Term(PURPOSE, members=(0, 4)),)),
    Feature(Kind.CELL, (Term(AGE, 20, 15), Term(USAGE, 10, 40))),
)
MODEL = Individual(FEATURES, np.array([[-1.0, -0.7, -0.9, -0.1, 1.1, 1.3]]))


def make_problem(row_count, *cuts):
    """Return the task, the plain matrix of FEATURES by [feature, row], the rows' bins and the labels."""
    X, y = make_loans(row_count)
    table = pa.Table.from_pandas(X.assign(**{"class": y}))
    data = make_dataset(table, *cuts)
    task, bins = make_task(data), []
    for grid, values in zip(task.space.grids, encode_columns(table, data.features), strict=True):
        bins.append(np.where(np.isnan(values), grid.missing_bin, np.searchsorted(grid.edges, values, "right")))
    return task, compute_matrix(task.space, FEATURES, bins), bins, y


def make_pool(task):
    residuals = task.compute_residuals(MODEL)
    return Pool(task, residuals, PoolSums.collect(task, residuals, []), (1.0, 1.0))


def compute_matrix(space, features, bins):
    matrix = np.ones((len(features), len(bins[0])))
    for row, (kind, terms) in zip(matrix, features, strict=True):
        for term in terms:
            row *= (space.get_main_lookup if kind == Kind.MAIN else space.get_lookup)(term)[bins[term.column]]
    return matrix


def compute_loss(scores, y):
    return np.sum(np.logaddexp(0, scores) - y * scores)


@pytest.fixture(scope="module")
def problem():
    return make_problem(5000)


@pytest.mark.parametrize("edge_count", [0, 1, 2, 7, 64, 200])
def test_bin_numbers_matches_searchsorted(edge_count):
    edges, values = np.arange(edge_count, dtype=float), np.r_[np.arange(-2, 300, 0.5), np.nan, -9, np.inf, -np.inf]
    bins = np.empty(len(values), np.uint8)
    padded = binned_table._list_search_edges(SimpleNamespace(edges=edges))
    binned_table._bin_numbers(values, padded, edge_count + 1, np.array([-9.0]), np.empty(256, np.uint64), bins)
    expected = np.searchsorted(edges, values, "right")
    expected[-4:-2] = edge_count + 1, edge_count + 2
    assert bins.tolist() == expected.tolist()


@pytest.mark.parametrize("is_crisp", [False, True])
@pytest.mark.parametrize("statistic_count", [2, 9])
def test_packed_premises_fire_as_the_product_of_their_lookups(problem, is_crisp, statistic_count):
    task, _, bins, _ = problem
    space, rng = task.space, np.random.default_rng(0)
    ramps = [Term(column, *rng.permutation(30)[:2].tolist()) for column in (INCOME, AGE, USAGE) * 4]
    terms = [*ramps, Term(PURPOSE, members=(1, 5)), Term(USAGE, members=(space.grids[USAGE].missing_bin,))]
    premises = [tuple(terms[index] for index in rng.permutation(len(terms))[: 1 + count % 4]) for count in range(40)]
    degrees = {term: space.get_lookup(term)[bins[term.column]] for term in terms}
    firing = np.array([np.prod([degrees[t] >= 0.5 if is_crisp else degrees[t] for t in p], axis=0) for p in premises])
    packed, bins = space.pack_premises(premises, is_crisp), np.array(bins, np.uint8)
    assert set(packed.forms[:, 0]) == {LOOKUP, RAMP, MASK}

    amounts, weights = (rng.normal(size=(statistic_count, size)).astype(np.float32) for size in firing.shape[::-1])
    expected = np.vstack([amounts[:-1] @ firing.T, amounts[-1:] @ firing.T**2])
    assert kernels.sum_firing(bins, packed, amounts, 1) == pytest.approx(expected, abs=0.01)
    expected = amounts + weights @ firing
    kernels.add_interactions(bins, packed, weights, amounts)
    np.testing.assert_allclose(amounts, expected, atol=1e-3)


@pytest.mark.parametrize("count", [1, 3, 11])
def test_sums_by_bin_and_main_effects_match_plain_indexing(count):
    rng, offsets, columns = np.random.default_rng(0), np.arange(8) * 256, np.array([0, 1, 3, 4, 6])
    bins, amounts = rng.integers(0, 256, (7, 1300), np.uint8), rng.normal(size=(count, 1300))
    indices = bins[columns] + offsets[columns, None]
    expected = [np.bincount(indices.ravel(), np.tile(row, len(columns)), offsets[-1]) for row in amounts]
    sums = np.ascontiguousarray(kernels.sum_by_bin(bins, offsets, columns, amounts), np.float32)
    np.testing.assert_allclose(sums, expected, atol=1e-4)
    scores = kernels.add_main_effects(bins, offsets, columns, sums, sums[:, 0].copy())
    np.testing.assert_allclose(scores, sums[:, indices].sum(axis=1) + sums[:, :1], atol=1e-4)


def test_sum_by_bin_of_equal_values_has_no_rounding_bias():
    """A table that is sorted by class has such runs of gradients."""
    amounts = np.linspace(0.1, 0.9, 8)[:, None].repeat(128_000, axis=1)
    sums = kernels.sum_by_bin(np.zeros((1, 128_000), np.uint8), np.array([0, 1]), np.array([0]), amounts)
    assert sums[:, 0] == pytest.approx(amounts.sum(axis=1), rel=1e-4)


def test_round_to_integers_clips_and_counts_nan_as_the_limit():
    integers = np.empty(5, np.int64)
    kernels.round_to_integers(np.array([0.26, -0.74, 1e300, -np.inf, np.nan]), 10.0, 100.0, integers)
    assert integers.tolist() == [3, -7, 100, -100, 100]


def test_pool_has_the_gradient_and_hessian_of_the_log_loss(problem):
    task, matrix, _, y = problem
    residuals, scores = task.compute_residuals(MODEL), MODEL.weights[0] @ matrix
    pool, means = make_pool(task), expit(scores)
    hessians = np.maximum(means * (1 - means), (y - means) ** 2 / 8)
    assert residuals.loss == pytest.approx(compute_loss(scores, y), rel=1e-5)
    assert pool.gradient[0] == pytest.approx(matrix @ (y - means), abs=0.01)
    assert pool.grams[0] == pytest.approx(matrix * hessians @ matrix.T, abs=0.01)


def test_parent_histograms_sum_the_gradient_where_each_parent_fires(problem):
    task, matrix, bins, y = problem
    residuals, parents = task.compute_residuals(MODEL), task.space.pack_premises([FEATURES[-1].terms])
    arguments = residuals.scorer, task.plan_sampling(residuals), parents
    (sums,) = task.table.compute_total(shard.Shard.sum_parent_histograms, *arguments)
    amounts = matrix[-1] * (y - expit(MODEL.weights[0] @ matrix))
    for span, column_bins in zip(task.space.spans, bins, strict=True):
        assert sums[0, 0, span, 0] == pytest.approx(np.bincount(column_bins, amounts, span.stop - span.start), abs=0.01)


def test_sums_are_identical_wherever_the_table_is_cut(monkeypatch):
    monkeypatch.setattr(binned_table, "BLOCK_ROWS", 512)
    pools = []
    for cuts in ((), (1, 1, 100, 512, 513, 1700), (2999,)):
        task = make_problem(3000, *cuts)[0]
        task.settings.search_rows = 1000
        pools.append(make_pool(task))
    assert all((pool.grams == pools[0].grams).all() and (pool.gradient == pools[0].gradient).all() for pool in pools)


def test_fit_weights_without_ridge_is_logistic_regression(problem):
    task, matrix, _, y = problem
    pool = make_pool(task)
    inverses = invert_hessians(pool.grams, np.ones((1, 6), bool))
    solution = fit_weights(task, pool.design, 0 * MODEL.weights, inverses, np.zeros((6, 6)), 1e-6, 30)
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10).fit(matrix[1:].T, y)
    assert solution.weights[0] == pytest.approx([*peer.intercept_, *peer.coef_[0]], abs=0.02)


def test_word_tuner_predicts_the_change_in_loss(problem):
    task, _matrix, bins, y = problem
    pool = make_pool(task)
    inverses = invert_hessians(pool.grams, np.ones((1, 6), bool))
    weights, loss = fit_weights(task, pool.design, MODEL.weights, inverses, np.zeros((6, 6)), 1e-6, 30)
    tuner = WordTuner(task, task.compute_residuals(Individual(FEATURES, weights)), np.random.default_rng(0))
    placement = tuner.columns[AGE].score_placement(np.array([9, 26]))
    features, moved = tuner.apply_placements({AGE: placement})
    change = 2 * (loss - compute_loss(moved[0] @ compute_matrix(task.space, features, bins), y))
    assert abs(change) > 5 and placement.gain + 4 == pytest.approx(change, rel=0.2)
    assert tuner.columns[AGE].refine_placement(placement.words).gain > placement.gain


def test_ridge_does_not_depend_on_the_anchor(problem):
    space = problem[0].space
    designs = [
        Design(space, [INTERCEPT, *(Feature(Kind.MAIN, (Term(INCOME, anchor, knot),)) for knot in knots)])
        for anchor, knots in ((10, (25, 40)), (40, (10, 25)))
    ]
    weights = np.array([0, 1.0, -2.0])
    other = np.append(0, np.linalg.lstsq(designs[1].lookups[INCOME].T, weights[1:] @ designs[0].lookups[INCOME])[0])
    assert weights @ designs[0].main_ridge @ weights == pytest.approx(other @ designs[1].main_ridge @ other)


def make_regression(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(200), rng.normal(size=(200, 7))])
    return X, X @ [1, 0.9, 0, 0.5, 0, 0, -0.7, 0] + rng.normal(0, 0.5, 200)


def test_sweep_solves_least_squares_and_is_reversible():
    X, y = make_regression(0)
    (matrix, scores), (block_matrix, block_scores) = ((X.T @ X, X.T @ y) for _ in range(2))
    for pivot in (0, 5, 3, 1, 5):
        _sweep(matrix, scores, pivot)
    _sweep_block(block_matrix, block_scores, np.array([0, 1, 3]))
    assert scores[[0, 1, 3]] == pytest.approx(np.linalg.lstsq(X[:, [0, 1, 3]], y)[0])
    assert matrix == pytest.approx(block_matrix) and scores == pytest.approx(block_scores)


@pytest.mark.parametrize(("max_cost", "expected"), [(1, [0, 1]), (2, [0, 1, 6]), (7, [0, 1, 3, 6])])
def test_select_stepwise_finds_the_best_significant_subset(max_cost, expected):
    X, y = make_regression(1)
    matrices, scores, is_required = (X.T @ X)[None], (X.T @ y)[None], np.arange(8) == 0
    _sweep(matrices[0], scores[0], 0)
    is_active, bounds = is_required[None].copy(), np.multiply.outer([-np.inf, np.inf], np.ones((1, 8)))
    masks = is_active, np.zeros((1, 8), bool), is_required
    limits = np.full((1, 8), 2.5), bounds, np.zeros((1, 8)), np.zeros((8, 8), bool)
    resources = np.arange(-1, 7)[:, None].copy(), np.ones(7), np.zeros(7)
    cost, _ = _select_stepwise(matrices, scores, *masks, *limits, *resources, np.ones(8), 0.0, False, float(max_cost))
    best = min(combinations(range(1, 8), int(cost)), key=lambda subset: np.linalg.lstsq(X[:, [0, *subset]], y)[1][0])
    assert np.flatnonzero(is_active[0]).tolist() == expected == [0, *best]


def test_select_forward_takes_the_features_that_explain_the_gradient():
    basis = np.vstack([np.ones(6), np.eye(6)])
    gradient, hessian = np.array([[30.0, 0, 0, -50, 0, 0]]), np.full((1, 6), 100.0)
    assert _select_forward(basis, gradient, hessian, 1.0, np.zeros(6), 4).tolist() == [3, 0]
    assert _select_forward(basis, gradient, hessian, 1.0, np.array([0, 0, 0, 99.0, 0, 0]), 1).tolist() == [0]


def test_slope_conflicts_are_words_inside_an_interactions_slope():
    ramps = np.array([[0, 0, 2, 6, 1], [1, 0, 4, 9, 0], [2, 0, 6, 9, 0], [3, 1, 3, 4, 0], [4, 0, 0, 9, 0]])
    assert np.argwhere(_find_slope_conflicts(ramps, 5)).tolist() == [[0, 1], [1, 0]]


def test_semantic_points_follow_the_fuzziness_measures():
    points = dict(zip(WORDS, compute_semantic_points(0.4, 0.3).tolist(), strict=True))
    assert [points[word] for word in ("V-", "-", "W", "+")] == pytest.approx([0.4 * 0.7**2, 0.4 * 0.7, 0.4, 0.58])
    assert list(points.values()) == sorted(points.values())


def test_name_words_keeps_their_order_and_skips_reserved_names():
    values = np.arange(1000) / 10
    grid = create_grid(Column("x", "number", 0.0, 99.9), WeightedValues(values, np.ones(1000)), 1000)
    knots = [0, len(grid.knots) // 2, len(grid.knots) - 1]
    assert name_words(grid, knots[::2]) == ["low", "high"]
    assert name_words(grid, knots) == ["very low", "medium", "very high"]
    assert "medium" not in name_words(grid, knots, ["medium"]) and name_words(grid, range(16)) is None


def test_grid_gives_a_spike_its_own_knot_and_bin():
    values, weights = np.arange(200.0) * 10, np.append(2000.0, np.ones(199))
    grid = create_grid(Column("gain", "number", 0.0, 1990.0, whole=True), WeightedValues(values, weights), 2199)
    assert grid.knots[0] == grid.values[0] == 0 and len(grid.knots) > 10 and not grid.is_count
