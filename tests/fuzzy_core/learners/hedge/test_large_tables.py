"""Merged rows, samples and long models: what a large table's search saves must not change what it can find."""

import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.learners.hedge import table as binned_table
from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.selection import PoolSums
from fuzzy_core.learners.hedge.shard import Shard
from fuzzy_core.learners.hedge.terms import INTERCEPT, Feature, Individual, Kind, Term
from tests.samples import make_dataset
from tests.scorecards import make_task

MODEL = Individual(
    (INTERCEPT, Feature(Kind.MAIN, (Term(0, 1, 4),)), Feature(Kind.CELL, (Term(0, 1, 4), Term(1, 5, 2)))),
    np.array([[-2.0, 0.8, 0.5]]),
)


def make_repeating_task(*cuts):
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 8, (2, 20_000))
    labels = rng.logistic(size=len(first)) < first / 3 - 4
    return make_task(make_dataset(pa.table({"first": first, "second": second, "class": labels}), *cuts))


def test_merged_rows_give_the_sums_of_the_separate_rows(monkeypatch):
    merged = make_repeating_task()
    monkeypatch.setattr(binned_table, "MAX_DISTINCT_SHARE", 0)
    separate = make_repeating_task()
    assert merged.table.stored_rows <= 128 and separate.table.stored_rows == 20_000

    def list_sums(task):
        task.settings.search_rows = "all"
        residuals, masks = task.compute_residuals(MODEL), task.space.pack_premises([MODEL.features[2].terms], True)
        pool, cases = PoolSums.collect(task, residuals, []), task.table.compute_total(Shard.sum_cases, masks)
        return [*residuals[2:], pool.grams, pool.interaction_sums, *cases, *task.table.marginals]

    for actual, expected in zip(list_sums(merged), list_sums(separate), strict=True):
        assert actual == pytest.approx(expected, rel=1e-3, abs=0.02)


def test_sample_stands_for_the_table_wherever_that_is_cut(monkeypatch):
    monkeypatch.setattr(binned_table, "BLOCK_ROWS", 700)
    sums = []
    for cuts in ((), (1, 1, 700, 701, 15_000)):
        task = make_repeating_task(*cuts)
        residuals = task.compute_residuals(Individual((INTERCEPT,), task.table.response.compute_baseline()[None]))
        sample = task.table.draw_sample(residuals.create_sampling(4_000, 20_000))
        assert sample.stored_rows == pytest.approx(4_000, rel=0.1)
        sums.append(sample.compute_total(Shard.sum_marginals))
    assert all((first == second).all() for first, second in zip(*sums, strict=True))
    counts, weights, lifts = sums[0]
    assert counts == pytest.approx(weights) and counts == pytest.approx(task.table.marginals.counts, rel=0.2)
    assert lifts == pytest.approx(task.table.marginals.lifts, abs=50)


@pytest.mark.parametrize("generations", [0, 4])
def test_effect_that_only_all_rows_can_prove_is_found(monkeypatch, generations):
    monkeypatch.setattr(TUNING, "sample_rows", 500)
    monkeypatch.setattr(TUNING, "min_sample_gain", 0)  # The sample never grows.
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(40_000, 2)), rng.random(40_000) < 0.5])
    fitted = HedgeRuleClassifier(generations=generations).fit(X, rng.logistic(size=len(X)) < X[:, 0] + 0.15 * X[:, 2])
    card = fitted.get_scorecard()
    assert card["column"].unique().tolist() == ["x0", "x2"]
    assert card[card["column"] == "x2"]["effect"].abs().max() == pytest.approx(0.15, abs=0.05)


@pytest.mark.integration
def test_more_lines_fit_new_rows_better():
    def make_rows(seed):
        rng = np.random.default_rng(seed)
        X = rng.random((20_000, 8))
        risk = sum(np.sin(5 * X[:, index]) * (X[:, index - 1] > 0.5) for index in range(8))
        return X, rng.logistic(size=len(X)) < 2 * risk

    models = [HedgeRuleClassifier(max_lines=lines, generations=1).fit(*make_rows(0)) for lines in (40, 1000)]
    short, long = (model.score(*make_rows(1)) for model in models)
    assert long > short + 0.02 and models[1].n_lines_ > 80
