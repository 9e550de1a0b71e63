"""Small generated tables, and helpers that turn them into shards and datasets."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from fuzzy_core import estimator_class
from fuzzy_core.dataset.dataset import prepare_dataset
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.shards import LocalShards

SMALL_BUDGETS = {"population": 6, "generations": 2, "selection_population": 30, "selection_generations": 25}


def make_fast_estimator(learner, **settings):
    """Create an estimator with small search budgets, overridden by `settings`."""
    estimator = estimator_class(learner)()
    budgets = {name: size for name, size in SMALL_BUDGETS.items() if name in estimator.get_params()}
    return estimator.set_params(**budgets | settings)


def make_mixed_table(rows=300, seed=0, classes=3):
    """Generate numeric, skewed nullable, binary and categorical columns. The class depends on three of them."""
    rng = np.random.default_rng(seed)
    size, amount, colour = rng.normal(size=rows), rng.lognormal(size=rows), rng.choice(["red", "green", "blue"], rows)
    score = 2 * size + np.log(amount) + 1.5 * (colour == "red") + rng.normal(0, 0.7, rows)
    return pa.table(
        {
            "size": size,
            "amount": pa.array(amount, mask=rng.random(rows) < 0.1),
            "noise": rng.integers(0, 9, rows),
            "flag": rng.integers(0, 2, rows),
            "colour": colour,
            "class": np.array(["a", "b", "c", "d"])[np.argsort(np.argsort(score)) * classes // rows],
        }
    )


def split_into_shards(table, *cuts):
    return LocalShards([ArrowSource(table[start:end]) for start, end in pairwise([0, *cuts, len(table)])])


def make_dataset(table, *cuts, class_weight=None, **roles):
    return prepare_dataset(split_into_shards(table, *cuts), ColumnRoles("class", **roles), class_weight, 0)


def get_single_shard(shards):
    (state,) = shards.map(lambda state: state)
    return state


def lookup_memberships(table, column, rows):
    """Return the memberships in [0, 1] from lookup `table`, with shape (n_terms, n_rows)."""
    return np.take_along_axis(table, rows.bins[column].astype(int), axis=1) / 128
