"""One thread against two threads and two actors, and the driver's share of the work, on one table."""

import argparse
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.actors import measure_fit_cost, warm_up
from benchmarks.scale_runs import measure_training
from pipeline.config.schema import EngineSettings
from pipeline.distributed.engine import EngineManager

MODES = {
    "one thread": ("engine=local",),
    "two actors": ("engine=ray", "engine.shards=2"),
    "two threads": ("engine=local", "engine.shards=2"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a Parquet file whose class column is `class`")
    parser.add_argument("--max-lines", type=int, default=1000)
    parser.add_argument("--modes", nargs="*", choices=MODES, default=MODES)
    options = parser.parse_args()
    warm_up()
    print("| | The command, s | Of which the fit | Driver MB |\n|---|--:|--:|--:|")
    models = set()
    with tempfile.TemporaryDirectory() as directory:
        for name in options.modes:
            output, settings = Path(directory, "out"), (*MODES[name], f"learner.max_lines={options.max_lines}")
            usage, metrics = measure_training(options.table, output, *settings, memory=False)
            models.add((output / "model.json").read_bytes())
            print(
                f"| {name} | {usage.seconds:.1f} | {metrics['fit_seconds']:.1f} | {usage.driver / 1e6:.0f} |",
                flush=True,
            )
    print(f"\nDistinct model files: {len(models)}")
    with EngineManager() as engines:
        settings = EngineSettings(name="ray", shards=2)
        cost = measure_fit_cost(engines, pq.read_table(options.table), settings, max_lines=options.max_lines)
    share = cost.driver_seconds / (cost.driver_seconds + cost.actor_seconds)
    print(f"CPU time in a fit: driver {cost.driver_seconds:.2f} s, actors {cost.actor_seconds:.1f} s ({share:.1%})")


if __name__ == "__main__":
    main()
