"""`train` through Ray, beside a local run and beside Ray's own floor: the same way in, with two actors that do nothing.

The cluster's two nodes share this machine. A job's time includes its upload and the removal of its table.
"""

import argparse
import os
import secrets
import shlex
import sys
import tempfile
from pathlib import Path

from pyarrow import csv

from benchmarks.loopback import OFFLINE_ENV, run_loopback_cluster
from benchmarks.tables import make_loans
from benchmarks.timing import time_command

ROOT = Path(__file__).parents[1]
HEDGERULES = (sys.executable, "-m", "pipeline")
IDLE_SCRIPT = """
from pipeline.distributed.connection import open_ray_session
with open_ray_session(None):
    import ray
    idle = ray.remote(num_cpus=1)(type("Idle", (), {"answer": lambda self: None}))
    actors = [idle.remote(), idle.remote()]
    ray.get([actor.answer.remote() for actor in actors])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    rows = parser.parse_args().rows
    os.environ.update(OFFLINE_ENV, PYTHONPATH=str(ROOT), RAY_AUTH_TOKEN=secrets.token_hex(32))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        csv.write_csv(make_loans(rows), directory / "loans.csv")
        train = ("train", "data.path=loans.csv", "validation=none", "report=false", "tracking=none", f"output={name}/o")
        local = min(
            time_command([*HEDGERULES, *train, "engine=local"], directory) for _ in range(2)
        )  # The first may compile.
        print(f"A local run on {rows:,} rows takes {local:.1f} s.\n")
        print("| Through | Seconds | Times local | Ray alone s | Times local and Ray alone |\n|---|--:|--:|--:|--:|")

        def print_row(mode: str, ours: float, floor: float) -> None:
            print(
                f"| {mode} | {ours:.1f} | {ours / local:.1f} | {floor:.1f} | {ours / (local + floor):.1f} |", flush=True
            )

        idle = (sys.executable, "-c", IDLE_SCRIPT)
        print_row(
            "Embedded Ray",
            time_command([*HEDGERULES, *train, "engine=ray", "engine.shards=2"], directory),
            time_command(idle, directory),
        )
        with run_loopback_cluster(2, {}) as cluster:
            ray = str(Path(sys.executable).with_name("ray"))
            (directory / "idle.py").write_text(IDLE_SCRIPT)
            job = shlex.split(f"job submit --address={cluster.dashboard_url} -- {sys.executable} {name}/idle.py")
            submit = (*HEDGERULES, "submit", f"address={cluster.dashboard_url}", *train, "engine.shards=2")
            print_row("A submitted job", time_command(submit, directory), time_command([ray, *job], directory))


if __name__ == "__main__":
    main()
