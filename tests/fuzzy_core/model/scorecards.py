"""A scorecard with explicit rules and means, and a generated table to fit others on."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import InferenceConfig, Line, MainEffect, PairTable, Rule, RuleBase

POINT = math.log(2) / 20  # In log-odds, on the default scale.
LOW, MEDIUM, HIGH = (Condition("age", "is", name) for name in ("low", "medium", "high"))
OWN, RENT = (Condition("home", "is", name) for name in ("own", "rent"))
ROWS = pa.table(
    {
        "age": [40, 20, 30, 25, 50, 90, None, 40, 40],
        "home": ["own", "own", "own", "rent", "rent", "rent", "own", "boat", None],
    }
)
# The start, and then the rounded parts: age, home, the pair table and the interaction.
EXPECTED_POINTS = [
    600,
    600 - 25,
    600 - 12,
    600 - 19 - 30 + 0 - 5,
    600 + 6 - 30 + 2 - 0,
    600 + 11 - 30 + 3 - 0,
    600 - 2,
    600 - 12,
    600 - 12,
]
EXPECTED_COVERED = [True] * 6 + [False] * 3


def make_scorecard(**settings):
    """Build a model of the classes "bad" and "good", whose weights are up to 0.3 points from whole points."""

    def make_rule(kind, conditions, points, *means):
        return Rule(conditions, int(points > 0), abs(points) * POINT, share=0.1, rate=0.5, means=means, kind=kind)

    base = RuleBase(
        rules=(
            make_rule("main_effect", (LOW,), -25.2, 0.2),
            make_rule("main_effect", (HIGH,), 10.7, 0.3),
            make_rule("main_effect", (RENT,), -30.0, 0.4),
            make_rule("pair_table", (HIGH, RENT), 3.0, 0.3, 0.4, 0.12),
            make_rule("interaction", (RENT, LOW), -7.0, 0.2, 0.4, 0.08),
        ),
        words={
            "age": (Word("low", falls=(20, 40)), Word("medium", (20, 40), (40, 60)), Word("high", rises=(40, 60))),
            "home": (Word("own", categories=("own",)), Word("rent", categories=("rent",))),
        },
        curve="linear",
        inference=InferenceConfig(from_prior=True),
        prior=(0.1, 0.9),
        baseline=(0.0, math.log(50)),
        main_effects=(
            MainEffect("age", (Line(LOW), Line(MEDIUM), Line(HIGH)), 1),
            MainEffect("home", (Line(OWN), Line(RENT)), 0),
        ),
        pair_tables=(PairTable((Condition("age", "is at most", "medium"), HIGH), (OWN, RENT)),),
        neutral_unknowns=True,
    )
    columns = (Column("age", "number", 18, 90), Column("home", "category", categories=("own", "rent")))
    return Model("hedge", settings, "status", ("bad", "good"), columns, base)


def make_table(row_count=3000):
    """Return inputs, of which only "debt" has blanks, and a raw score that depends on all of them."""
    rng = np.random.default_rng(0)
    age, debt = rng.uniform(18, 80, row_count).round(), rng.uniform(0, 10, row_count).round(1)
    home = rng.choice(["own", "rent", "family"], row_count, p=[0.5, 0.3, 0.2])
    debt[rng.random(row_count) < 0.1] = np.nan
    scores = (45 - age) / 20 + 1.5 * (home == "rent") + np.nan_to_num(debt - 5, nan=4) / 3
    return pd.DataFrame({"age": age, "debt": debt, "home": home}), scores


def make_targets(scores):
    """Return a target for each kind of model, by name."""
    rng = np.random.default_rng(1)
    noisy = scores + rng.logistic(size=len(scores))
    return {
        "binary": np.where(noisy > 2, "bad", "good"),
        "multiclass": np.digitize(noisy, [-0.5, 2]),
        "poisson": rng.poisson(np.exp(scores / 3)),
    }
