"""Whole points of an additive two-class model, computed as a reader of the printed card computes them."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from fuzzy_core.errors import InputError
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RuleBase

ROUNDING_OFFSET = 0.500001  # A half rounds up, even if floating-point error leaves it slightly short.


class PointsScale(NamedTuple):
    """At `base_points`, the odds against the adverse class are `base_odds`. They double every `points_to_double`."""

    base_points: float = 600
    base_odds: float = 50
    points_to_double: float = 20


def has_points(model: Model) -> bool:
    return len(model.classes) == 2 and isinstance(model.predictor, RuleBase) and model.predictor.is_additive


def round_points(points: Any) -> Any:
    """Round a number or an array to int64, with halves up."""
    return np.floor(np.add(points, ROUNDING_OFFSET)).astype(np.int64)


class PointsCard:
    """A row's total is `start_points` plus its `parts`: each main effect, pair table and interaction rule.

    A part is the sum of its rules' whole points times their firing, rounded. Every addend of the total is therefore
    an integer that can be worked out from one printed table.
    """

    def __init__(self, model: Model) -> None:
        base, scorer = model.predictor, model.scorer
        if len(model.classes) != 2:
            target = "a number" if model.is_regression else f"{len(model.classes)} classes"
            raise InputError(f"Points need a model of two classes, and this one predicts {target}.")
        if not has_points(model):
            raise InputError(
                f"Points need rules whose effects add up, and those of a {model.learner} model do not. "
                "Train the learner hedge."
            )
        assert isinstance(base, RuleBase) and isinstance(scorer, RuleScorer)
        self._base, self._scorer = base, scorer
        settings = {name: model.settings.get(name) for name in PointsScale._fields}
        self.scale = PointsScale(**{name: value for name, value in settings.items() if value is not None})
        self.adverse_label = int(base.prior[1] <= base.prior[0]) if base.rarer_label is None else base.rarer_label
        factor = self.scale.points_to_double / math.log(2)
        self._slope = -factor if self.adverse_label else factor
        even_points = self.scale.base_points - factor * math.log(self.scale.base_odds)
        self.start_points = int(round_points(even_points + self._slope * base.get_baselines()[0]))
        effects = [base.inference.sharpness * base.get_effect(rule)[1] for rule in base.rules]
        self.rule_points: np.ndarray = self.to_points(np.array(effects))
        parts: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for index, rule in enumerate(base.rules):
            columns = [condition.column for condition in rule.conditions]
            parts[rule.kind, *([index] if rule.kind == "interaction" else columns)].append(index)
        self._parts = dict(parts)
        self.parts = list(parts.values())  # Each part's rule indices.

    def to_points(self, effect: Any) -> Any:
        """Convert an effect on the log-odds of the second class, or an array of them, to whole points."""
        return round_points(self._slope * effect)

    def get_unknown_points(self, column: str) -> int:
        """Return the points of the main effect of `column` for a value of a kind that training never saw."""
        degrees = self._scorer.neutral_degrees
        rules = self._parts.get(("main_effect", column), ())
        addends = (self.rule_points[index] * degrees.get(self._base.rules[index].conditions[0], 0) for index in rules)
        return int(round_points(sum(addends)))

    def compute_totals(self, values: np.ndarray) -> np.ndarray:
        """Return each row's total as int64, given the encoded `values` [column, row]."""
        totals = np.full(values.shape[1], self.start_points, np.int64)
        for rows, degrees in self._scorer.iter_degree_blocks(values, min_rows=1024):
            points = self._scorer.compute_firing(degrees) * self.rule_points[:, None]
            for part in self.parts:
                totals[rows] += round_points(points[part].sum(axis=0))
        return totals
