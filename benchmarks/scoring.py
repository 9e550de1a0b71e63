"""Scoring from Python, beside scikit-learn's decision tree: one row, and a long array."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from benchmarks.tables import make_waveform
from benchmarks.timing import measure_cpu_seconds
from fuzzy_core import ESTIMATORS, estimator_class


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--training-rows", type=int, default=5_000)
    parser.add_argument("--learners", nargs="+", default=list(ESTIMATORS), choices=ESTIMATORS)
    options = parser.parse_args()
    training = make_waveform(options.training_rows).to_pandas()
    labels, frame = training.pop("class"), make_waveform(options.rows, seed=1).to_pandas().drop(columns="class")
    array = np.ascontiguousarray(frame, np.float64)
    print("| Model | Rules | One row, array (us) | One row, frame (us) | Array (ns a row) | Frame (ns a row) |")
    print("|---|--:|--:|--:|--:|--:|")
    factories: dict[str, Callable[[], Any]] = {name: estimator_class(name) for name in options.learners}
    peers: dict[str, Callable[[], Any]] = {"decision tree": partial(DecisionTreeClassifier, random_state=0)}
    for name, factory in (peers | factories).items():
        on_array, on_frame = factory().fit(training.to_numpy(), labels), factory().fit(training, labels)
        cases = ((on_array, array), (on_frame, frame))
        single_row_us = [1e6 * measure_cpu_seconds(partial(model.predict, X[:1]), 7, 200) for model, X in cases]
        batch_ns = [1e9 * measure_cpu_seconds(partial(model.predict, X), 7) / len(X) for model, X in cases]
        rules = on_array.n_rules_ if name in factories else on_array.get_n_leaves()
        print(
            f"| {name} | {rules} | {' | '.join(f'{value:,.0f}' for value in (*single_row_us, *batch_ns))} |", flush=True
        )


if __name__ == "__main__":
    main()
