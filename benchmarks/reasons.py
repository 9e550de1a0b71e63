"""Four reasons for each of a million rows, beside a plain `predict` and LightGBM's SHAP values. Processor time.

LightGBM is timed on a sample, and scaled to all rows. The last table is `explain`, as text, on a few rows.
"""

import argparse
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from benchmarks.tables import GENERATORS
from benchmarks.timing import measure_cpu_seconds
from fuzzy_core import HedgeRuleClassifier
from pipeline.cli import main as hedgerules

TRAINING_ROWS = 10_000
SHAP_ROWS = 500
EXPLAINED_ROWS = 10


def make_shap_function(table: pa.Table) -> Callable[[int], object]:
    """Fit default LightGBM, and return a function that computes SHAP values for the first `rows` encoded rows."""
    frame = table.to_pandas()
    labels = frame.pop("class")
    numbers = np.column_stack(
        [column if column.dtype.kind in "fi" else pd.factorize(column)[0] for _, column in frame.items()]
    )
    booster = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1).fit(numbers, labels).booster_
    return lambda rows: booster.predict(numbers[:rows], pred_contrib=True, num_threads=1)


def run_predict(directory: Path, suffix: str, reasons: int) -> None:
    """Run `predict` in this process, so that startup time does not lower the ratio."""
    files = (
        f"model={directory}/model.json",
        f"data.path={directory}/new.{suffix}",
        f"output={directory}/scored.{suffix}",
    )
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as stderr:
        status = hedgerules(["predict", *files, f"reasons={reasons}", "engine=local"])
    if status:
        raise SystemExit(stderr.getvalue())


def explain_as_text(model: HedgeRuleClassifier, rows: pa.Table) -> str:
    return str(model.explain(rows))


def compare_on_table(name: str, rows: int, directory: Path) -> str:
    """Print the result rows for reasons on table `name`, and return its row for `explain`."""
    training, new = (GENERATORS[name](count, seed, 0) for seed, count in enumerate((TRAINING_ROWS, rows)))
    training = training.select([column for column in training.column_names if column != "customer_id"])
    new = new.select(training.column_names[:-1])
    model = HedgeRuleClassifier().fit(training.drop_columns("class"), training["class"].to_numpy())
    model.save(directory / "model.json")
    parquet.write_table(new, directory / "new.parquet")
    csv.write_csv(new, directory / "new.csv")
    shap, frame = make_shap_function(training), new.to_pandas()
    theirs = measure_cpu_seconds(partial(shap, SHAP_ROWS), 2) * rows / SHAP_ROWS
    calls: dict[str, tuple[Callable[[], object], ...]] = {}
    calls["Python"] = partial(model.predict, frame), partial(model.reasons, frame)
    for suffix, title in (("parquet", "Parquet"), ("csv", "CSV")):
        calls[f"Command, {title}"] = (
            partial(run_predict, directory, suffix, 0),
            partial(run_predict, directory, suffix, 4),
        )
    for interface, pair in calls.items():
        predict_only, ours = (measure_cpu_seconds(function, 2) for function in pair)
        row_text = f"{predict_only:.2f} | {ours:.2f} | {ours / predict_only:.1f} | {theirs:,.0f} | {theirs / ours:,.0f}"
        print(f"| {name} | {interface} | {row_text} |", flush=True)
    explain_seconds = [measure_cpu_seconds(partial(explain_as_text, model, new[:n]), 9) for n in (1, EXPLAINED_ROWS)]
    shap_seconds = [measure_cpu_seconds(partial(shap, n), 9) for n in (1, EXPLAINED_ROWS)]
    cells = (f"{1e3 * ours:.1f} | {1e3 * floor:.1f}" for ours, floor in zip(explain_seconds, shap_seconds, strict=True))
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    print("| Table | Through | Plain (s) | With reasons (s) | Times plain | SHAP (s) | Times as fast as SHAP |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as directory:
        explained = [compare_on_table(name, options.rows, Path(directory)) for name in GENERATORS]
    print(f"\n| Table | Explain 1 row (ms) | SHAP (ms) | Explain {EXPLAINED_ROWS} rows (ms) | SHAP (ms) |")
    print("|---|--:|--:|--:|--:|", *explained, sep="\n")


if __name__ == "__main__":
    main()
