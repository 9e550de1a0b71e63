"""Time every feature through every interface, each beside a peer or a floor. A ratio is ours over theirs.

  python -m benchmarks.interfaces
  python -m benchmarks.interfaces --parts python commands --learners hedge chi --tables wide

Times are wall-clock seconds on every core, with kernels compiled beforehand. Compiling is in benchmarks.startup.
"""

import argparse
import inspect
import logging
import os
import secrets
import tempfile
import time
from pathlib import Path

from benchmarks.interfaces import commands, formats, python, remote
from benchmarks.interfaces.bench import TABLES, Bench, Timing
from benchmarks.loopback import OFFLINE_ENV
from fuzzy_core import ESTIMATORS

PARTS = {
    "python": python.time_learners,
    "exports": python.time_exports,
    "formats": formats.time_formats,
    "commands": commands.time_commands,
    "ray": remote.time_ray_training,
    "served": remote.time_serving,
}


def format_timing(timing: Timing) -> str:
    return f"{timing.ours:.3g} | {timing.theirs:.3g} | {timing.ours / timing.theirs:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--learners", nargs="+", default=list(ESTIMATORS), choices=ESTIMATORS)
    parser.add_argument("--tables", nargs="+", default=list(TABLES), choices=TABLES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every table's rows")
    options = parser.parse_args()
    os.environ.update(OFFLINE_ENV, RAY_AUTH_TOKEN=secrets.token_hex(32))
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        bench = Bench(Path(directory), options.learners, options.tables, options.scale)
        print("| Table | Rows | Columns | Classes |\n|---|--:|--:|--:|")
        for name, table in bench.tables.items():
            print(f"| {name} | {len(table):,} | {table.num_columns - 1:,} | {len(table['class'].unique())} |")
        for part in options.parts:
            print(f"\n### {part}\n\n{inspect.getdoc(PARTS[part])}\n")
            for index, (labels, timings) in enumerate(PARTS[part](bench)):
                if not index:
                    headings = [f"{name}, s | Peer or floor, s | Ratio" for name in timings]
                    print(
                        f"| {' | '.join([*labels, *headings])} |\n{'|---' * len(labels)}{'|--:' * 3 * len(headings)}|"
                    )
                print(f"| {' | '.join([*labels.values(), *map(format_timing, timings.values())])} |", flush=True)
    print(f"\nThe whole run took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
