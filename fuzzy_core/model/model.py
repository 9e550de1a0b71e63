"""The fitted model, its scoring methods, and the training histograms that drift is measured against."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from msgspec import Struct, field
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column, encode_columns, get_column_array
from fuzzy_core.dataset.profiling import redact_column_values
from fuzzy_core.dataset.targets import Label, convert_numeric_column, validate_exposure, validate_offsets
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.model.decision import (
    ConformalIntervals,
    ConformalSets,
    CostDecision,
    CostsSetting,
    Decision,
    ThresholdDecision,
    ThresholdSetting,
    create_decision,
)
from fuzzy_core.model.inference import RuleScorer, argmax_rows
from fuzzy_core.model.neighborhoods import Neighborhoods, NeighborhoodScorer
from fuzzy_core.model.row_filter import RowFilter
from fuzzy_core.model.rule_base import RegressionTarget, RuleBase, UnknownKinds, list_unknown_kinds
from fuzzy_core.parsing.text import normalize_column_name

FittedPredictor = RuleBase | Neighborhoods
Language = Literal["en", "vi"]


class Histogram(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Row counts by bin.

    A numeric column has one bin up to and including each edge, one above the last edge, and one per special code. A
    categorical column has one bin per category and one for unlisted categories. The last bin counts missing values.
    """

    counts: tuple[int, ...]
    edges: tuple[float, ...] = ()
    fine: Histogram | None = None  # The same numbers in narrower bins, which resolve the tails.

    def __post_init__(self) -> None:
        if min(self.counts, default=-1) < 0 or not any(self.counts) or any(a >= b for a, b in pairwise(self.edges)):
            raise ValueError("a histogram needs non-negative counts and increasing edges")


class DriftReference(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Unweighted histograms of a sample of the training rows.

    The score is the probability of the class with index `label` in binary classification, the most probable class in
    multiclass classification, and the prediction in regression.
    """

    columns: dict[str, Histogram]  # Only those that the rules use.
    score: Histogram
    label: int | None = None
    mean_score: float | None = None
    decision_counts: tuple[int, ...] = ()  # Rows by chosen class.
    decision: Decision | None = None  # The threshold or costs under which `decision_counts` were counted.
    leaf_rows: tuple[int, ...] = ()  # For a tree: all the training rows, each in the one leaf that it fires most.
    training_scores: dict[str, float] = field(default_factory=dict)  # Metrics on the sample, without class weights.


class Scorer(Protocol):
    columns: list[Column]
    initial_scores: np.ndarray  # Each class's score before any rule adds to it.

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities [row, class] and the mask of covered rows, given `values` [column, row]."""


class ClassificationOutput(NamedTuple):
    probabilities: np.ndarray
    labels: np.ndarray
    covered: np.ndarray
    anomalies: Counter[tuple[str, str]]  # Cell counts by column and "unseen", "out_of_range" or "blank".
    grades: np.ndarray | None = None  # For a graded model, by [row, (membership, non-membership, hesitation)].
    prediction_sets: np.ndarray | None = None  # For a model with conformal sets, membership by [row, class].


class RegressionOutput(NamedTuple):
    """A regression model's results for each row."""

    predictions: np.ndarray
    anomalies: Counter[tuple[str, str]]
    lower: np.ndarray | None = None  # For a model with conformal intervals.
    upper: np.ndarray | None = None
    covered: np.ndarray | None = None  # For a model with neutral unknowns: false on a row that has one.


class Phrasing(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The language and word names for printing a model. They never affect a score."""

    language: Language = "en"
    words: dict[str, str] = field(default_factory=dict)  # New names for words, in every column.
    column_words: dict[str, dict[str, str]] = field(default_factory=dict)  # Per-column overrides of `words`.


class Model(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    learner: str
    settings: dict[str, Any]
    target: str
    classes: tuple[Label, ...]  # Empty for regression.
    columns: tuple[Column, ...]  # Every input column, in the training table's order.
    predictor: FittedPredictor
    named_columns: bool = True  # False after training on a bare array.
    decision: Decision | None = None  # None selects the most probable class.
    conformal: ConformalSets | None = None
    phrasing: Phrasing = field(default_factory=Phrasing)
    reference: DriftReference | None = None  # For measuring drift. None if it was never counted.
    intervals: ConformalIntervals | None = None
    roles: dict[str, str] = field(default_factory=dict)  # Training's "weight", "group" and "time" columns.
    seen_rows: RowFilter | None = None  # None if unknown.

    def __post_init__(self) -> None:
        """Validate the class indices and array lengths, because kernels do no bounds checking."""
        count, base = len(self.classes) or 1, self.predictor
        if self.is_regression == bool(self.classes) or (self.is_regression and (self.decision or self.conformal)):
            raise ValueError("it is neither a valid classifier nor a valid regressor")
        rules = base.rules if isinstance(base, RuleBase) else ()
        by_class: list[Sequence[object]] = [base.prior, *(rule.shares for rule in rules if rule.shares)]
        by_class += [self.conformal.floors] if self.conformal else []
        by_class += [self.decision.matrix, *self.decision.matrix] if isinstance(self.decision, CostDecision) else []
        labels = [rule.label for rule in rules]
        if isinstance(base, RuleBase):
            by_class += [base.baseline] if base.baseline else []
            labels += [base.rarer_label] if base.rarer_label else []
        labels += [self.decision.label] if isinstance(self.decision, ThresholdDecision) else []
        if any(len(part) != count for part in by_class) or any(label not in range(count) for label in labels):
            raise ValueError(f"its labels or array lengths do not match its {count} classes")

    @cached_property
    def scorer(self) -> Scorer:
        if isinstance(self.predictor, Neighborhoods):
            return NeighborhoodScorer(self.predictor, self.columns)
        return RuleScorer(self.predictor, self.columns)

    @property
    def regression_target(self) -> RegressionTarget | None:
        return self.predictor.target if isinstance(self.predictor, RuleBase) else None

    @property
    def is_regression(self) -> bool:
        return self.regression_target is not None

    @property
    def exposure(self) -> str | None:
        """The name of the exposure column. If there is one, the model predicts rates per unit of exposure."""
        return self.regression_target.exposure if self.regression_target else None

    @property
    def offset(self) -> str | None:
        """The name of the column that is added to the raw score, if there is one."""
        return self.regression_target.offset if self.regression_target else None

    @property
    def has_grades(self) -> bool:
        """Whether rules and predictions carry a membership, a non-membership and a hesitation."""
        return isinstance(self.predictor, RuleBase) and any(rule.grade for rule in self.predictor.rules)

    @property
    def used_columns(self) -> list[str]:
        used = self.predictor.used_columns
        return [column.name for column in self.columns if column.name in used]

    @property
    def n_rules(self) -> int:
        return self.predictor.n_rules

    @property
    def n_conditions(self) -> int:
        return self.predictor.n_conditions

    @property
    def n_lines(self) -> int:
        """See `RuleBase.n_lines`. A model without words has one line for each condition."""
        return self.predictor.n_lines if isinstance(self.predictor, RuleBase) else self.n_conditions

    @property
    def has_neutral_unknowns(self) -> bool:
        """Whether a value of an unknown kind has its column's mean effect, and makes its row uncovered."""
        return isinstance(self.predictor, RuleBase) and self.predictor.neutral_unknowns

    @cached_property
    def unknown_kinds(self) -> list[UnknownKinds]:
        """The kinds of value that training never saw, for each of `scorer.columns`."""
        scorer = self.scorer
        return list_unknown_kinds(scorer.columns, scorer.conditions if isinstance(scorer, RuleScorer) else ())

    def find_unknown(self, values: np.ndarray) -> np.ndarray:
        """Return the mask [column, row] of the encoded `values` that are of an unknown kind."""
        is_unknown = np.zeros(values.shape, bool)
        for mask, cells, column, kinds in zip(is_unknown, values, self.scorer.columns, self.unknown_kinds, strict=True):
            if kinds.blank:
                mask |= np.isnan(cells)
            if kinds.category:
                mask |= cells == column.other_code
        return is_unknown

    def choose_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Return each row's predicted class, as an index into `classes`."""
        return self.decision.choose_labels(probabilities) if self.decision else argmax_rows(probabilities)

    def with_decision(self, threshold: ThresholdSetting = None, costs: CostsSetting = None) -> Model:
        if self.is_regression:
            raise InputError(f"The model predicts the number {self.target!r}, so it has no threshold and no costs.")
        decision = create_decision(threshold, costs, self.classes)
        return replace(self, decision=decision, settings=self.settings | {"threshold": threshold, "costs": costs})

    def check_columns(self, names: Sequence[str]) -> None:
        present = set(names)
        missing = [column.name for column in self.scorer.columns if column.name not in present]
        if missing:
            hint = format_suggestion(missing[0], present - {column.name for column in self.columns})
            raise InputError(f"The table lacks {', '.join(map(repr, missing))}, which the model uses.{hint}")

    def find_columns(self, names: Sequence[str], requested_columns: Sequence[Column]) -> dict[str, int]:
        """Map the name of each of `requested_columns` to its index in `names`.

        An exact match takes precedence over one that differs in case or whitespace. Unused columns may be absent.
        """
        indices, model_names = {}, {column.name for column in self.columns}
        for column in requested_columns:
            matches = [index for index, name in enumerate(names) if name == column.name]
            if not matches:
                key = normalize_column_name(column.name)
                matches = [
                    i for i, name in enumerate(names) if name not in model_names and normalize_column_name(name) == key
                ]
            if len(matches) > 1:
                raise InputError(f"The table has {len(matches)} columns named {column.name!r}. Keep one.")
            if matches:
                indices[column.name] = matches[0]
        self.check_columns([*names, *indices])
        return indices

    def encode_batch(self, batch: pa.RecordBatch | pa.Table) -> np.ndarray:
        self.check_columns(batch.schema.names)
        return encode_columns(batch, self.scorer.columns)

    def classify_batch(self, batch: pa.RecordBatch | pa.Table) -> ClassificationOutput:
        return self.classify_values(self.encode_batch(batch))

    def classify_values(self, values: np.ndarray) -> ClassificationOutput:
        probabilities, covered = self.scorer(values)
        if self.has_neutral_unknowns:
            covered &= ~self.find_unknown(values).any(axis=0)
        labels, scorer = self.choose_labels(probabilities), self.scorer
        grades = scorer.compute_grades(values, labels) if self.has_grades and isinstance(scorer, RuleScorer) else None
        sets = self.conformal.predict_sets(probabilities, labels) if self.conformal else None
        anomalies = count_anomalies(values, scorer.columns)
        return ClassificationOutput(probabilities, labels, covered, anomalies, grades, sets)

    def read_offsets(self, batch: pa.RecordBatch | pa.Table) -> np.ndarray | None:
        """Return the offsets of `batch`, or None if the model has no offset."""
        if (target := self.regression_target) is None or (name := target.offset) is None:
            return None
        if name not in batch.schema.names:
            raise self.build_offset_error()
        cells = convert_numeric_column(get_column_array(batch, name), name, "offset")
        return validate_offsets(cells, name, target.is_logarithmic)

    def build_offset_error(self) -> InputError:
        return InputError(
            f"The model adds the offset {self.offset!r} to each score, but the table lacks that column. Add it, or "
            "name another with data.offset (in Python, offset=)."
        )

    def regress_batch(self, batch: pa.RecordBatch | pa.Table) -> RegressionOutput:
        """Predict a regression target for `batch`. If it lacks the exposure column, the predictions are rates."""
        exposure = None
        if self.exposure is not None and self.exposure in batch.schema.names:
            cells = convert_numeric_column(get_column_array(batch, self.exposure), self.exposure, "exposure")
            exposure = validate_exposure(cells, self.exposure)
        return self.regress_values(self.encode_batch(batch), exposure, self.read_offsets(batch))

    def regress_values(
        self, values: np.ndarray, exposure: np.ndarray | None = None, offsets: np.ndarray | None = None
    ) -> RegressionOutput:
        predictions = self.predict_targets(values, exposure, offsets)
        lower, upper = self.intervals.compute_bounds(predictions) if self.intervals else (None, None)
        covered = ~self.find_unknown(values).any(axis=0) if self.has_neutral_unknowns else None
        return RegressionOutput(predictions, count_anomalies(values, self.scorer.columns), lower, upper, covered)

    def predict_targets(
        self, values: np.ndarray, exposure: np.ndarray | None = None, offsets: np.ndarray | None = None
    ) -> np.ndarray:
        """Predict each row's target. `exposure` defaults to 1, and `offsets` to 0."""
        assert isinstance(self.scorer, RuleScorer) and self.regression_target
        rates = self.regression_target.apply_offsets(self.scorer.predict_rates(values), offsets)
        return rates if exposure is None else rates * exposure


def count_anomalies(values: np.ndarray, columns: Sequence[Column]) -> Counter[tuple[str, str]]:
    anomalies: Counter[tuple[str, str]] = Counter()
    for cells, column in zip(values, columns, strict=True):
        if column.is_numeric:
            outside = (cells < column.low) | (cells > column.high)
            if column.codes:
                outside &= ~np.isin(cells, column.codes)
            anomalies[column.name, "out_of_range"] = int(np.count_nonzero(outside))
        elif column.categories:  # Without categories, rules only test for missing values.
            anomalies[column.name, "unseen"] = int(np.count_nonzero(cells == column.other_code))
        if not column.blanks:
            anomalies[column.name, "blank"] = int(np.count_nonzero(np.isnan(cells)))
    return +anomalies


class FrontPoint(NamedTuple):
    """A model on the Pareto front of accuracy and size, with its scores on the rows used to select it."""

    model: Model
    score: float  # The accuracy, or R squared for regression.
    loss: float

    @property
    def accuracy(self) -> float:
        return self.score

    @property
    def log_loss(self) -> float:
        return self.loss


def redact_unused_columns(model: Model) -> Model:
    """Remove the values and words of unused columns, keeping their names, kinds and notations. No score changes."""
    predictor, used = model.predictor, model.predictor.used_columns
    columns = tuple(column if column.name in used else redact_column_values(column) for column in model.columns)
    if isinstance(predictor, RuleBase):
        predictor = replace(predictor, words={name: words for name, words in predictor.words.items() if name in used})
    return replace(model, columns=columns, predictor=predictor)
