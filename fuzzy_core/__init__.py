"""Interpretable fuzzy rule models and their scikit-learn estimators.

Estimators are imported on first use, so that scoring a file does not pay for importing scikit-learn.
"""

from __future__ import annotations  # Otherwise `inspect.signature` fails on the lazily imported types.

import os
from importlib import import_module
from typing import TYPE_CHECKING

from fuzzy_core.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from fuzzy_core.estimators.classifier import RuleClassifier
    from fuzzy_core.estimators.regressor import RuleRegressor
    from fuzzy_core.learners.chi import ChiClassifier
    from fuzzy_core.learners.hedge.estimator import HedgeRuleClassifier, HedgeRuleRegressor
    from fuzzy_core.learners.ifrg.estimator import IFRGClassifier
    from fuzzy_core.learners.neighborhood.estimator import NeighborhoodRoughClassifier
    from fuzzy_core.learners.sgerd.estimator import OPHASGERDClassifier, SGERDClassifier
    from fuzzy_core.learners.trees.estimator import FuzzyRoughTreeClassifier, PythagoreanTreeClassifier

# Each learner's module under `learners`, and its estimator class.
ESTIMATORS = {  # Classifiers.
    "hedge": ("hedge.estimator", "HedgeRuleClassifier"),
    "ifrg": ("ifrg.estimator", "IFRGClassifier"),
    "opha_sgerd": ("sgerd.estimator", "OPHASGERDClassifier"),
    "sgerd": ("sgerd.estimator", "SGERDClassifier"),
    "chi": ("chi", "ChiClassifier"),
    "rough_tree": ("trees.estimator", "FuzzyRoughTreeClassifier"),
    "pythagorean_tree": ("trees.estimator", "PythagoreanTreeClassifier"),
    "neighborhood": ("neighborhood.estimator", "NeighborhoodRoughClassifier"),
}
REGRESSORS = {"hedge_regressor": ("hedge.estimator", "HedgeRuleRegressor")}
LEARNERS = ESTIMATORS | REGRESSORS
__all__ = [
    "ChiClassifier",
    "FuzzyRoughTreeClassifier",
    "HedgeRuleClassifier",
    "HedgeRuleRegressor",
    "IFRGClassifier",
    "NeighborhoodRoughClassifier",
    "OPHASGERDClassifier",
    "PythagoreanTreeClassifier",
    "SGERDClassifier",
    "estimator_class",
    "load",
]


def estimator_class(learner: str) -> type[RuleClassifier | RuleRegressor]:
    """Return the estimator class of the learner named `learner`."""
    if learner not in LEARNERS:
        return _get_external_estimator_class(learner)
    module, name = LEARNERS[learner]
    return getattr(import_module(f"fuzzy_core.learners.{module}"), name)


def _get_external_estimator_class(learner: str) -> type[RuleClassifier | RuleRegressor]:
    """Look up a third-party estimator. It must already be imported, because a model file never triggers an import."""
    from fuzzy_core.estimators.base import LEARNER_REGISTRY

    if learner not in LEARNER_REGISTRY:
        hint = format_suggestion(learner, LEARNERS)
        raise InputError(
            f"There is no learner {learner!r}.{hint} If another package has it, import its estimator first."
        )
    return LEARNER_REGISTRY[learner]


def load(path: str | os.PathLike[str]) -> RuleClassifier | RuleRegressor:
    """Load the fitted estimator from the model file at `path`."""
    from fuzzy_core.model.serialization import read_model

    model = read_model(path)
    return estimator_class(model.learner)(**model.settings).adopt(model)


def __dir__() -> list[str]:
    """Include the lazily imported estimators, for tab completion."""
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> type:
        for learner, (_, estimator) in LEARNERS.items():
            if estimator == name:
                return estimator_class(learner)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
