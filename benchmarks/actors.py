"""What a whole fit costs the driver, in bytes and CPU time, with 2, 8 and 32 actors.

The actors share this machine's cores, so times are CPU times, which waiting for a core does not lengthen. They are of
the driver's whole process, Ray's threads and the learner's own work included. Bytes are those of every message that the
driver sends or receives, without Ray's framing. A large argument counts once for each actor that the driver sends it
to, though Ray moves it only once to each node. Transferring the rows is excluded, since each actor reads its own.
"""

import argparse
import time
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from benchmarks.tables import make_waveform
from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.shards import LocalShards, Shards
from pipeline.config.schema import EngineSettings
from pipeline.distributed.engine import EngineManager


class Cost(NamedTuple):
    calls: float
    sent: float
    received: float
    call_seconds: float
    """The part of the driver's CPU time that is spent inside calls."""
    driver_seconds: float
    actor_seconds: float
    seconds: float


def fit_hedge(shards: Shards[Any], max_lines: int | None = None) -> None:
    HedgeRuleClassifier(max_lines=max_lines).fit_shards(shards, ColumnRoles("class"), TrainingCallback())


def warm_up() -> None:
    """Compile the kernels once, not in every actor, and load them in the driver."""
    fit_hedge(LocalShards([ArrowSource(make_waveform(50_000))]))


def measure_fit_cost(
    engines: EngineManager, table: pa.Table, settings: EngineSettings, max_lines: int | None = None
) -> Cost:
    engine = engines.select_engine(settings, *table.shape)
    traffic = cast(Any, engine).pool.traffic
    cuts = np.linspace(0, len(table), engine.shard_count + 1).astype(int)
    shards = engine.create_shards([ArrowSource(table[start:stop]) for start, stop in pairwise(cuts)])

    def get_actor_seconds() -> float:
        return sum(shards.map(lambda _: time.process_time()))

    def read_counters() -> np.ndarray:
        call_counters = [traffic.calls, traffic.bytes_sent, traffic.bytes_received, traffic.driver_seconds]
        return np.array([*call_counters, time.process_time(), time.perf_counter()])

    actors_before = get_actor_seconds()
    before = read_counters()
    fit_hedge(shards, max_lines)
    *driver, seconds = read_counters() - before
    return Cost._make([*driver, get_actor_seconds() - actors_before, seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", nargs="+", type=int, default=[2, 8, 32])
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    table = make_waveform(options.rows)
    warm_up()
    print("| Actors | Calls | Sent MB | Received MB | Driver CPU s | of it in calls |\n|--:|--:|--:|--:|--:|--:|")
    costs = []
    with EngineManager() as engines:
        for actors in options.actors:
            costs.append(cost := measure_fit_cost(engines, table, EngineSettings(name="ray", shards=actors)))
            values = (cost.sent / 1e6, cost.received / 1e6, cost.driver_seconds, cost.call_seconds)
            print(f"| {actors} | {cost.calls:,.0f} | {' | '.join(f'{value:,.2f}' for value in values)} |", flush=True)
    for (fewer, more), (before, after) in zip(pairwise(options.actors), pairwise(costs), strict=True):
        growth = (after.sent + after.received) / (before.sent + before.received)
        driver_growth = after.driver_seconds / before.driver_seconds
        call_growth = after.call_seconds / before.call_seconds
        ratios = f"bytes {growth:.2f}x, driver time {driver_growth:.2f}x, in calls {call_growth:.2f}x"
        print(f"\n{fewer} to {more} actors: {ratios}.")


if __name__ == "__main__":
    main()
