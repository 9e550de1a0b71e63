"""A fit's time on a head and two workers in network namespaces, with 0 and 5 ms of delay, projected to 100 nodes.

Run it as root, with Debian's iproute2, vde-switch and vde-wirefilter. The delay is on each worker's link, each way.
"""

import argparse
import json
import math
import socket
import statistics
import sys
import time
from pathlib import Path

from benchmarks.actors import Cost, measure_fit_cost, warm_up
from benchmarks.hosts import create_network, start_ray
from benchmarks.tables import make_waveform
from pipeline.config.schema import EngineSettings
from pipeline.distributed.capacity import estimate_shard_count, estimate_shard_memory
from pipeline.distributed.engine import EngineManager

ROOT = Path(__file__).parents[1]
WORKER_COUNT = 2
DELAY_MS = 5
NODE_COUNT = 100
CORES_PER_NODE = 16
BILLION = 10**9
LINK_BYTES_PER_SECOND = 10e9 / 8


def measure_round_trip_ms(address: str) -> float:
    """Time connections to a closed port of the worker, which its kernel rejects after one round trip."""
    times = []
    for _ in range(20):
        with socket.socket() as probe:
            started = time.perf_counter()
            probe.connect_ex((address, 9))
            times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times)


def run_driver(worker: str, sizes: list[int]) -> None:
    """Run the fits on the head node, and print their costs. A first, unreported fit loads the actors' kernels."""
    settings = EngineSettings(address="auto", shards=WORKER_COUNT)
    with EngineManager() as engines:
        costs = [measure_fit_cost(engines, make_waveform(rows), settings) for rows in (50_000, *sizes)][1:]
    print(json.dumps([measure_round_trip_ms(worker), costs]))


def print_projection(small: Cost, large: Cost, delayed: Cost, rows: int) -> None:
    """Extrapolate from fits on a quarter of `rows` (`small`), on `rows` (`large`), and on `rows` with latency."""
    from pipeline.distributed.rpc import FAN_OUT

    per_row = max(0.0, large.actor_seconds - small.actor_seconds) / (0.75 * rows)
    fixed = max(0.0, large.seconds - per_row * rows / WORKER_COUNT)
    relay = large.call_seconds / WORKER_COUNT * FAN_OUT
    transfer = (large.sent + large.received) / WORKER_COUNT * FAN_OUT / LINK_BYTES_PER_SECOND
    delay = max(0.0, delayed.seconds - large.seconds)
    print(
        f"\nProjected, not measured: {BILLION:,} rows on {NODE_COUNT} nodes of {CORES_PER_NODE} cores, at 10 Gbit/s.\n"
        f"Rows cost the actors {1e6 * per_row:.1f} us each, and the rest of the fit takes {fixed:.1f} s.\n"
        f"Each level of the tree adds {relay:.1f} s of messaging, {transfer:.1f} s of transfer and "
        f"{delay:.1f} s of delay at {DELAY_MS} ms.\n"
        "Left out: reading the table, starting the nodes, slow nodes, and that a larger table gets a larger sample.\n"
    )
    print(f"| Actors | Levels | GB an actor | Fit s, 0 ms | Fit s, {DELAY_MS} ms |\n|--:|--:|--:|--:|--:|")
    cells = BILLION * make_waveform(1).num_columns
    for actors in (NODE_COUNT, estimate_shard_count(cells), NODE_COUNT * CORES_PER_NODE):
        levels = math.ceil(math.log(actors * (FAN_OUT - 1) / FAN_OUT + 1, FAN_OUT))
        seconds = fixed + per_row * BILLION / actors + levels * (relay + transfer)
        memory = estimate_shard_memory(cells, actors) / 1e9
        print(f"| {actors:,} | {levels} | {memory:.1f} | {seconds:,.0f} | {seconds + levels * delay:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--drive", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        run_driver(options.drive[0], list(map(int, options.drive[1:])))
        return
    warm_up()
    print("| Delay ms | Round trip ms | Rows | Calls | Fit s |\n|--:|--:|--:|--:|--:|")
    costs = []
    with create_network({"PYTHONPATH": str(ROOT)}) as network:
        head = network.add_host("head")
        workers = [network.add_host(f"worker{index}") for index in range(WORKER_COUNT)]
        start_ray(head, workers)
        for delay, sizes in ((0, [options.rows // 4, options.rows]), (DELAY_MS, [options.rows])):
            for worker in workers if delay else ():
                network.add_latency(worker, delay)
            output = head.run_command(sys.executable, "-m", "benchmarks.delay", "--drive", workers[0].address, *sizes)
            round_trip, cost_values = json.loads(output.splitlines()[-1])
            for rows, values in zip(sizes, cost_values, strict=True):
                costs.append(cost := Cost(*values))
                print(f"| {delay} | {round_trip:.1f} | {rows:,} | {cost.calls:.0f} | {cost.seconds:.1f} |", flush=True)
    small, large, delayed = costs
    print_projection(small, large, delayed, options.rows)


if __name__ == "__main__":
    main()
