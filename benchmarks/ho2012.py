"""Tables 6.3 to 6.6 of Ho et al. (2012), rerun with the settings of `experiment=ho2012` and the paper's rule limits.

"All rows" is the paper's protocol: words and rules are tuned on the rows that are then scored, so it is no estimate
of accuracy on new rows. "Held out" is ten-fold cross-validation with every stage inside the folds.
"""

import argparse
import logging
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from benchmarks.tables import load_folds
from fuzzy_core import OPHASGERDClassifier, SGERDClassifier

EXPERIMENT = Path(__file__).parents[1] / "conf" / "experiment" / "ho2012.yaml"
SMALL_BUDGET = {"population": 30, "generations": 20, "selection_population": 100, "selection_generations": 100}
PUBLISHED_SGERD: dict[str, Any] = {"scaling": "minmax", "favour_rare_classes": False, "offer": "fittest"}
CRITERIA: dict[str, Any] = {"3.2": "difference", "3.3": "subspace", "3.4": "learned_subspace"}
METADATA_COLUMN_COUNTS = {"vowel": 3}  # Its first columns give the original split, the speaker and the speaker's sex.

# By criterion: the limit on rules (table 6.2), then the accuracy in per cent of OPHA-SGERD and of SGERD.
PAPER_RESULTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "wisconsin": {"3.2": (6, 96.42, 96.29), "3.3": (5, 96.42, 97.02), "3.4": (5, 96.42)},
    "glass": {"3.2": (12, 68.22, 62.90), "3.3": (12, 73.36, 63.38), "3.4": (12, 73.83)},
    "iris": {"3.2": (5, 96.67, 96.93), "3.3": (5, 97.33, 96.40), "3.4": (5, 97.33)},
    "pima": {"3.2": (7, 77.34, 74.64), "3.3": (8, 76.95, 73.08), "3.4": (8, 77.34)},
    "sonar": {"3.2": (6, 82.21, 77.20), "3.3": (6, 79.81, 75.20), "3.4": (6, 78.85)},
    "wine": {"3.2": (8, 96.07, 95.52), "3.3": (7, 96.63, 96.19), "3.4": (7, 97.19)},
    "vowel": {"3.2": (30, 51.72, 49.68), "3.3": (34, 55.25, 58.53), "3.4": (34, 57.37)},
    "yeast": {"3.2": (23, 53.77, 49.84), "3.3": (22, 54.18, 56.53), "3.4": (22, 55.73)},
}
Split = tuple[pa.Table, pa.Table]


def evaluate_splits(estimator: Any, splits: Iterable[Split]) -> np.ndarray:
    """Return the mean accuracy in per cent, rule count and rule length over `splits`."""
    results = []
    for train, test in splits:
        estimator.fit(train.drop(["class"]), train["class"])
        accuracy = estimator.score(test.drop(["class"]), test["class"].to_pylist())
        results.append((100 * accuracy, estimator.n_rules_, estimator.n_conditions_ / estimator.n_rules_))
    return np.mean(results, axis=0)


def reproduce_results(name: str, criterion: str, options: argparse.Namespace) -> dict[str, np.ndarray]:
    skipped = METADATA_COLUMN_COUNTS.get(name, 0)
    splits = [
        (train.drop(train.column_names[:skipped]), test.drop(test.column_names[:skipped]))
        for train, test in load_folds(options.data, name)
    ]
    all_rows, held_out = pa.concat_tables(splits[0]), list(islice(splits, options.folds))
    limit, published, *baseline = PAPER_RESULTS[name][criterion]
    settings = yaml.safe_load(EXPERIMENT.read_text())["learner"] | ({} if options.published_budget else SMALL_BUDGET)
    opha = OPHASGERDClassifier(**settings | {"criterion": CRITERIA[criterion], "max_rules": limit})
    row = {
        "OPHA-SGERD, paper": np.array([published]),
        "OPHA-SGERD, all rows": evaluate_splits(opha, [(all_rows, all_rows)]),
    }
    if held_out:
        row["OPHA-SGERD, held out"] = evaluate_splits(opha, held_out)
    if held_out and baseline:
        row["SGERD, paper"] = np.array(baseline)
        row["SGERD, held out"] = evaluate_splits(
            SGERDClassifier(criterion=CRITERIA[criterion], **PUBLISHED_SGERD), held_out
        )
    return row


def format_row(name: str, cells: Iterable[np.ndarray]) -> str:
    texts = (f"{cell[0]:.2f}" + (f" ({cell[1]:.1f}, {cell[2]:.2f})" if len(cell) > 1 else "") for cell in cells)
    return f"| {name} | {' | '.join(texts)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of NAME.csv and folds/NAME.txt")
    parser.add_argument("--sets", nargs="+", choices=PAPER_RESULTS, default=list(PAPER_RESULTS))
    parser.add_argument("--criteria", nargs="+", choices=CRITERIA, default=list(CRITERIA))
    parser.add_argument("--folds", type=int, default=10, help="how many of the ten folds to run; 0 for none")
    parser.add_argument("--published-budget", action="store_true", help=f"minutes a fit, in place of {SMALL_BUDGET}")
    options = parser.parse_args()
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    for criterion in options.criteria:
        print(f"\nCriterion {criterion}: accuracy % (rules, mean length)\n")
        rows: list[dict[str, np.ndarray]] = []
        for name in options.sets:
            rows.append(reproduce_results(name, criterion, options))
            if len(rows) == 1:
                print(f"| Data | {' | '.join(rows[0])} |\n|---|{'--:|' * len(rows[0])}")
            print(format_row(name, rows[-1].values()), flush=True)
        print(format_row("**Mean**", (np.mean([row[column] for row in rows], axis=0) for column in rows[0])))


if __name__ == "__main__":
    main()
