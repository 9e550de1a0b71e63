"""What the report adds to a run, imports included, by the size of the table. Each run has a process of its own."""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

from benchmarks.tables import GENERATORS, write_parts
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import RunSettings
from pipeline.data import plan_table
from pipeline.distributed.engine import EngineManager, ShardedTable
from pipeline.training import run
from pipeline.training.checkpoint import CheckpointStore
from pipeline.training.fitting import ModelFitter


def measure_report(path: Path, learner: str, directory: Path) -> str:
    settings = parse_settings(RunSettings, [f"data.path={path}", f"learner={learner}", "engine=local"])
    plan, started = plan_table(settings.data), time.process_time()
    with EngineManager() as engines:
        table = ShardedTable.from_plan(
            plan, None, engines.select_engine(settings.engine, plan.estimated_rows, len(plan.column_names))
        )
        fitter = ModelFitter(settings, plan.roles, CheckpointStore.from_identity(directory, str(path)), quiet=True)
        result = run.run_fit_stage(table, fitter)
        validation = run.run_validation_stage(table, fitter, result)
        result = replace(result, metrics=result.metrics | validation.scores, validation=validation)
        trained = time.process_time()
        size = len(run.run_report_stage(table, fitter, result))
    seconds = f"{trained - started:.1f} | {time.process_time() - trained:.2f}"
    return f"| {path.stem} | {result.summary.rows:,} | {seconds} | {size / 1000:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000, 100_000, 1_000_000])
    parser.add_argument("--files", type=Path, nargs="*", default=[], help="tables of your own; the class comes last")
    parser.add_argument("--learner", default="hedge")
    options = parser.parse_args()
    print("| Table | Rows | Training and validation (CPU s) | Report (CPU s) | Report (kB) |\n|---|--:|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor,
    ):
        generated_paths = [
            write_parts(name, rows, Path(directory, str(rows), name)) for name in GENERATORS for rows in options.rows
        ]
        for path in [*options.files, *generated_paths]:
            print(executor.submit(measure_report, path, options.learner, Path(directory)).result(), flush=True)


if __name__ == "__main__":
    main()
