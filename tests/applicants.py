"""Generated loan applicants, and the models of by_hand.py with their statistics computed on those rows."""

from functools import cache

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fuzzy_core import estimator_class
from fuzzy_core.editing.reader import RuleEdit
from fuzzy_core.editing.refit import refit_edited_rules
from tests.by_hand import make_classification_model, make_regression_model

PREMISES = (
    [["late", "is at least", [0, 4]], ["age", "is not", "low"]],
    [["late", "is at least", 2]],
    [["age", "is", "low"], ["purpose", "is", ["study", "business"]], ["score", "is at most", [640, 500]]],
    [["grade", "is at most", "B"], ["score", "is not", -7]],
    [["age", "is at least", "slightly high"], ["age", "is not", "very high"], ["late", "is", 0]],
    [["score", "is at least", 700]],
    [["age", "is missing"]],
    [["age", "is", "medium"]],
)
ODDS_FACTORS = (3.0, 2.5, 3.4, 2.2, 1.9, 4.0, 1.7, 1.3)
FAVORS_REPAYMENT = (False, False, False, True, True, True, False, True)


def make_applicants(rows, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 91, rows).astype(float)
    score = (300 + 5.5 * (age + rng.integers(-18, 11, rows))).round()  # Correlated with age.
    return pd.DataFrame(
        {
            "late": rng.poisson(0.9, rows),
            "age": np.where(rng.random(rows) < 0.08, np.nan, age),
            "score": np.where(rng.random(rows) < 0.1, rng.choice([-8.0, -7.0], rows), score),
            "purpose": rng.choice(
                ["business", "car", "study", "tv, radio", "boat"], rows, p=[0.3, 0.3, 0.2, 0.19, 0.01]
            ),
            "grade": rng.choice(list("ABCDE"), rows),
        },
        index=np.arange(rows) * 3 + 10,
    )


def make_counted_estimator(model, X, weights=None):
    """Wrap `model` in an estimator, with rule statistics computed on `X` and rule weights unchanged."""
    model = replace(model, settings=model.settings | {"class_weight": None})
    estimator = estimator_class(model.learner)().adopt(model)
    y = np.resize(model.classes, len(X)) if model.classes else np.arange(len(X)) + 1.0
    return estimator.adopt(
        refit_edited_rules(RuleEdit(model, []), *estimator._build_labeled_shards(X, y, weights), refit=False).model
    )


@cache
def _make_manual_model(kind):
    if kind == "two":
        return make_classification_model(
            *zip(PREMISES, map(int, FAVORS_REPAYMENT), ODDS_FACTORS, strict=True), baseline=(0.3, 0.7)
        )
    if kind == "three":
        rules = zip(PREMISES, (0, 0, 1, 2, 1, 2, 0, 1), ODDS_FACTORS, strict=True)
        return make_classification_model(
            *rules, prior=(0.2, 0.3, 0.5), baseline=(0.3, 0.4, 0.3), classes=("bad", "fair", "good")
        )
    effects = np.log(ODDS_FACTORS) * np.where(FAVORS_REPAYMENT, -1, 1) * (1 if kind == "poisson" else 10_000)
    rules = zip(PREMISES, effects.tolist(), ODDS_FACTORS, strict=True)
    return make_regression_model(*rules, loss=kind, baseline=0.5 if kind == "poisson" else 200_000.0)


def make_manual_estimator(kind, weights=None):
    """Build a classifier (`kind` is "two" or "three" classes) or a regressor ("squared_error" or "poisson")."""
    return make_counted_estimator(_make_manual_model(kind), make_applicants(300), weights)
