"""Fit the weights of edited rules, and count their cases, on a table."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from fuzzy_core.dataset.dataset import Dataset, prepare_dataset
from fuzzy_core.dataset.source import ColumnRoles, Rows, Source
from fuzzy_core.editing.reader import RuleEdit
from fuzzy_core.editing.scorecard import (
    TableKey,
    build_proportional_ties,
    check_monotone_tables,
    get_table_key,
    group_fitted_rules,
)
from fuzzy_core.editing.writer import get_editable_rule_base
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.metrics import check_offset_presence
from fuzzy_core.evaluation.training_scores import attach_training_scores
from fuzzy_core.learners.hedge.counting import CaseCounts
from fuzzy_core.learners.hedge.refit import refit_weights
from fuzzy_core.learners.hedge.target import ClassResponse, NumericResponse, Response, absorb_dataset_offsets
from fuzzy_core.model.decision import find_class_index
from fuzzy_core.model.model import Model
from fuzzy_core.model.row_filter import extend_row_filter
from fuzzy_core.model.rule_base import Rule, RuleBase, list_unique_conditions
from fuzzy_core.monitoring.histograms import attach_references
from fuzzy_core.shards import Shards

REFIT_RIDGE = 1.0


class RefitResult(NamedTuple):
    model: Model
    warnings: list[str]


def has_rule_changes(edit: RuleEdit, original: Model) -> bool:
    """Return whether `edit` can change a score. Renaming, pinning and reordering cannot."""
    return _get_scoring_signature(original) != _get_scoring_signature(edit.model)


def _get_scoring_signature(model: Model) -> set[object] | None:
    if (base := get_editable_rule_base(model)) is None:
        return None
    words = {(c.column, base.get_word(c)) for c in list_unique_conditions(base.rules) if c.word}
    return {*words, *((rule.kind, rule.identity, rule.weight, rule.fixed) for rule in base.rules)}


def refit_edited_rules(edit: RuleEdit, shards: Shards[Source], roles: ColumnRoles, refit: bool = True) -> RefitResult:
    """Recount the edited rules on `shards` and, if `refit` is set and the model is additive, refit their weights."""
    model, base = edit.model, get_editable_rule_base(edit.model)
    assert base is not None
    is_additive = base.is_additive
    if edit.unweighted_indices and not (refit and is_additive):
        context = "with refit off" if is_additive else f"in a {model.learner} model"
        raise InputError(f"Rule {edit.unweighted_indices[0] + 1} is new or changed, so {context} it needs a `weight:`.")
    data = original_data = _prepare_refit_dataset(model, shards, roles)
    is_refitted = refit and is_additive and bool(base.baseline or not all(rule.fixed for rule in base.rules))
    if base.target:
        data = absorb_dataset_offsets(data, base.target)
        response: Response = NumericResponse.from_dataset(data, base.target)
    else:
        if is_refitted and not data.class_counts.all():
            missing = model.classes[data.class_counts.argmin()]
            raise InputError(f"The table has no row of the class {missing!r}, and fitting the weights needs them all.")
        response = ClassResponse.from_dataset(data)
        if is_refitted or base.baseline:  # Otherwise the scores depend on the prior, which must stay as it is.
            base = replace(base, prior=data.prior)
    directions = model.settings.get("monotone") or {}
    monotone = {name: response.parse_outcome(outcome, "monotone")[1] for name, outcome in directions.items()}
    if is_refitted:
        with threadpool_limits(1):
            base = _refit_rule_base(base, data, response, monotone, edit.edited_tables)
        names = [column.name for column in data.summary.columns]
        model = replace(model, seen_rows=extend_row_filter(model.seen_rows, data.shards, data.row_count, names))
    check_monotone_tables(base, monotone, edit.edited_tables)
    base = CaseCounts([base], data, response).fill_base(base)
    (edited,) = attach_references(
        [replace(model, predictor=base, conformal=None, intervals=None)], data.shards, data.row_count, data.seed
    )
    (edited,) = attach_training_scores([edited], original_data)
    return RefitResult(edited, [*data.warnings, *_iter_refit_warnings(base, edit)])


def _refit_rule_base(
    base: RuleBase, data: Dataset, response: Response, monotone: Mapping[str, int], edited_tables: frozenset[TableKey]
) -> RuleBase:
    """Refit the baseline, the new rules, the interaction rules, and one scale for the learned rules of each table."""

    def is_monotone(key: TableKey) -> bool:
        return not monotone.keys().isdisjoint(key[1])

    # The solver keeps the direction of main effects only, so a pair table on a monotone column keeps its weights.
    held = {
        i for i, r in enumerate(base.rules) if r.kind == "pair_table" and r.weight and is_monotone(get_table_key(r))
    }
    start = replace(base, rules=tuple(replace(r, fixed=r.fixed or i in held) for i, r in enumerate(base.rules)))
    # In an edited monotone main effect, the neighbors of a changed line must be free to follow it.
    groups = [
        group
        for (key, _), group in group_fitted_rules(start).items()
        if not (key in edited_tables and is_monotone(key))
    ]
    fitted = refit_weights(start, data, response, REFIT_RIDGE, build_proportional_ties(start, groups), monotone)
    rules = list(fitted.rules)
    for index in held.union(*groups):  # The error of a table's scale alone would understate that of its effects.
        rules[index] = replace(rules[index], error=base.rules[index].error, fixed=base.rules[index].fixed)
    return replace(fitted, rules=tuple(rules))


def _prepare_refit_dataset(model: Model, shards: Shards[Source], roles: ColumnRoles) -> Dataset:
    """Return the table with the model's features and class order, since its labels may be formatted differently."""
    roles = dataclasses.replace(roles, is_regression=model.is_regression)
    check_offset_presence(model, roles.offset is not None)
    data = prepare_dataset(shards, roles, model.settings.get("class_weight"), seed=0)
    data = dataclasses.replace(data, features=tuple(model.scorer.columns))
    if model.is_regression:
        return data
    indices = np.array([find_class_index(label, model.classes, "The table") for label in data.classes], np.int16)
    rows = data.shards.derive(_remap_labels, indices, len(model.classes))
    return dataclasses.replace(data, shards=rows, classes=model.classes, class_counts=rows.total(Rows.count_by_class))


def _remap_labels(rows: Rows, class_indices: np.ndarray, class_count: int) -> Rows:
    scale = np.ones(class_count)
    scale[class_indices] = rows.class_scale
    return dataclasses.replace(rows, labels=class_indices[rows.labels], class_scale=scale)


def _is_custom_line(rule: Rule, model: Model) -> bool:
    """Check whether `rule` is a line of custom words, which is created without a direction."""
    return rule.kind == "main_effect" and rule.conditions[0].column in (model.settings.get("words") or ())


def _iter_refit_warnings(base: RuleBase, edit: RuleEdit) -> Iterator[str]:
    written = get_editable_rule_base(edit.model)
    assert written is not None
    for number, (rule, entry) in enumerate(zip(base.rules, written.rules, strict=True), 1):
        is_new = number - 1 in edit.unweighted_indices
        if not rule.cases and (is_new or rule.kind != "pair_table"):
            yield f"Rule {number} has no case in this table."
        if not rule.weight and not rule.fixed:
            yield f"Rule {number} got the weight 0: the table gives no support for it. Set `weight:` to insist."
        elif (
            is_new
            and not _is_custom_line(rule, edit.model)
            and np.signbit(base.get_effect(rule)[1]) != np.signbit(written.get_effect(entry)[1])
        ):
            yield f"Rule {number} was fitted in the direction opposite to its `then:`. Set `weight:` to insist."
    if edit.model.conformal or edit.model.intervals:
        outputs = "intervals" if edit.model.intervals else "sets"
        yield f"The prediction {outputs} were calibrated for the old rules, and were dropped. Calibrate them again."
