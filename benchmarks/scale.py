"""Time and memory of `hedgerules train` on large `waveform` tables, each run a fresh process with embedded Ray.

tables    only generate the tables, which later runs reuse
rows      time and memory at each size
lightgbm  from Parquet files to a saved model, against default LightGBM
"""

import argparse
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.scale_runs import Usage, ensure_waveform_parts, measure_module, measure_training
from benchmarks.tables import make_waveform

CORES = 2
COLUMNS = 21
MB = 10**6
ACTOR_ALLOWANCE = 400 * MB
WARM_UP_ROWS = 20_000
TEST_ROWS = 100_000


@cache
def measure_default_run(directory: Path, rows: int) -> tuple[Usage, dict[str, float]]:
    return measure_training(
        ensure_waveform_parts(directory, rows), directory / f"out-{rows}", "engine=ray", f"engine.shards={CORES}"
    )


def report_scaling(directory: Path, sizes: list[int]) -> None:
    print("\n| Rows | Seconds | Of which the fit | Driver MB | Actors MB | Actors' limit MB | All processes MB |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for rows in sizes:
        usage, metrics = measure_default_run(directory, rows)
        limit = 4 * COLUMNS * rows + ACTOR_ALLOWANCE * CORES
        memory = (usage.driver, sum(usage.actors.values()), limit, usage.all_processes)
        megabytes = " | ".join(f"{size / MB:,.0f}" for size in memory)
        print(f"| {rows:,} | {usage.seconds:.1f} | {metrics['fit_seconds']:.1f} | {megabytes} |", flush=True)


def compare_with_lightgbm(directory: Path, rows: int) -> None:
    import lightgbm

    from benchmarks.scale_lightgbm import to_feature_matrix
    from fuzzy_core import load

    ours, _ = measure_default_run(directory, rows)
    theirs = measure_module(
        "benchmarks.scale_lightgbm", ensure_waveform_parts(directory, rows), directory / "lightgbm.txt", CORES
    )
    test = make_waveform(TEST_ROWS, seed=1)
    our_labels = load(directory / f"out-{rows}" / "model.json").predict(test.drop_columns("class")).astype(int)
    their_labels = np.argmax(
        lightgbm.Booster(model_file=directory / "lightgbm.txt").predict(to_feature_matrix(test)), axis=1
    )
    print(f"\n| {rows:,} rows | Seconds | All processes MB | Accuracy on new rows % |\n|---|--:|--:|--:|")
    for name, usage, labels in (("hedgerules", ours, our_labels), ("LightGBM", theirs, their_labels)):
        accuracy = 100 * np.mean(labels == test["class"].to_numpy())
        print(f"| {name} | {usage.seconds:.1f} | {usage.all_processes / MB:,.0f} | {accuracy:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["rows", "lightgbm"]
    parser.add_argument("--parts", nargs="+", choices=["tables", *parts], default=parts)
    parser.add_argument("--directory", type=Path, default=Path(tempfile.gettempdir(), "hedgerules-scale"))
    parser.add_argument("--rows", nargs="+", type=int, default=[1_000_000, 10_000_000, 50_000_000])
    parser.add_argument("--lightgbm-rows", type=int, default=10_000_000)
    options = parser.parse_args()
    directory = options.directory.resolve()
    if "tables" in options.parts:
        for rows in {*options.rows, options.lightgbm_rows}:
            ensure_waveform_parts(directory, rows)
    if {"rows", "lightgbm"} & {*options.parts}:  # Compile the kernels before timing.
        measure_training(ensure_waveform_parts(directory, WARM_UP_ROWS), directory / "out")
    if "rows" in options.parts:
        report_scaling(directory, options.rows)
    if "lightgbm" in options.parts:
        compare_with_lightgbm(directory, options.lightgbm_rows)


if __name__ == "__main__":
    main()
