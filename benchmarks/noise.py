"""What `hedge` learns from noise, and how often its 95% intervals hold."""

import argparse
import logging
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from threadpoolctl import threadpool_limits

from benchmarks.real import BINARY, REGRESSION, print_table, split_table
from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor

COPY_PREFIX = "shuffled "
REFERENCE_FACTOR = 50  # The true effects are those that the same words get on this many times the rows.
REFERENCE_MODELS = {
    "log_loss": partial(LogisticRegression, C=100, solver="newton-cholesky"),
    "squared_error": LinearRegression,
    "poisson": partial(PoissonRegressor, alpha=1e-8, solver="newton-cholesky"),
}


def split_target(table: pa.Table) -> tuple[Any, pa.Table, np.ndarray]:
    """Return the default estimator for the table, its inputs and its target."""
    if "class" in table.column_names:
        return HedgeRuleClassifier(), table.drop(["class"]), np.array(table["class"].to_pylist())
    return HedgeRuleRegressor(), table.drop(["target"]), table["target"].to_numpy()


def count_empty_fits(table: pa.Table, trial_count: int, rng: np.random.Generator) -> int:
    estimator, X, y = split_target(table)
    return sum(estimator.fit(X, rng.permutation(y)).n_rules_ == 0 for _ in range(trial_count))


def count_false_rules(table: pa.Table, rng: np.random.Generator) -> tuple[int, int]:
    """Add a shuffled copy of each column. Return the rules that use a copy, and all rules."""
    estimator, X, y = split_target(table)
    for name in X.column_names:
        X = X.append_column(COPY_PREFIX + name, X[name].take(rng.permutation(len(X))))
    rules = estimator.fit(X, y).model_.predictor.rules
    return sum(any(c.column.startswith(COPY_PREFIX) for c in rule.conditions) for rule in rules), len(rules)


def simulate_table(row_count: int, loss: str, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Draw smooth, stepped, categorical and interacting effects, beside two columns of noise."""
    numbers, groups = rng.normal(size=(6, row_count)), rng.integers(8, size=row_count)
    numbers[1] = 0.5 * numbers[0] + 0.87 * numbers[1]
    X = pd.DataFrame(numbers.T.round(2)).add_prefix("x").assign(group=np.array([*"ABCDEFGH"])[groups])
    scores = 0.5 * numbers[0] + 0.6 * np.tanh(2 * numbers[1]) + 0.25 * numbers[2] ** 2 + 0.7 * (numbers[3] > 0.5)
    scores += (
        np.array([0, 0, 0, 0.4, 0.4, -0.5, 0.8, 0.1])[groups] + 0.8 * (numbers[3] > 0.5) * (numbers[0] > 0.5) - 1.5
    )
    X.loc[rng.random(row_count) < 0.05, "x2"] = np.nan
    if loss == "log_loss":
        return X, rng.logistic(size=row_count) < scores
    return X, rng.poisson(np.exp(scores / 2)) if loss == "poisson" else scores + rng.standard_t(5, row_count)


def count_covered_effects(row_count: int, loss: str, rng: np.random.Generator) -> tuple[int, int]:
    """Return the intervals that hold the effect that their rule gets on many more rows, and all intervals.

    That refit is scikit-learn's, with every rule's weight free.
    """
    estimator = HedgeRuleClassifier() if loss == "log_loss" else HedgeRuleRegressor(loss=loss)
    base = estimator.fit(*simulate_table(row_count, loss, rng)).model_.predictor
    X, y = simulate_table(REFERENCE_FACTOR * row_count, loss, rng)
    refitted = REFERENCE_MODELS[loss]().fit(estimator.rule_firing(X), y).coef_.ravel()
    effects = np.array([base.get_effect(rule)[1] for rule in base.rules])
    return int(np.sum(np.abs(refitted - effects) <= 1.96 * np.array([rule.error for rule in base.rules]))), len(effects)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="a directory whose subdirectories hold NAME.parquet")
    parser.add_argument("--suites", nargs="+", choices=["noise", "intervals"], default=["noise", "intervals"])
    parser.add_argument("--trials", type=int, default=5, help="shuffles of each table, and simulations of each kind")
    options = parser.parse_args()
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    rng, rows = np.random.default_rng(0), {}
    for name in (*BINARY, *REGRESSION) if "noise" in options.suites else ():
        print(name, file=sys.stderr)
        train, _ = split_table(options.real, name)
        rows[name] = count_empty_fits(train, options.trials, rng), options.trials, *count_false_rules(train, rng)
    if rows:
        counts = pd.DataFrame(rows, index=["empty", "fits", "rules with a copy", "rules"]).T
        print_table("noise", pd.concat([counts, counts.sum().to_frame("total").T]))
    if "intervals" in options.suites:
        covered = {
            (loss, row_count): np.sum(
                [count_covered_effects(row_count, loss, rng) for _ in range(options.trials)], axis=0
            )
            for loss in REFERENCE_MODELS
            for row_count in (1_000, 4_000)
        }
        counts = pd.DataFrame(covered, index=["covered", "intervals"]).T
        print_table("intervals", counts)
        print(f"\n{counts['covered'].sum() / counts['intervals'].sum():.1%} of all intervals hold.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
