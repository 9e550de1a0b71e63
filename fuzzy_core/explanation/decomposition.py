"""Decompose one row's prediction into fired rules, column contributions and counterfactuals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.columns import get_column_array, to_float_array
from fuzzy_core.dataset.targets import Label, format_label
from fuzzy_core.explanation.counterfactuals import Counterfactual, find_counterfactuals
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import ClassificationOutput, Model, RegressionOutput, count_anomalies
from fuzzy_core.model.neighborhoods import NeighborhoodScorer
from fuzzy_core.model.rule_base import Grade, RuleBase


class ConditionDegree(NamedTuple):
    """The membership degree of a row's value in one condition."""

    condition: Condition
    value: str
    degree: float


class FiredRule(NamedTuple):
    number: int  # The 1-based number in the printed rules.
    sentence: str
    weight: float
    firing: float
    evidence: tuple[ConditionDegree, ...]
    adds: dict[Label, float]  # By class. Empty for a rule that loses under single-winner inference.


class ColumnContribution(NamedTuple):
    """A column's term in -d^2 / 2, where d is the Mahalanobis distance to each class."""

    column: str
    value: str
    adds: dict[Label, float]


def find_fired_rules(
    base: RuleBase, scorer: RuleScorer, values: np.ndarray, cells: Mapping[str, str], formatter: ModelFormatter
) -> list[FiredRule]:
    """Return the rules that fire for one row's `values`, in descending order of absolute contribution."""
    degrees = scorer.condition_arrays.compute_degrees(np.ascontiguousarray(values[:, None]))
    firing = scorer.compute_firing(degrees)[:, 0]
    votes = effective_votes = firing[:, None] * scorer.votes
    if base.inference.combine == "max" and base.rules:
        effective_votes = np.maximum(votes, 0) * (np.arange(len(votes))[:, None] == votes.argmax(axis=0))
    outputs = formatter.model.classes or (formatter.model.target,)
    fired = []
    for index in sorted(np.flatnonzero(votes.any(axis=1)).tolist(), key=lambda i: -np.abs(effective_votes[i]).sum()):
        rule = base.rules[index]
        # `terms` is padded, so it may be longer than `conditions`.
        pairs = zip(rule.conditions, degrees[scorer.terms[index], 0].tolist(), strict=False)
        evidence = tuple(ConditionDegree(condition, cells[condition.column], degree) for condition, degree in pairs)
        contributions = {outputs[label]: vote for label, vote in enumerate(effective_votes[index].tolist()) if vote}
        sentence = formatter.format_rule(rule)
        fired.append(FiredRule(index + 1, sentence, rule.weight, float(firing[index]), evidence, contributions))
    return fired


def compute_distance_contributions(
    scorer: NeighborhoodScorer, values: np.ndarray, cells: Mapping[str, str], classes: tuple[Label, ...]
) -> list[ColumnContribution]:
    deviations = scorer.compute_coordinates(values[:, None])[:, 0] - scorer.means
    whitened = np.einsum("cij,cj->ci", scorer.whitening_matrices, deviations)
    gradients = np.einsum("cji,cj->ci", scorer.whitening_matrices, whitened)
    parts = np.zeros((len(scorer.columns), len(classes)))
    np.add.at(parts, scorer.condition_arrays.column_indices, (deviations * gradients).T / -2)
    return [
        ColumnContribution(column.name, cells[column.name], dict(zip(classes, part, strict=True)))
        for column, part in zip(scorer.columns, parts.tolist(), strict=True)
    ]


class EncodedBatch(NamedTuple):
    formatter: ModelFormatter
    table: pa.RecordBatch | pa.Table
    values: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class RowDecomposition[Results]:
    """The components of one row's prediction, each computed on first access."""

    DICT_KEYS: ClassVar[str]
    _batch: EncodedBatch
    _results: Results  # The predictions for the whole batch.
    _row_index: int

    @property
    def formatter(self) -> ModelFormatter:
        return self._batch.formatter

    @cached_property
    def cells(self) -> dict[str, str]:
        """The row's formatted values. A category that the model does not list keeps its input text."""
        cells = {}
        for column, value in zip(self._model.scorer.columns, self._values.tolist(), strict=True):
            if column.kind == "category" and value == column.other_code:
                cells[column.name] = str(self._batch.table.column(column.name)[self._row_index].as_py())
            else:
                cells[column.name] = self.formatter.format_quantity(column.name, value)
        return cells

    @property
    def oddities(self) -> dict[str, str]:
        """The anomaly of each column that has one: "unseen", "out_of_range" or "blank"."""
        return dict(count_anomalies(self._values[:, None], self._model.scorer.columns).keys())

    @cached_property
    def unknown_columns(self) -> list[str]:
        """The columns whose value is of a kind that training never saw, and so has the column's mean effect."""
        if not self._model.has_neutral_unknowns:
            return []
        is_unknown = self._model.find_unknown(self._values[:, None])[:, 0]
        return [self._model.scorer.columns[index].name for index in np.flatnonzero(is_unknown)]

    @cached_property
    def rules(self) -> list[FiredRule]:
        base, scorer = self._model.predictor, self._model.scorer
        if not isinstance(base, RuleBase) or not isinstance(scorer, RuleScorer):
            return []
        return find_fired_rules(base, scorer, self._values, self.cells, self.formatter)

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as JSON-serializable values."""
        return {name: _to_json_value(getattr(self, name)) for name in self.DICT_KEYS.split()}

    @property
    def _model(self) -> Model:
        return self.formatter.model

    @property
    def _values(self) -> np.ndarray:
        return self._batch.values[:, self._row_index]


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if fields := getattr(value, "_fields", None) or getattr(value, "__struct_fields__", None):
        return {name: _to_json_value(getattr(value, name)) for name in fields}
    if isinstance(value, dict):
        return {format_label(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_to_json_value(item) for item in value]
    return value


class ClassificationDecomposition(RowDecomposition[ClassificationOutput]):
    """Per class, `scores` = `starts` + the contributions of `rules` and `columns`; `probabilities` follow from them."""

    DICT_KEYS = "prediction probabilities covered prediction_set grade oddities starts rules columns scores changes"

    @property
    def prediction(self) -> Label:
        return self._model.classes[self._results.labels[self._row_index]]

    @property
    def probabilities(self) -> dict[Label, float]:
        return self._key_by_class(self._results.probabilities[self._row_index])

    @property
    def covered(self) -> bool:
        return bool(self._results.covered[self._row_index])

    @property
    def prediction_set(self) -> list[Label] | None:
        sets = self._results.prediction_sets
        return None if sets is None else [self._model.classes[label] for label in np.flatnonzero(sets[self._row_index])]

    @property
    def grade(self) -> Grade | None:
        grades = self._results.grades
        return None if grades is None else Grade(*grades[self._row_index].tolist())

    @cached_property
    def columns(self) -> list[ColumnContribution]:
        scorer = self._model.scorer
        if not isinstance(scorer, NeighborhoodScorer):
            return []
        return compute_distance_contributions(scorer, self._values, self.cells, self._model.classes)

    @property
    def starts(self) -> dict[Label, float]:
        return self._key_by_class(self._model.scorer.initial_scores)

    @cached_property
    def scores(self) -> dict[Label, float]:
        parts = [*(rule.adds for rule in self.rules), *(column.adds for column in self.columns)]
        return {label: start + sum(part.get(label, 0) for part in parts) for label, start in self.starts.items()}

    @cached_property
    def changes(self) -> list[Counterfactual]:
        """The smallest flipping change of each column that has one, in ascending order of size."""
        return find_counterfactuals(self.formatter, self._values, self.cells)

    def _key_by_class(self, numbers: np.ndarray) -> dict[Label, float]:
        return dict(zip(self._model.classes, (numbers + 0.0).tolist(), strict=True))


class RegressionDecomposition(RowDecomposition[RegressionOutput]):
    """`score` = `start` + `offset` + the `rules`. It is `rate` or its logarithm; `exposure` scales `rate`."""

    DICT_KEYS = "prediction interval rate exposure offset oddities start rules score"

    @property
    def prediction(self) -> float:
        return float(self._results.predictions[self._row_index])

    @property
    def interval(self) -> tuple[float, float] | None:
        lower, upper = self._results.lower, self._results.upper
        if lower is None or upper is None:
            return None
        return float(lower[self._row_index]), float(upper[self._row_index])

    @property
    def start(self) -> float:
        return self.formatter.rule_base.baseline[0]

    @property
    def score(self) -> float:
        return self.start + (self.offset or 0) + sum(rule.firing * rule.weight for rule in self.rules)

    @property
    def rate(self) -> float:
        return float(np.exp(self.score)) if self.formatter.rule_base.inference.link == "log" else self.score

    @property
    def offset(self) -> float | None:
        """The row's offset, or None if the model has none."""
        offsets = self._model.read_offsets(self._batch.table.slice(self._row_index, 1))
        return None if offsets is None else float(offsets[0])

    @property
    def exposure(self) -> float | None:
        """The row's exposure, or None if the model or the table has no exposure column."""
        name = self._model.exposure
        if name is None or name not in self._batch.table.schema.names:
            return None
        return float(to_float_array(get_column_array(self._batch.table, name).slice(self._row_index, 1))[0])
