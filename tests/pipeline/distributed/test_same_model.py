"""The model does not depend on the number of shards, or on their failures."""

import os
import signal
import time
from dataclasses import fields
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import ray

from benchmarks.tables import make_loans
from fuzzy_core import LEARNERS, estimator_class
from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.learners.hedge.table import BLOCK_ROWS
from fuzzy_core.model.serialization import serialize_model
from fuzzy_core.shards import LocalShards
from tests.samples import make_mixed_table

pytestmark = pytest.mark.integration

SMALL_BUDGETS = {"generations": 2, "population": 6, "selection_generations": 4, "selection_population": 8}
TABLE = make_loans(2400, seed=3).sort_by("class")  # Sorted, so that no shard is representative.
TABLE = TABLE.append_column("premium", [TABLE["age"].to_numpy() * 0.7 + TABLE["card_usage"].to_numpy() * 90])
SHARD_BOUNDARIES = {1: [], 3: [800, 1600], 7: [0, 1, 60, 60, 1500, 2390]}

# `hedge` moves a block's rows to the shard on which the block begins, so only this table spreads it over shards.
LARGE_TABLE = make_mixed_table(2 * BLOCK_ROWS + 6_000, classes=2).sort_by("class")
LARGE_SHARD_BOUNDARIES = {
    1: [],
    3: [20_000, 50_000],
    # Shards 0 and 2 are empty, 3 ends with a block, 4 begins with one, and 5 lies inside one.
    7: [0, 1, 1, BLOCK_ROWS, 50_000, 2 * BLOCK_ROWS - 1],
}


def split_table(shard_count, table=TABLE, boundaries=SHARD_BOUNDARIES):
    return [ArrowSource(table[start:stop]) for start, stop in pairwise([0, *boundaries[shard_count], len(table)])]


def split_large_table(shard_count):
    return split_table(shard_count, LARGE_TABLE, LARGE_SHARD_BOUNDARIES)


def fit_and_serialize(learner, shards, callback=None, regression_target="premium"):
    estimator = estimator_class(learner)
    budgets = {field.name: SMALL_BUDGETS[field.name] for field in fields(estimator) if field.name in SMALL_BUDGETS}
    budgets |= {"search_rows": 900} if learner == "hedge" else {}  # So that it draws samples from the shards.
    roles = ColumnRoles(regression_target, is_regression=True) if estimator.is_regression else ColumnRoles("class")
    model = estimator(**budgets).fit_shards(shards, roles, callback or TrainingCallback()).model_
    assert model.n_rules > 0
    return serialize_model(model)


@cache
def fit_locally(learner):
    return fit_and_serialize(learner, LocalShards(split_table(1)))


@cache
def fit_large_table_locally(learner):
    return fit_and_serialize(learner, LocalShards(split_large_table(1)), regression_target="size")


@pytest.mark.parametrize("learner", LEARNERS)
def test_model_unchanged_by_empty_and_single_class_shards(learner):
    assert {len(np.unique(part.table["class"])) for part in split_table(7)} == {0, 1, 2}
    assert fit_and_serialize(learner, LocalShards(split_table(7))) == fit_locally(learner)


@pytest.mark.parametrize("learner", LEARNERS)
def test_model_independent_of_actor_count(learner, on_cluster):
    expected = fit_locally(learner)  # First, or every actor would compile the kernels.
    for shard_count in (1, 7) if learner == "ifrg" else (3,):
        shards = on_cluster(shards=shard_count).create_shards(split_table(shard_count))
        assert fit_and_serialize(learner, shards) == expected, f"{shard_count} shards"


@pytest.mark.parametrize("learner", ["hedge", "hedge_regressor"])
def test_model_unchanged_by_blocks_that_span_shards(learner, on_cluster):
    expected = fit_large_table_locally(learner)  # First, or every actor would compile the kernels.
    shards = on_cluster(shards=7).create_shards(split_large_table(7))
    assert fit_and_serialize(learner, shards, regression_target="size") == expected


class FaultInjector(TrainingCallback):
    """Callback that injects a fault after the first generation of the search over words."""

    def __init__(self, inject_fault):
        self._inject_fault, self.events = inject_fault, []

    def report_progress(self, stage, done, total, fitness=None):
        if stage == "words":
            self.events.append(done)
            if done == 1 and "fault" not in self.events:
                self._inject_fault()
                self.events.append("fault")


def get_locations(shards):
    return shards.map(lambda _: (ray.get_runtime_context().get_node_id(), os.getpid()))


def test_model_unchanged_by_killed_actor(on_cluster):
    shards = on_cluster(shards=3).create_shards(split_large_table(3))
    before = get_locations(shards)
    callback = FaultInjector(lambda: os.kill(before[1][1], signal.SIGKILL))
    assert fit_and_serialize("hedge", shards, callback) == fit_large_table_locally("hedge")
    assert callback.events[:3] == [1, "fault", 2]
    assert [old == new for old, new in zip(before, get_locations(shards), strict=True)] == [True, False, True]


def test_model_unchanged_by_lost_node(cluster, on_cluster):
    shards = on_cluster(shards=7).create_shards(split_large_table(7))
    before = [node for node, _ in get_locations(shards)]
    lost_node_id = before[4]  # Shard 4 holds the second block.

    def remove_node():
        (node,) = (node for node in cluster.ray_cluster.worker_nodes if node.node_id == lost_node_id)
        cluster.ray_cluster.remove_node(node, allow_graceful=False)
        # Its actors keep replying until Ray marks it dead.
        while any(node["Alive"] for node in ray.nodes() if node["NodeID"] == lost_node_id):
            time.sleep(0.2)

    callback = FaultInjector(remove_node)
    try:
        assert fit_and_serialize("hedge", shards, callback) == fit_large_table_locally("hedge")
        assert callback.events[:3] == [1, "fault", 2]
        assert before.count(lost_node_id) >= 2
        assert {node for node, _ in get_locations(shards)} == set(before) - {lost_node_id}
    finally:
        cluster.add_node()
