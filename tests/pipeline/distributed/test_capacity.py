import pytest

from pipeline.distributed.capacity import (
    Resources,
    choose_shard_count,
    estimate_missing_cpus,
    estimate_shard_count,
    estimate_shard_memory,
    fits_in_memory,
)

GB = 2**30


def make_nodes(count, cpus, gigabytes):
    return [Resources(cpus, gigabytes * GB)] * count


def choose_on_idle_cluster(max_count, cell_count, nodes):
    return choose_shard_count(max_count, cell_count, nodes, Resources(*map(sum, zip(*nodes, strict=True))))


@pytest.mark.parametrize(
    ("row_count", "nodes", "shard_count"),
    [
        (500, make_nodes(4, 16, 64), 1),
        (10**6, make_nodes(1, 2, 16), 2),
        (10**6, make_nodes(100, 16, 64), 10),
        (10**9, make_nodes(100, 16, 64), 324),
    ],
)
def test_shard_count_grows_with_table_up_to_free_cpus(row_count, nodes, shard_count):
    assert choose_on_idle_cluster(estimate_shard_count(row_count * 21), row_count * 21, nodes) == shard_count


def test_shard_count_limited_by_memory():
    nodes = make_nodes(1, 64, 2)
    shard_count = choose_on_idle_cluster(22, 10**8, nodes)
    assert 1 < shard_count < 10
    assert fits_in_memory(shard_count, estimate_shard_memory(10**8, shard_count), nodes)


def test_shard_count_exceeds_cpus_when_only_small_shards_fit():
    nodes = [Resources(1, 3 * GB), Resources(1, 12 * GB)]
    cell_count = 13 * GB // 4
    assert not fits_in_memory(2, estimate_shard_memory(cell_count, 2), nodes)
    shard_count = choose_on_idle_cluster(100, cell_count, nodes)
    assert shard_count > 2
    assert fits_in_memory(shard_count, estimate_shard_memory(cell_count, shard_count), nodes)


@pytest.mark.parametrize(
    ("free", "shard_count"), [(Resources(3, 100 * GB), 3), (Resources(0, GB), 8), (Resources(3, 0), 8)]
)
def test_shard_count_on_busy_cluster(free, shard_count):
    assert choose_shard_count(100, 10**8, make_nodes(2, 4, 64), free) == shard_count


def test_estimate_missing_cpus_covers_missing_memory():
    assert estimate_missing_cpus(10 * GB, 8, make_nodes(1, 8, 16)) == 16  # 42 GB need two more nodes.
    assert estimate_missing_cpus(GB, 5, make_nodes(2, 4, 2.7)) == 4  # The memory is there, but fragmented.


def test_fits_in_memory_counts_each_node_separately():
    assert fits_in_memory(4, GB, make_nodes(2, 16, 2.5))
    assert not fits_in_memory(5, GB, make_nodes(2, 16, 2.5))
