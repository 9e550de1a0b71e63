"""Check SGERD's one-condition rules against the iris example of the KEEL software.

Give it KEEL's iris-10-1tra.dat, which this project does not ship. It exits with 1 if anything differs.
"""

import argparse
import re
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv

from fuzzy_core.dataset.dataset import Dataset, prepare_dataset
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.learners.sgerd.breeding import DEFAULT_THRESHOLD_BASE, BreedingEvaluator, BreedingParams
from fuzzy_core.learners.sgerd.estimator import create_fixed_triangles
from fuzzy_core.shards import LocalShards

EXPECTED = [
    ("petalWidth is low (1 of 3)", 59.50),
    ("petalWidth is medium (3 of 5)", 46.67),
    ("petalLength is high (4 of 5)", 40.18),
]
EXPECTED_CORRECT_COUNT = 131
TOLERANCE = 0.1  # Training rounds each membership to a 128th.


def read_keel(path: Path) -> Dataset:
    """Read the file's rows, scaled by the ranges in its header as KEEL does."""
    header, rows = path.read_text().split("@data")
    ranges = re.findall(r"@attribute (\w+) real \[(.+), (.+)\]", header)
    names = pyarrow.csv.ReadOptions(column_names=[*(name for name, _, _ in ranges), "class"])
    table = pyarrow.csv.read_csv(pa.py_buffer(rows.replace(" ", "").encode()), names)
    data = prepare_dataset(LocalShards([ArrowSource(table)]), ColumnRoles("class"), None, 0)
    pairs = zip(data.features, ranges, strict=True)
    features = tuple(msgspec.structs.replace(c, low=float(low), high=float(high)) for c, (_, low, high) in pairs)
    return replace(data, features=features, _binning_cache={})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    data = read_keel(parser.parse_args().file)
    binned, row_weight = data.bin_features(), data.class_weight_sums.sum() / data.row_count
    vocabulary, corners = create_fixed_triangles(binned.binning, "minmax")
    params = BreedingParams(
        "subspace", rules_per_class=1, max_conditions=1, class_costs=np.ones(len(data.classes)), seed=0
    )
    evaluator = BreedingEvaluator(binned, vocabulary, corners[None], np.array([DEFAULT_THRESHOLD_BASE]), params)
    best, correct_count = evaluator.breeder.evolve_population(), round(evaluator.count_hits().correct[0] / row_weight)
    agrees = correct_count == EXPECTED_CORRECT_COUNT
    print("| Class | Rule found | Fitness | Rule expected | Fitness |\n|---|---|--:|---|--:|")
    for label, (term,), fitness, expected in zip(data.classes, best.terms, best.fitness, EXPECTED, strict=True):
        rule = vocabulary.conditions[term].to_text()
        print(f"| {label} | {rule} | {fitness / row_weight:.2f} | {expected[0]} | {expected[1]:.2f} |")
        agrees &= rule == expected[0] and abs(fitness / row_weight - expected[1]) < TOLERANCE
    verdict = "Agrees" if agrees else "DIFFERS"
    print(f"\nCorrect on {correct_count} of {data.row_count} rows; expected {EXPECTED_CORRECT_COUNT}. {verdict}.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
