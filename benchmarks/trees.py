"""The two trees against the `fuzzytree` package, and how the trees and `neighborhood` grow with the rows. One core.

`fuzzytree` needs scikit-learn 1.6, so give it an environment of its own:

    python -m venv peer && peer/bin/pip install fuzzytree "scikit-learn==1.6.*"
    python -m benchmarks.trees --fuzzytree-python peer/bin/python
"""

import argparse
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_auc_score

from benchmarks.scale_runs import measure_training
from benchmarks.tables import GENERATORS, make_loans, make_waveform, write_parts
from fuzzy_core import estimator_class
from fuzzy_core.estimators.classifier import RuleClassifier

TREES = ("rough_tree", "pythagorean_tree")
NEW_ROWS = 20_000


def time_fit(
    learner: str, generate: Callable[..., pa.Table], rows: int, **settings: Any
) -> tuple[RuleClassifier, float]:
    """Return a fitted estimator and its fit time. A small, untimed fit compiles the kernels first."""
    for table in (generate(500), generate(rows)):
        estimator, started = estimator_class(learner)(**settings), time.perf_counter()
        estimator.fit(table.drop_columns("class"), table["class"])
    return estimator, time.perf_counter() - started


def fit_peer(python: Path, table: pa.Table, new: pa.Table, depth: int) -> tuple[float, float]:
    """Fit `fuzzytree` under the interpreter `python`, and return its fit time and accuracy."""
    X, new_X = (np.column_stack(rows.drop_columns("class").columns) for rows in (table, new))
    with tempfile.TemporaryDirectory() as directory:
        arrays_path = Path(directory, "rows.npz")
        np.savez(arrays_path, X=X, y=table["class"], new_X=new_X, new_y=new["class"])
        command: list[str | Path] = [python, Path(__file__).with_name("trees_peer.py"), arrays_path, str(depth)]
        output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    seconds, accuracy = map(float, output.split())
    return seconds, accuracy


def compare_with_fuzzytree(python: Path, rows: int, depths: list[int]) -> None:
    new = make_waveform(NEW_ROWS, seed=1)
    print(f"\n| waveform, {rows:,} rows | Depth limit | Seconds | Times as fast | Accuracy on new rows % |")
    print("|---|--:|--:|--:|--:|")
    for depth in depths:
        peer_seconds, accuracy = fit_peer(python, make_waveform(rows), new, depth)
        print(f"| fuzzytree | {depth} | {peer_seconds:.2f} | 1 | {100 * accuracy:.1f} |")
        for learner in TREES:
            tree, seconds = time_fit(learner, make_waveform, rows, max_conditions=depth)
            accuracy = tree.score(new.drop_columns("class"), new["class"].to_numpy())
            print(f"| {learner} | {depth} | {seconds:.3f} | {peer_seconds / seconds:.0f} | {100 * accuracy:.1f} |")


def report_scaling(learners: tuple[str, ...], sizes: list[int]) -> None:
    new = make_loans(NEW_ROWS, seed=1)
    print("\n| loans | Rows | Seconds | Times the first | Rules | AUC on new rows |\n|---|--:|--:|--:|--:|--:|")
    for learner in learners:
        fits = [time_fit(learner, make_loans, rows) for rows in sizes]
        for rows, (model, seconds) in zip(sizes, fits, strict=True):
            auc = roc_auc_score(new["class"].to_numpy(), model.predict_proba(new.drop_columns("class"))[:, 1])
            print(
                f"| {learner} | {rows:,} | {seconds:.2f} | {seconds / fits[0][1]:.1f} | {model.n_rules_} | {auc:.3f} |"
            )


def report_memory(rows: int) -> None:
    print(f"\n| neighborhood, {rows:,} rows | Fit seconds | Peak MB of `hedgerules train` |\n|---|--:|--:|")
    for name in GENERATORS:
        with tempfile.TemporaryDirectory() as directory:
            table = write_parts(name, rows, Path(directory, name))
            usage, metrics = measure_training(table, Path(directory, "out"), "learner=neighborhood", "engine=local")
        print(f"| {name} | {metrics['fit_seconds']:.1f} | {usage.driver / 2**20:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fuzzytree-python", type=Path, help="without it, that comparison is left out")
    parser.add_argument("--fuzzytree-rows", type=int, default=1_000)
    parser.add_argument("--depths", nargs="+", type=int, default=[3, 5])
    parser.add_argument("--tree-rows", nargs="+", type=int, default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--neighborhood-rows", nargs="+", type=int, default=[25_000, 50_000, 100_000, 1_000_000])
    parser.add_argument("--memory-rows", type=int, default=100_000)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    pa.set_cpu_count(1)
    if options.fuzzytree_python:
        compare_with_fuzzytree(options.fuzzytree_python, options.fuzzytree_rows, options.depths)
    report_scaling(TREES, options.tree_rows)
    report_scaling(("neighborhood",), options.neighborhood_rows)
    report_memory(options.memory_rows)


if __name__ == "__main__":
    main()
