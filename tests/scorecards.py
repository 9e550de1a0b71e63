"""Generated tables with known effects, and the parts of a `hedge` fit."""

import numpy as np
import pandas as pd

from fuzzy_core.learners.hedge.constraints import parse_constraints
from fuzzy_core.learners.hedge.params import HedgeSettings
from fuzzy_core.learners.hedge.table import BinnedTable
from fuzzy_core.learners.hedge.target import ClassResponse
from fuzzy_core.learners.hedge.task import Task
from fuzzy_core.learners.hedge.terms import TermSpace


def make_loans(row_count, seed=0, class_count=2):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "income": rng.lognormal(10.5, 0.7, row_count).round(2),
            "age": rng.integers(18, 85, row_count),
            "late": rng.poisson(0.5, row_count),
            "gain": np.where(rng.random(row_count) < 0.85, 0, rng.lognormal(8, 1, row_count).round()),
            "usage": np.where(rng.random(row_count) < 0.1, np.nan, rng.beta(1, 3, row_count)),
            "purpose": rng.choice(["car", "home", "study", "business", "travel", "debt"], row_count),
        }
    )
    risk = (
        -1.2 * (np.log(X["income"]) - 10.5)
        + 1.8 * (X["late"] >= 2)
        + 1.2 * X["purpose"].isin(["study", "business"])
        + 4 * X["usage"].fillna(0.3) * (X["age"] < 40)
        - (X["gain"] > 3000)
        + rng.logistic(size=row_count)
    )
    return X, np.searchsorted(np.quantile(risk, np.linspace(0.7, 1, class_count)[:-1]), risk)


def make_task(data, **settings):
    response, settings = ClassResponse.from_dataset(data), HedgeSettings(**settings)
    constraints = parse_constraints(data, response, settings, None)
    table = BinnedTable.from_dataset(data, constraints.grids, response, 1)
    return Task(
        table,
        table,
        TermSpace(constraints.grids, table.marginals.weights),
        constraints,
        settings,
        100,
        len(data.features),
    )
