"""What `monitor` and `evaluate model=` cost beside `predict`, and what the stored counts add to a fit.

python -m benchmarks.monitoring
"""

import argparse
import cProfile
import pstats
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from pyarrow import csv, parquet

from benchmarks.tables import make_loans
from benchmarks.timing import time_command
from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.monitoring.histograms import attach_references

COMMANDS = {
    "predict": ["predict", "output=scored.parquet"],
    "monitor": ["monitor", "output=drift"],
    "evaluate model=": ["evaluate", "output=scores"],
    "evaluate model= by=[region]": ["evaluate", "output=scores", "by=[region]"],
    "evaluate model= by=[region,age,housing]": ["evaluate", "output=scores", "by=[region,age,housing]"],
}
FITTED_ROWS = 20_000


def measure_wall_and_cpu(arguments: Sequence[str], directory: str) -> tuple[float, float]:
    """Return the wall time and the CPU time of a command, in seconds."""
    command = [sys.executable, "-m", "pipeline", *arguments, "model=model.json", "tracking=none", "engine=local"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    wall_seconds = time_command(command, directory)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall_seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_histogram_share(model_file: Path) -> float:
    """Return the share of a default fit's CPU time spent on reference histograms. The first fit only warms up."""
    table = make_loans(FITTED_ROWS, seed=1)
    X, y = table.drop(["class"]), table["class"]
    HedgeRuleClassifier().fit(X, y).save(model_file)
    with cProfile.Profile(time.process_time) as profile:
        HedgeRuleClassifier().fit(X, y)
    stats = pstats.Stats(profile).get_stats_profile()
    return stats.func_profiles[attach_references.__name__].cumtime / stats.total_tt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest is reported")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        share = measure_histogram_share(Path(directory, "model.json"))
        table = make_loans(options.rows)
        csv.write_csv(table, Path(directory, "rows.csv"))
        parquet.write_table(table, Path(directory, "rows.parquet"))
        print("| Command | Table | Seconds | Times `predict` | CPU seconds | Times `predict` |")
        print("|---|---|--:|--:|--:|--:|")
        for file in ("rows.csv", "rows.parquet"):
            timings = {
                name: min(
                    measure_wall_and_cpu([*arguments, f"data.path={file}"], directory) for _ in range(options.repeats)
                )
                for name, arguments in COMMANDS.items()
            }
            for name, timing in timings.items():
                cells = (
                    f"{ours:.2f} | {ours / baseline:.2f}"
                    for ours, baseline in zip(timing, timings["predict"], strict=True)
                )
                print(f"| `{name}` | {Path(file).suffix[1:]} | {' | '.join(cells)} |", flush=True)
    print(f"\nThe stored counts take {share:.1%} of a default fit on {FITTED_ROWS:,} rows.")


if __name__ == "__main__":
    main()
