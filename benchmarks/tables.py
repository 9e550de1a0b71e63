"""The tables that benchmarks run on: public ones from a data directory, and generated ones of any size."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

SMALL_DATASETS = """appendicitis australian bands bupa cleveland dermatology glass haberman hayes-roth heart hepatitis
ionosphere iris mammographic newthyroid pima saheart sonar tae vehicle wdbc wine wisconsin""".split()  # noqa: SIM905
LARGE_DATASETS = ["german", "magic", "penbased", "satimage", "segment", "vowel", "yeast"]
ROWS_PER_PART = 500_000
ROWS_PER_GROUP = 125_000


def load_folds(data_directory: Path, name: str) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yield the training and test rows of each fixed fold. The class is the last column, `class`."""
    table = pyarrow.csv.read_csv(Path(data_directory) / f"{name}.csv")
    fold_indices = np.loadtxt(Path(data_directory) / "folds" / f"{name}.txt", dtype=int)
    for fold in np.unique(fold_indices):
        yield table.filter(fold_indices != fold), table.filter(fold_indices == fold)


def make_waveform(rows: int, seed: int = 0, first: int = 0) -> pa.Table:
    """Generate Breiman et al.'s (1984) waveform: two of three triangular waves per class, with unit noise."""
    rng = np.random.default_rng([seed, first])
    labels, blend = rng.integers(0, 3, rows), rng.random(rows)
    one_peak, other_peak = np.array([11, 11, 15])[labels], np.array([15, 7, 7])[labels]
    columns = {}
    for point in range(1, 22):
        one, other = (np.clip(6 - np.abs(point - peak), 0, None) for peak in (one_peak, other_peak))
        columns[f"x{point}"] = (other + blend * (one - other) + rng.standard_normal(rows)).astype(np.float32)
    return pa.table({**columns, "class": labels})


def make_loans(rows: int, seed: int = 0, first: int = 0) -> pa.Table:
    """Generate loan applications with skewed amounts, text, nulls, an identifier and a rare class."""
    rng = np.random.default_rng([seed, first])

    def draw_choice(*options: object) -> np.ndarray:
        return np.array(options)[rng.integers(0, len(options), rows)]

    columns = {
        "customer_id": np.char.add("C", np.arange(first, first + rows).astype(str)),
        "age": rng.integers(18, 80, rows),
        "income": np.round(np.exp(rng.normal(10.5, 0.6, rows))),
        "amount": np.round(np.exp(rng.normal(9, 1, rows)), 2),
        "months": draw_choice(12, 24, 36, 60),
        "arrears": rng.geometric(0.3, rows) * (rng.random(rows) >= 0.85),
        "card_usage": np.round(rng.beta(2, 3, rows), 3),
        "housing": draw_choice("rent", "own", "own, mortgaged"),
        "purpose": draw_choice("car", "home", "study", "business"),
        "region": draw_choice(*(f"R{index:02}" for index in range(40))),
    }
    undeclared = rng.random(rows) < 0.05
    log_odds = 1.1 * np.log1p(np.exp(1.5) * (columns["amount"] / columns["income"]) ** 2) - 4.2
    log_odds += np.where(columns["arrears"] > 1, 2.5 * columns["card_usage"], 0) + np.where(undeclared, 1.5, 0)
    log_odds += np.where((columns["age"] < 28) & (columns["housing"] == "rent"), 2.2, 0)
    log_odds += np.where((columns["purpose"] == "business") & (columns["months"] == 60), 1.8, 0)
    outcome = np.where(rng.logistic(size=rows) < log_odds, "default", "repaid")
    return pa.table({**columns, "income": pa.array(columns["income"], mask=undeclared), "class": outcome})


def make_assays(rows: int, seed: int = 0, columns: int = 2_000) -> pa.Table:
    """Generate a wide binary classification table with five informative columns."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((columns, rows)).round(3)
    a, b, c, d, e = values[np.linspace(0, columns - 1, 5, dtype=int)]
    log_odds = 2 * a - 1.5 * b + 3 * (c > 0.5) * (d < 0) + e**2 - 1.5
    outcome = np.where(rng.logistic(size=rows) < log_odds, "active", "inactive")
    return pa.table({**{f"a{index}": column for index, column in enumerate(values)}, "class": outcome})


def make_species(rows: int, seed: int = 0, classes: int = 200) -> pa.Table:
    """Generate a multiclass table with one Gaussian cluster per class in twelve dimensions."""
    rng = np.random.default_rng(seed)
    centres, labels = np.random.default_rng(classes).normal(0, 2, (classes, 12)), rng.integers(0, classes, rows)
    values = (centres[labels] + rng.standard_normal((rows, 12))).round(3)
    traits = {f"trait{index}": column for index, column in enumerate(values.T)}
    return pa.table({**traits, "class": np.char.add("S", labels.astype(str))})


def make_questionnaire(rows: int, seed: int = 0) -> pa.Table:
    """Generate 30 categorical columns of 2 to 500 skewed levels, and two numeric columns."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0)
    columns = {"age": rng.integers(18, 80, rows), "minutes": rng.gamma(3, 4, rows).round(1)}
    log_odds = (columns["age"] - 50) / 30
    for index, size in enumerate([2, 3, 5, 8, 20, 500] * 5):
        codes = (size * rng.random(rows) ** 2).astype(int)
        columns[f"q{index}"] = np.char.add("answer ", codes.astype(str))
        log_odds += effects.standard_normal(size)[codes] * (index < 6)
    return pa.table({**columns, "class": np.where(rng.logistic(size=rows) < log_odds, "yes", "no")})


GENERATORS = {"waveform": make_waveform, "loans": make_loans}


def write_parts(name: str, rows: int, directory: Path, seed: int = 0) -> Path:
    """Write a generated table as Parquet parts, one at a time."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for first in range(0, rows, ROWS_PER_PART):
        part = GENERATORS[name](min(ROWS_PER_PART, rows - first), seed, first)
        pyarrow.parquet.write_table(part, Path(directory) / f"{first:012}.parquet", row_group_size=ROWS_PER_GROUP)
    return Path(directory)
