"""A sweep of eight jobs, in parallel and sequentially, as whole commands. The target on two CPUs is 1.6 times as fast.

python -m benchmarks.sweep [--engine ray]
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pyarrow import parquet

from benchmarks.tables import make_loans
from benchmarks.timing import time_command

JOB_COUNT = 8
COMMAND = [sys.executable, "-m", "pipeline", "train", "data.path=loans.parquet", "tracking=none", "validation=holdout"]


def time_training(arguments: Sequence[str], directory: str) -> float:
    return time_command([*COMMAND, *arguments], directory)


def read_model_files(directory: Path) -> dict[str, bytes]:
    return {file.parent.name: file.read_bytes() for file in directory.glob("*/model.json")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000, help="the default takes under two minutes")
    parser.add_argument("--engine", choices=["auto", "ray"], default="auto")
    options = parser.parse_args()
    sweep = ["-m", f"seed=range({JOB_COUNT})", f"engine={options.engine}"]
    with tempfile.TemporaryDirectory() as directory:
        parquet.write_table(make_loans(2_000), Path(directory, "loans.parquet"))
        time_training(["output=compiled"], directory)  # So that neither sweep pays for compiling the kernels.
        parquet.write_table(make_loans(options.rows), Path(directory, "loans.parquet"))
        sequential = time_training([*sweep, "hydra.launcher.n_jobs=1", "output=sequential"], directory)
        parallel = time_training([*sweep, "output=parallel"], directory)
        expected = read_model_files(Path(directory, "sequential"))
        same = len(expected) == JOB_COUNT and read_model_files(Path(directory, "parallel")) == expected
    print("| Engine | Rows | Sequential (s) | Parallel (s) | Times as fast | Same models |\n|---|--:|--:|--:|--:|---|")
    times = f"{sequential:.1f} | {parallel:.1f} | {sequential / parallel:.2f}"
    print(f"| {options.engine} | {options.rows:,} | {times} | {'yes' if same else 'NO'} |")


if __name__ == "__main__":
    main()
