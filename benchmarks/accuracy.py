"""Accuracy, size and fit time of any learners and peers, side by side, on public and generated tables."""

import argparse
import logging
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from benchmarks.contenders import run_trial
from benchmarks.tables import GENERATORS, LARGE_DATASETS, SMALL_DATASETS, load_folds, make_waveform

SUITES = {"small": SMALL_DATASETS, "larger": LARGE_DATASETS, "waveform": ["waveform"], "loans": ["loans"]}
HEDGE_MODELS = ["hedge", "hedge:generations=0"]
RULE_PEERS = ["ex-fuzzy", "deep-ferl", "figs", "rulefit"]
DEFAULT_MODELS = {
    "small": [*HEDGE_MODELS, "hedge:class_weight=balanced", "forest", "logistic", *RULE_PEERS],
    "larger": [*HEDGE_MODELS, "forest", "logistic", *RULE_PEERS],
    "waveform": [*HEDGE_MODELS, "lightgbm"],
    "loans": [*HEDGE_MODELS, "lightgbm"],
}
DIGITS = {"accuracy": 2, "balanced": 2, "log-loss": 4, "AUC": 4, "rules": 1, "conditions": 1, "lines": 1, "seconds": 3}


def iter_splits(options: argparse.Namespace, table: str) -> Iterator[tuple[pa.Table, pa.Table]]:
    if table in GENERATORS:
        return iter([(GENERATORS[table](options.rows), GENERATORS[table](200_000, seed=1))])
    return islice(load_folds(options.data, table), options.folds)


def evaluate_suite(options: argparse.Namespace, suite: str) -> pd.DataFrame:
    """Return the mean scores over folds, with one row per model and table."""
    models, rows = options.models or DEFAULT_MODELS[suite], []
    warm_up_table = make_waveform(300)
    for model in models:  # Loads the kernels, and the peers' libraries.
        run_trial(model, warm_up_table, warm_up_table)
    for table in SUITES[suite]:
        print(table, file=sys.stderr)
        for train, test in iter_splits(options, table):
            rows += [
                {"model": name, "table": table, **scores} for name in models if (scores := run_trial(name, train, test))
            ]
    return pd.DataFrame(rows).groupby(["model", "table"], sort=False, as_index=False).mean().assign(suite=suite)


def format_markdown(by_table: pd.DataFrame) -> str:
    by_model = by_table.groupby("model", sort=False)
    lines = [f"| model | tables | {' | '.join(DIGITS)} |", "|---|" + "--:|" * (len(DIGITS) + 1)]
    for model, means in by_model[list(DIGITS)].mean().iterrows():
        cells = ["" if pd.isna(means[name]) else f"{means[name]:.{digits}f}" for name, digits in DIGITS.items()]
        lines.append(f"| {model} | {by_model.size()[model]} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with NAME.csv and folds/NAME.txt for each public table")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--models", nargs="+", help="peers, learners, or learners with settings: ifrg:partition=k1")
    parser.add_argument("--folds", type=int, default=10, help="the number of folds to use")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the generated tables")
    parser.add_argument("--csv", type=Path, help="write each table's figures here, for benchmarks.plot")
    options = parser.parse_args()
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    results = []
    for suite in options.suites:
        results.append(evaluate_suite(options, suite))
        print(f"\n{suite}\n\n{format_markdown(results[-1])}", flush=True)
        if options.csv:
            pd.concat(results).round(DIGITS).to_csv(options.csv, index=False)


if __name__ == "__main__":
    main()
