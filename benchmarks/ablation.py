"""What each constant of `hedge` is worth: the change on validation rows when it is switched off or changed a lot."""

import argparse
import logging
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from threadpoolctl import threadpool_limits

from benchmarks.contenders import run_trial
from benchmarks.noise import count_false_rules
from benchmarks.real import print_table, run_regression_trial, split_table
from fuzzy_core.learners.hedge.params import TUNING, Tuning

TABLES = ["bank_marketing", "electricity", "lending_club", "telco_churn", "ames", "bike_sharing", "california_housing"]
NOISE_TABLES = ["lending_club", "telco_churn"]
# A constant that is not listed is set to 0.
ALTERNATIVES = {
    "grid_points": 12,
    "mu_little": 0.3,
    "column_tests": 1,
    "first_discovery_share": 1,
    "pair_tests": 1,
    "cell_tests": 1,
    "lines_per_table": 1000,
    "departure_per_weight": 1e-9,
    "max_cosine_similarity": 2,
    "ridge_factor": 0.1,
    "main_effect_rounds": 1,
    "interaction_rounds": 1,
    "words_per_round": 1,
    "parent_count": 10,
    "interaction_count": 15,
    "hessian_rows": 1_000,
    "overshoot": 1,
    "sample_rows": 2_000,
}


def measure_tables(parts: dict[str, tuple[pa.Table, pa.Table]]) -> pd.DataFrame:
    """Return each table's loss, lines and seconds, and its rules on shuffled copies of its columns."""
    rows = {}
    for name, (train, test) in parts.items():
        is_regression = "target" in train.column_names
        figures = (
            run_regression_trial("hedge_regressor", train, test) if is_regression else run_trial("hedge", train, test)
        )
        loss = 1 - figures["R2"] if is_regression else figures["log-loss"]
        false_count = count_false_rules(train, np.random.default_rng(0))[0] if name in NOISE_TABLES else 0
        rows[name] = loss, figures["lines"], figures["seconds"], false_count
    return pd.DataFrame(rows, index=["loss", "lines", "seconds", "false rules"]).T


def main() -> None:
    names = [field.name for field in fields(Tuning)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="a directory whose subdirectories hold NAME.parquet")
    parser.add_argument("--constants", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    parts = {name: split_table(options.real, name, validation=True) for name in TABLES}
    measure_tables({name: parts[name] for name in NOISE_TABLES})  # Loads the kernels.
    default, rows = measure_tables(parts), {}
    for name in options.constants:
        value, alternative = getattr(TUNING, name), ALTERNATIVES.get(name, 0)
        setattr(TUNING, name, alternative)
        changed = measure_tables(parts)
        setattr(TUNING, name, value)
        percentages = (100 * (changed / default - 1)).mean()[["loss", "lines", "seconds"]].add_suffix(" %")
        rows[name] = {
            "default": value,
            "tried": alternative,
            **percentages,
            "false rules": changed["false rules"].sum(),
        }
    print_table(
        f"With the defaults, {default['false rules'].sum():.0f} rules use a shuffled copy.",
        pd.DataFrame(rows).T.astype(float),
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
