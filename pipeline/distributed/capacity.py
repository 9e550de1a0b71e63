"""Choose a table's shard count and the memory of each shard actor. Importing this does not import Ray."""

import math
from collections.abc import Sequence
from typing import NamedTuple

ACTOR_BASE_BYTES = 250 * 2**20  # Python, numba and Arrow, before any rows.
# Reservations are rounded up, so that the runs of a sweep can use the same actors.
MEMORY_GRANULARITY_BYTES = 64 * 2**20
SHARD_BYTES_PER_CELL = 4
# Each actor costs a process and its start, and saves time in inverse proportion to their number. So the actors grow
# with the square root of the table: 10 for a million rows of 21 columns, 324 for a billion.
SINGLE_SHARD_CELLS = 200_000
# An actor has one CPU, but these libraries count the whole node's. They read this when they are imported.
SINGLE_THREAD_ENV = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"], "1"
)


class Resources(NamedTuple):
    """CPUs and bytes of memory, of one node or of a whole cluster."""

    cpus: float
    memory: float


def estimate_shard_count(cell_count: int) -> int:
    return max(1, math.isqrt(cell_count // SINGLE_SHARD_CELLS))


def estimate_shard_memory(cell_count: int, shard_count: int) -> int:
    memory = ACTOR_BASE_BYTES + cell_count * SHARD_BYTES_PER_CELL / shard_count
    return math.ceil(memory / MEMORY_GRANULARITY_BYTES) * MEMORY_GRANULARITY_BYTES


def fits_in_memory(actor_count: int, memory: int, nodes: Sequence[Resources]) -> bool:
    """Check that `nodes` have `memory` bytes for each actor. Actors can share a CPU but not memory."""
    return actor_count <= sum(node.memory // memory for node in nodes)


def estimate_missing_cpus(cell_count: int, shard_count: int, nodes: Sequence[Resources]) -> int:
    """Count the CPUs of the further nodes, each like the largest of `nodes`, whose memory the shards need."""
    largest = max(nodes, key=lambda node: node.memory)
    missing_bytes = shard_count * estimate_shard_memory(cell_count, shard_count) - sum(node.memory for node in nodes)
    return int(max(1, math.ceil(missing_bytes / largest.memory)) * largest.cpus)


def choose_shard_count(max_count: int, cell_count: int, nodes: Sequence[Resources], free: Resources) -> int:
    """Choose one shard for each free CPU, up to `max_count`, or else a count that fits the nodes' memory.

    A job that must wait for resources anyway is sized for the whole cluster.
    """
    must_wait = free.cpus < 1 or free.memory < estimate_shard_memory(cell_count, 1)
    cpus = sum(node.cpus for node in nodes) if must_wait else free.cpus
    preferred = max(1, min(max_count, int(cpus)))
    candidates = [*range(preferred, 0, -1), *range(preferred + 1, preferred + 4 * len(nodes))]
    feasible = (count for count in candidates if fits_in_memory(count, estimate_shard_memory(cell_count, count), nodes))
    return next(feasible, preferred)
