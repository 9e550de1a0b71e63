"""The base estimator: parameter validation, fitting on shards, and editing."""

import inspect
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Self, cast, get_type_hints

import msgspec
import numpy as np
from msgspec import structs
from threadpoolctl import ThreadpoolController

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.dataset import Dataset, prepare_dataset
from fuzzy_core.dataset.messages import WarningMessage
from fuzzy_core.dataset.profiling import ColumnDeclarations, OrderedLevels, SpecialValues
from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.dataset.targets import describe_unexposed_rows, format_label
from fuzzy_core.editing.reader import read_rules_file
from fuzzy_core.editing.refit import has_rule_changes, refit_edited_rules
from fuzzy_core.editing.terms import rename_model_words, restore_columns
from fuzzy_core.editing.writer import format_rules_file
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.estimators.fitted import FittedEstimator, _build_output_frame, log
from fuzzy_core.estimators.retraining import carry_roles, carry_settings, deal_unseen_folds, describe_carried
from fuzzy_core.estimators.validation import build_labeled_shards, check_table, get_column_names
from fuzzy_core.evaluation.conformal import calibrate_conformal, check_not_training_data
from fuzzy_core.evaluation.training_scores import attach_training_scores
from fuzzy_core.files import write_atomically
from fuzzy_core.learners.common.base import Learned
from fuzzy_core.model.coalitions import lacks_rule_means
from fuzzy_core.model.decision import CoverageLevel, create_decision
from fuzzy_core.model.model import FittedPredictor, FrontPoint, Language, Model, Phrasing, redact_unused_columns
from fuzzy_core.model.row_filter import build_row_filter, extend_row_filter
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.monitoring.histograms import attach_references
from fuzzy_core.shards import Shards

INHERITED_SECTIONS = ("Parameters", "Attributes")
_HEADING_PATTERN = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY_PATTERN = re.compile(r"^(\w+) : .*(?:\n(?: .*)?)*", re.MULTILINE)

LEARNER_REGISTRY: dict[str, Any] = {}  # Every imported estimator, so that one from another package loads too.
THREADPOOL_CONTROLLER = ThreadpoolController()
UNSAVED_SETTINGS = ("n_jobs", "start_from", "new_columns")  # They apply to one fit, and do not describe the model.
STORED_ROLES = ("weight", "group", "time")
EDITABLE_SETTINGS = ("pinned", "deleted", "language", "words", "reason_codes", "immutable_columns")
CONFORMAL_FOLDS = 5  # One of them calibrates the sets.


class ReasonWording(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The schema of one column's entry in `reason_codes`."""

    code: Annotated[str, msgspec.Meta(min_length=1)] | int | None = None
    text: Annotated[str, msgspec.Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.code is None and self.text is None:
            raise ValueError("Expected a `code`, a `text` or both")


def merge_docstrings(estimator: type) -> str:
    """Merge the NumPy-style Parameters and Attributes of all base classes. A subclass's entry takes precedence."""
    summary, sections = _split_docstring(estimator)
    parts = [summary]
    for title in INHERITED_SECTIONS:
        entries: dict[str, str] = {}
        for base in estimator.__mro__:
            if not base.__module__.startswith("sklearn"):
                for entry in _ENTRY_PATTERN.finditer(_split_docstring(base)[1].get(title, "")):
                    entries.setdefault(entry[1], entry[0].rstrip())
        parts.append(_format_section(title, "\n".join(entries.values())))
    parts += [_format_section(title, text) for title, text in sections.items() if title not in INHERITED_SECTIONS]
    return "\n\n".join(parts)


def _split_docstring(owner: type) -> tuple[str, dict[str, str]]:
    summary, *rest = _HEADING_PATTERN.split(inspect.cleandoc(vars(owner).get("__doc__") or ""))
    return summary.strip(), dict(zip(rest[::2], rest[1::2], strict=True))


def _format_section(title: str, text: str) -> str:
    return f"{title}\n{'-' * len(title)}\n{text.rstrip()}"


@dataclass(kw_only=True, repr=False, eq=False)
class RuleEstimator(FittedEstimator):
    """The base estimator. A subclass sets `learner`, adds its settings as fields and implements `_learn`.

    Parameters
    ----------
    special_values : dict, default=None
        Codes among a column's numbers, as in ``{"score": [-9, -8]}``. Each is a separate value, which no word
        covers. Likely codes are guessed in the columns that are not listed.
    ordered : dict, default=None
        Categories that have an order, lowest first, as in ``{"grade": ["C", "B", "A"]}``.
    reason_codes : dict, default=None
        Fixed wording for a column's reason, as in ``{"PAY_0": {"code": "D1", "text": "Recent late payment"}}``.
        Several columns may share a code.
    immutable_columns : list of str, default=None
        Columns that `explain` never proposes to change.
    conformal_level : float, default=None
        If given, such as 0.9, a fifth of the rows is held back to calibrate prediction sets or intervals that hold
        the truth this often.
    language : {"en", "vi"}, default="en"
        The language in which rules and explanations are printed.
    random_state : int, RandomState or None, default=0
        Seeds the samples and the searches. One seed gives one model, on any number of shards.

    Attributes
    ----------
    model_ : Model
        All that `save` writes: the columns, words and rules.
    n_rules_ : int
        The number of rules.
    n_conditions_ : int
        The conditions in all rules. A set of k categories counts k.
    n_lines_ : int
        What a reader must read: words of main effects, rows of pair tables, and conditions of other rules.
    n_features_in_ : int
        The number of input columns in training.
    feature_names_in_ : ndarray of str
        Their names, if they had any.
    feature_importances_ : ndarray
        Each input column's share of the model. They add up to 1.
    summary_ : DatasetSummary
        The profile of the training table, with its `notices`. A loaded model has none.
    front_ : list of FrontPoint
        Other models of the fit, from small to large, for `adopt`. Empty if the learner has none.
    searches_ : list of SearchLog
        The progress of each search of the fit.
    """

    learner: ClassVar[str]
    fallback_settings: ClassVar[Mapping[str, Any]] = {}  # For the settings that are None and are not carried over.

    conformal_level: CoverageLevel | None = None
    special_values: SpecialValues = None
    ordered: OrderedLevels = None
    reason_codes: dict[str, ReasonWording] | None = None
    immutable_columns: list[str] | None = None
    language: Language = "en"
    random_state: Annotated[int, msgspec.Meta(ge=0)] | None = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "learner" in vars(cls):
            cls.__doc__ = merge_docstrings(cls)
            LEARNER_REGISTRY[cls.learner] = cls

    def _learn(self, data: Dataset, monitor: TrainingCallback) -> Learned:
        raise NotImplementedError

    def _learn_from(
        self, previous: Model | None, settings: Mapping[str, Any], data: Dataset, monitor: TrainingCallback
    ) -> Learned:
        """Override this in place of `_learn` to receive the previous model and the resolved settings."""
        return self._learn(data, monitor)

    def read_previous_model(self) -> Model | None:
        """Read the model that a fit starts from, if the learner has a setting for one."""
        return None

    def resolve_settings(self, previous: Model | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the settings that a fit uses, and those of them that came from `previous`."""
        settings = self.check_settings()
        carried = carry_settings(settings, previous) if previous else {}
        fallbacks = {name: value for name, value in self.fallback_settings.items() if settings[name] is None}
        changed = {name: value for name, value in carried.items() if value != fallbacks.get(name)}
        return settings | fallbacks | carried, changed

    def check_settings(self) -> dict[str, Any]:
        """Validate the settings against their fields' annotations, and return them as built-in types."""
        return {field.name: self._validate_setting(field.name, getattr(self, field.name)) for field in fields(self)}

    def _validate_setting(self, name: str, value: Any) -> Any:
        if isinstance(value, np.random.RandomState | np.random.Generator):
            value = int.from_bytes(value.bytes(4), "little")  # As in scikit-learn, each fit advances the generator.
        try:
            builtin = msgspec.to_builtins(_stringify_keys(value), enc_hook=_encode_setting_value)
            return msgspec.to_builtins(msgspec.convert(builtin, _get_setting_types(cast(type, type(self)))[name]))
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"{name}={value!r} is not a valid setting: {error}.") from None

    def _check_against_data(self, data: Dataset) -> None:
        """Raise InputError if a setting of this estimator, not a carried one, does not fit the training table."""
        names = [column.name for column in data.summary.columns]
        for setting in ("reason_codes", "immutable_columns"):
            for name in self._validate_setting(setting, getattr(self, setting)) or ():
                if name not in names:
                    hint = format_suggestion(name, names)
                    raise InputError(f"{setting} names {name!r}, which is not an input column.{hint}")

    def _iter_encoded_blocks(self, X: Any) -> Iterator[np.ndarray]:
        """Encode `X`, and warn of blanks in columns that had none. Encoding itself warns of unseen categories."""
        model = self._fitted_model
        blank_counts = np.zeros(len(model.scorer.columns), np.int64)
        for values in super()._iter_encoded_blocks(X):
            if (is_blank := np.isnan(values)).any():
                blank_counts += is_blank.sum(axis=1)
            yield values
        for index in np.flatnonzero(blank_counts):
            if model.unknown_kinds[index].blank:
                log.warning(
                    f"Column {model.scorer.columns[index].name!r} has {blank_counts[index]:,} blank cell(s), but had "
                    "none in training. find_unknown_values(X) marks those rows."
                )

    def find_unknown_values(self, X: Any) -> Any:
        """Return a boolean frame by row and used column: the blanks and categories of a kind that training never saw.

        A row with any such value is one that the model cannot judge.
        """
        model = self._fitted_model
        masks = np.concatenate([model.find_unknown(values) for values in self._iter_encoded_blocks(X)], axis=1)
        return _build_output_frame(masks, model.used_columns, X)

    def _fit_table(self, X: Any, y: Any, sample_weight: Any, exposure: Any = None, offset: Any = None) -> Self:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        X = check_table(X)
        column_names = get_column_names(X)
        names = column_names or [f"x{index}" for index in range(X.shape[1])]
        shards, roles = build_labeled_shards(X, names, y, sample_weight, self.is_regression, exposure, offset)
        if previous := self.read_previous_model():
            roles = carry_roles(roles, names, previous, self.check_settings())
        self._fit_model(shards, roles, TrainingCallback(), previous, named_columns=column_names is not None)
        for warning in self.summary_.notices:
            log.warning(warning)
        return self

    def fit_shards(self, shards: Shards[Source], roles: ColumnRoles, monitor: TrainingCallback | None = None) -> Self:
        """Fit with `roles` as given. A caller that retrains applies `carry_roles` before it opens the table."""
        roles = replace(roles, is_regression=self.is_regression)
        previous = self.read_previous_model()
        return self._fit_model(shards, roles, monitor or TrainingCallback(), previous, named_columns=True)

    def _fit_model(
        self,
        shards: Shards[Source],
        roles: ColumnRoles,
        monitor: TrainingCallback,
        previous: Model | None,
        named_columns: bool,
    ) -> Self:
        settings, carried = self.resolve_settings(previous)
        seed = int(np.random.default_rng().integers(2**31)) if self.random_state is None else settings["random_state"]
        # One BLAS thread: the driver's linear algebra is small, and must not depend on the number of cores.
        with THREADPOOL_CONTROLLER.limit(limits=1):
            data, held_out = _prepare_training_data(shards, roles, settings, seed, previous)
            monitor.on_data_profiled(data.summary)
            self._check_against_data(data)
            decision = create_decision(settings.get("threshold"), settings.get("costs"), data.classes)
            learned = self._learn_from(previous, settings, data, monitor)
        if previous:
            names = [column.name for column in data.summary.columns]
            seen_rows = extend_row_filter(previous.seen_rows, data.shards, data.row_count, names)
        else:
            used = [column for column in data.features if column.name in learned.predictor.used_columns]
            seen_rows = build_row_filter(data.shards, data.row_count, used, data.features)
        stored_roles = {role: name for role, name in roles.columns_by_role.items() if role in STORED_ROLES}

        phrasing = structs.replace(previous.phrasing if previous else Phrasing(), language=settings["language"])
        unset = [name for name in self.fallback_settings if getattr(self, name) is None and name not in carried]
        saved = settings | {name: None for name in (*UNSAVED_SETTINGS, *unset) if name in settings}
        classes = () if self.is_regression else data.classes
        model = Model(
            self.learner, saved, roles.target, classes, data.summary.columns, learned.predictor, named_columns, decision
        )
        model = structs.replace(model, phrasing=phrasing, roles=stored_roles, seen_rows=seen_rows)

        predictors = [learned.predictor, *(predictor for predictor, *_ in learned.front)]
        rarer_label = _find_rarer_label(data, settings, previous) if len(classes) == 2 else None
        predictors = [_complete_scorecard(predictor, rarer_label) for predictor in predictors]
        models = [redact_unused_columns(structs.replace(model, predictor=predictor)) for predictor in predictors]
        fitted, *front = attach_training_scores(attach_references(models, data.shards, data.row_count, seed), data)
        warnings = [*(describe_carried(carried, roles, previous) if previous else ()), *data.warnings, *learned.notices]
        if held_out is not None:
            by_class = bool(settings.get("conformal_by_class"))
            fitted = calibrate_conformal(fitted, held_out, roles, settings["conformal_level"], by_class)
            outputs = "intervals" if self.is_regression else "sets"
            text = f"One row in {CONFORMAL_FOLDS} was held back from training to calibrate the prediction {outputs}."
            warnings.append(WarningMessage.from_text("held_back", text, folds=CONFORMAL_FOLDS))
        elif previous and (previous.conformal or previous.intervals) and settings["conformal_level"] is None:
            text = "The start_from model's conformal calibration does not hold for new weights. Run calibrate again."
            warnings.append(WarningMessage.from_text("not_calibrated", text))
        self.front_ = [FrontPoint(point, *scores) for point, (_, *scores) in zip(front, learned.front, strict=True)]
        self.searches_ = list(learned.searches)
        self.summary_ = replace(
            data.summary, learner_warnings=tuple(warnings), used_columns=frozenset(fitted.used_columns)
        )
        return self.adopt(fitted)

    def rename_words(
        self, names: Mapping[str, str] | None = None, column: str | None = None, language: Language | None = None
    ) -> Self:
        """Print words under new names, in one column or in all, or print the model in another language."""
        model = rename_model_words(self._fitted_model, names or {}, column, language)
        return self.adopt(model).set_params(language=model.phrasing.language)

    def _calibrate(self, rows: tuple[Shards[Source], ColumnRoles], level: float, by_class: bool = False) -> Self:
        check_not_training_data(self.model_, *rows)
        return self.adopt(calibrate_conformal(self.model_, *rows, level, by_class))

    def save_rules(self, path: str | os.PathLike[str]) -> None:
        """Write the rules as a YAML file, for an expert to edit."""
        text = format_rules_file(self._fitted_model)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def _apply_rules_file(
        self, path: str | os.PathLike[str], rows: tuple[Shards[Source], ColumnRoles] | None, refit: bool
    ) -> Self:
        restore = None if rows is None else lambda model, names: restore_columns(model, names, *rows)
        edit = read_rules_file(path, self._fitted_model, restore)
        model = edit.model
        if has_rule_changes(edit, self.model_) or (rows and not refit and lacks_rule_means(model)):
            if rows is None:
                raise InputError("New or changed rules need X and y, the rows on which they are weighed and counted.")
            model, warnings = refit_edited_rules(edit, *rows, refit)
            for warning in warnings:
                log.warning(warning)
        edited = {name: model.settings[name] for name in EDITABLE_SETTINGS if name in model.settings}
        return self.adopt(redact_unused_columns(model)).set_params(**edited)


def _find_rarer_label(data: Dataset, settings: Mapping[str, Any], previous: Model | None) -> int:
    """Return the class that points count against. Neither `class_weight` nor retraining may reverse the scale."""
    base = previous.predictor if previous and previous.classes == data.classes else None
    if isinstance(base, RuleBase) and base.rarer_label is not None:
        return base.rarer_label
    sizes = data.class_counts if settings.get("class_weight") else data.prior
    return int(sizes[1] <= sizes[0])


def _complete_scorecard(predictor: FittedPredictor, rarer_label: int | None) -> FittedPredictor:
    """Set `neutral_unknowns` and `rarer_label` where rules add to a baseline, so that each column has a mean effect."""
    if isinstance(predictor, RuleBase) and predictor.is_additive and predictor.baseline:
        return structs.replace(predictor, neutral_unknowns=True, rarer_label=rarer_label)
    return predictor


def _prepare_training_data(
    shards: Shards[Source], roles: ColumnRoles, settings: Mapping[str, Any], seed: int, previous: Model | None
) -> tuple[Dataset, Shards[Source] | None]:
    """Return the training dataset, and the rows held out for conformal calibration, if any."""
    declared = ColumnDeclarations.from_settings(settings)
    if settings["conformal_level"] is None:
        return prepare_dataset(shards, roles, settings.get("class_weight"), seed, declared), None
    folds = deal_unseen_folds(shards, roles, CONFORMAL_FOLDS, seed, previous)
    if previous and folds.count_held_out(0) < math.ceil(1 / (1 - settings["conformal_level"])):
        data = prepare_dataset(shards, roles, settings.get("class_weight"), seed, declared)
        text = (
            f"The model is not calibrated for conformal_level={settings['conformal_level']}: too few rows are known "
            "to be new to the start_from model. Run calibrate on rows that neither model has seen."
        )
        return replace(data, warnings=[WarningMessage.from_text("not_calibrated", text)]), None
    training, held_out = folds.split_fold(0)
    data = prepare_dataset(training, roles, settings.get("class_weight"), seed, declared)
    summary = replace(data.summary, unlabelled=folds.labeled.unlabeled_count)
    warnings: list[str] = [*describe_unexposed_rows(folds.labeled.shards, roles), *folds.warnings]
    return replace(data, summary=summary, warnings=warnings), held_out


@cache
def _get_setting_types(estimator: type) -> dict[str, Any]:
    return get_type_hints(estimator, include_extras=True)


def _stringify_keys(value: Any) -> Any:
    """Convert mapping keys to text recursively, as JSON requires. Classes are matched by their text."""
    if not isinstance(value, Mapping):
        return value
    return {format_label(key): _stringify_keys(item) for key, item in value.items()}


def _encode_setting_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"expected a built-in type, a NumPy value or a path, got {type(value).__name__}")
