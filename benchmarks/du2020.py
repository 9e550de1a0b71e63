"""`experiment=du2020` at its published budget on ten folds of 17 tables, beside the published accuracy.

Each fold is one Ray task, which fits on the training rows and stores its result as a JSON file. A rerun skips the
stored folds. Only the column labelled optimistic is chosen on test rows.

The result tables of Du et al. (2020) were not available. The published figures are those of the closest method, HATRA,
in Pham et al. (2019), tables 5 and 8: means over three runs of ten folds, which are not our folds.
"""

import argparse
import json
import logging
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import yaml

from benchmarks.tables import load_folds
from fuzzy_core import IFRGClassifier
from pipeline.distributed.connection import open_ray_session

EXPERIMENT = Path(__file__).parents[1] / "conf" / "experiment" / "du2020.yaml"
FOLD_COUNT = 10
WARM_UP_SETTINGS: dict[str, Any] = {
    "population": 2,
    "generations": 2,
    "selection_population": 2,
    "selection_generations": 2,
    "pool_rules_per_class": 20,
}
HEADINGS = (
    "Folds",
    "Published %",
    "Chosen on training rows %",
    "Rules",
    "Best on test fold % (optimistic)",
    "Rules",
    "Training %",
    "CPU s a fit",
)


def evaluate_fold(train: pa.Table, test: pa.Table, settings: dict[str, Any]) -> dict[str, Any]:
    """Fit on `train`, and return the CPU time and the scores of the chosen model and of each model on the front."""
    logging.getLogger("hedgerules").setLevel(logging.ERROR)
    inputs, labels = train.drop(["class"]), train["class"]
    IFRGClassifier(**settings | WARM_UP_SETTINGS).fit(inputs, labels)  # Loads the kernels.
    start_time = time.process_time()
    estimator = IFRGClassifier(**settings).fit(inputs, labels)
    cpu_seconds = time.process_time() - start_time
    scores = []
    for model in [estimator.model_, *(point.model for point in estimator.front_)]:
        estimator.adopt(model)
        accuracies = {
            name: estimator.score(rows.drop(["class"]), rows["class"].to_pylist())
            for name, rows in (("train", train), ("test", test))
        }
        scores.append(accuracies | {"rules": model.n_rules, "conditions": model.n_conditions})
    searches = {log.stage: {"fitness": log.fitness, "evaluations": log.evaluations} for log in estimator.searches_}
    return {
        "settings": settings,
        "cpu_seconds": cpu_seconds,
        "chosen": scores[0],
        "front": scores[1:],
        "searches": searches,
    }


def get_result_path(output_directory: Path, name: str, fold: int) -> Path:
    return output_directory / f"{name}-{fold}.json"


def run_missing_folds(names: list[str], options: argparse.Namespace) -> None:
    """Evaluate the folds that have no stored result, one at a time."""
    settings = yaml.safe_load(EXPERIMENT.read_text())["learner"]
    settings |= {key: yaml.safe_load(value) for key, value in (item.split("=", 1) for item in options.set)}
    for path in options.output.glob("*.json"):
        if json.loads(path.read_text())["settings"] != settings:
            raise SystemExit(f"{path} was computed with other settings. Use another output directory.")
    options.output.mkdir(parents=True, exist_ok=True)
    with open_ray_session(None):
        import ray

        task = ray.remote(evaluate_fold)
        for name in names:
            for fold, (train, test) in enumerate(islice(load_folds(options.data, name), options.folds)):
                path = get_result_path(options.output, name, fold)
                if not path.exists():
                    temporary_path = path.with_suffix(".tmp")
                    temporary_path.write_text(json.dumps(ray.get(task.remote(train, test, settings))))
                    temporary_path.replace(path)


def summarize_fold(path: Path) -> list[float]:
    """Return a stored fold's values for the columns after "Published %". The smaller model wins a tie on test rows."""
    result = json.loads(path.read_text())
    chosen = result["chosen"]
    best = max(result["front"], key=lambda scores: (scores["test"], -scores["conditions"]))
    return [
        100 * chosen["test"],
        chosen["rules"],
        100 * best["test"],
        best["rules"],
        100 * chosen["train"],
        result["cpu_seconds"],
    ]


def print_results(published: dict[str, float], options: argparse.Namespace) -> None:
    rows = {}
    for name, accuracy in sorted(published.items()):
        paths = [get_result_path(options.output, name, fold) for fold in range(options.folds)]
        if folds := [summarize_fold(path) for path in paths if path.exists()]:
            rows[name] = [len(folds), accuracy, *np.mean(folds, axis=0)]
    if rows:
        rows["**Mean**"] = list(np.mean(list(rows.values()), axis=0))
    print(f"| Table | {' | '.join(HEADINGS)} |\n|---|{'--:|' * len(HEADINGS)}")
    for name, (fold_count, *values) in rows.items():
        print(f"| {name} | {fold_count:.3g} | {' | '.join(f'{value:.1f}' for value in values)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of NAME.csv, folds/ and baselines/published_17.csv")
    parser.add_argument("output", type=Path, help="the directory of the stored results")
    parser.add_argument("--sets", nargs="+", help="by default all 17")
    parser.add_argument("--folds", type=int, choices=range(1, FOLD_COUNT + 1), default=FOLD_COUNT)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="override settings of `ifrg`")
    parser.add_argument("--report", action="store_true", help="print the stored results without fitting")
    options = parser.parse_args()
    sets = pyarrow.csv.read_csv(options.data / "baselines" / "published_17.csv").to_pylist()
    sets.sort(key=lambda row: (row["p"], row["n"]))  # The time of a fit grows mostly with the column count.
    published = {row["dataset"]: row["HATRA_acc"] for row in sets}
    if unknown := set(options.sets or ()) - set(published):
        parser.error(f"--sets takes names from {sorted(published)}, got {sorted(unknown)}")
    published = {name: published[name] for name in options.sets or published}
    if not options.report:
        run_missing_folds(list(published), options)
    print_results(published, options)


if __name__ == "__main__":
    main()
