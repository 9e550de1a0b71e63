"""A small table with special characters in its names and every column type, and a cached fit of each learner."""

import copy
from functools import cache

import numpy as np
import pandas as pd

from fuzzy_core import ESTIMATORS, estimator_class

INCOME_COLUMN = 'net "income"; --\n(k€)'
HOUSING_COLUMN = "<b>home</b> | $x_1$"
HOUSING_CATEGORIES = ["own, mortgaged", "O'Neil's'); DROP TABLE t; --", "Thuê [nhà]*"]
BAD_LABEL, GOOD_LABEL = "bad's", "good"
RULE_BASE_LEARNERS = [learner for learner in ESTIMATORS if learner != "neighborhood"]


def make_edge_case_table(rows, seed=0):
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 2000, rows)
    X = pd.DataFrame(
        {
            INCOME_COLUMN: np.where(rng.random(rows) < 0.1, np.nan, rng.normal(0, 20, rows).round(2)),
            "debt": rng.integers(0, 11, rows),
            "select": pd.Timestamp("2018-01-01") + pd.to_timedelta(days, "D"),
            HOUSING_COLUMN: rng.choice(HOUSING_CATEGORIES, rows),
            "flag": rng.random(rows) < 0.3,
        }
    )
    risk = (-X[INCOME_COLUMN] / 12).fillna(2.5) + 0.5 * (X["debt"] - 6) + (days - 1000) / 450
    risk += (
        2.5 * (X[HOUSING_COLUMN] == HOUSING_CATEGORIES[2])
        - 2 * (X[HOUSING_COLUMN] == HOUSING_CATEGORIES[1])
        + 2 * X["flag"]
        - 1.5
    )
    return X, pd.Series(np.where(rng.logistic(size=rows) < risk, BAD_LABEL, GOOD_LABEL), name="risk")


def make_minimal_estimator(learner, **settings):
    estimator = estimator_class(learner)()
    search_limits = {"generations": 0, "selection_generations": 10}
    return estimator.set_params(
        **{name: value for name, value in search_limits.items() if name in estimator.get_params()} | settings
    )


@cache
def _fit_cached(learner):
    return make_minimal_estimator(learner).fit(*make_edge_case_table(800))


def get_fitted_estimator(learner):
    """Return a shallow copy of the cached fit of `learner`."""
    return copy.copy(_fit_cached(learner))


def apply_rules_file(directory, text, **options):
    """Write `text` to a rules file in `directory`, and return the `hedge` estimator edited by it."""
    (directory / "rules.yaml").write_text(text, encoding="utf-8")
    return get_fitted_estimator("hedge").edit_rules(directory / "rules.yaml", *make_edge_case_table(800), **options)
