"""Carry a previous model's decisions into a fit: its settings, its column roles and its set of input columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzy_core.dataset.folds import FoldSplitter, assign_folds
from fuzzy_core.dataset.messages import WarningMessage, format_quoted_list
from fuzzy_core.dataset.source import ColumnRoles, Rows, Source
from fuzzy_core.editing.writer import list_pinned_rules
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import LOGARITHMIC_LOSSES
from fuzzy_core.parsing.text import normalize_column_name
from fuzzy_core.shards import Shards

CARRIED_SETTINGS = (
    *("loss", "quantile", "power", "class_weight", "threshold", "costs", "conformal_level", "conformal_by_class"),
    *("max_lines", "false_discovery_rate", "additive_columns"),
    *("max_rules", "max_conditions", "condition_cost", "shape", "words", "monotone", "pinned", "deleted"),
    *("special_values", "ordered", "language"),
    *("base_points", "base_odds", "points_to_double", "reason_codes", "immutable_columns"),
)
DECISION_SETTINGS = ("threshold", "costs")  # Mutually exclusive, so giving either replaces both.


def carry_settings(settings: Mapping[str, Any], previous: Model) -> dict[str, Any]:
    """Return the previous model's values for the `settings` that are None."""
    stored = _get_stored_settings(previous)
    names = [name for name in CARRIED_SETTINGS if name in settings and settings[name] is None]
    if any(settings.get(name) is not None for name in DECISION_SETTINGS):
        names = [name for name in names if name not in DECISION_SETTINGS]
    carried = {name: stored[name] for name in names if stored.get(name) is not None}
    if (target := previous.regression_target) and settings["loss"] is not None:
        changes_link = target.is_logarithmic != (settings["loss"] in LOGARITHMIC_LOSSES)
        if changes_link and any("weight" in rule for rule in carried.get("pinned", ())):
            raise InputError(
                f"The start_from model fixes rule weights under loss={target.loss}, and they have other units under "
                f"loss={settings['loss']}. Set pinned explicitly; pinned=[] drops those rules."
            )
    return carried


def carry_roles(
    roles: ColumnRoles,
    names: Sequence[str],
    previous: Model,
    settings: Mapping[str, Any],
    cleared: Collection[str] = (),
) -> ColumnRoles:
    """Fill the unset `roles` from `previous`, and ignore the columns among `names` that were not its inputs.

    `settings` are the estimator's own. `cleared` names the roles that the user set to an empty value.
    """
    by_normalized_name = {
        normalize_column_name(name): name for name in names if name not in roles.columns_by_role.values()
    }
    carried: dict[str, Any] = {}
    for role, name in _get_stored_roles(previous).items():
        if getattr(roles, role) is not None or role in cleared:
            continue
        if match := by_normalized_name.get(normalize_column_name(name)):
            carried[role] = match
        elif role in ("exposure", "offset"):
            raise InputError(
                f"The start_from model has the {role} {name!r}, which the table lacks. Add that column, or name "
                f"another with data.{role}, or pass {role} to fit."
            )
    roles = replace(roles, **carried)
    kinds = {normalize_column_name(column.name): column.kind for column in previous.columns}
    inputs = [name for name in names if name not in (*roles.columns_by_role.values(), *roles.ignore)]
    for name in settings.get("new_columns") or ():
        if name not in inputs:
            raise InputError(
                f"new_columns names {name!r}, which is not an input column.{format_suggestion(name, inputs)}"
            )
    requested = _list_requested_columns(settings)
    excluded = [name for name in inputs if normalize_column_name(name) not in kinds and name not in requested]
    if "ignore" in cleared:
        excluded = []
    if inputs and excluded == inputs:
        raise InputError(
            f"The table has none of the start_from model's columns: "
            f"{format_quoted_list([column.name for column in previous.columns], 5)}."
        )
    categorical = [name for name in inputs if kinds.get(normalize_column_name(name)) == "category"]
    return replace(
        roles,
        ignore=(*roles.ignore, *excluded),
        categorical=tuple(dict.fromkeys([*roles.categorical, *categorical])),
    )


def deal_unseen_folds(
    shards: Shards[Source], roles: ColumnRoles, fold_count: int, seed: int, previous: Model | None
) -> FoldSplitter:
    """Assign folds that hold out only rows which `previous` and its ancestors have certainly not seen."""
    folds = assign_folds(shards, roles, fold_count, seed)
    if previous is None:
        return folds
    seen_rows = previous.seen_rows
    if seen_rows is None or set(seen_rows.column_names) & set(roles.ignore):  # An ignored column reads as null.
        return folds.restrict_held_out(_select_no_rows)
    return folds.restrict_held_out(seen_rows.find_unseen)


def _select_no_rows(rows: Rows) -> np.ndarray:
    return np.zeros(len(rows), bool)


def describe_carried(carried: Mapping[str, Any], roles: ColumnRoles, previous: Model) -> list[WarningMessage]:
    """List the `carried` settings, the roles that the fit shares with `previous`, and those that it lacks."""
    items = [_describe_setting(name, value) for name, value in carried.items() if value not in ([], {}, False)]
    stored_roles = _get_stored_roles(previous)
    items += [f"{role} column {name!r}" for role, name in stored_roles.items() if getattr(roles, role) == name]
    text = f"Carried over from the previous model: {'; '.join(items)}."
    warnings = [WarningMessage.from_text("carried", text)] if items else []
    known = {normalize_column_name(column.name) for column in previous.columns}
    if excluded := [name for name in roles.ignore if normalize_column_name(name) not in known]:
        names = format_quoted_list(excluded)
        text = f"Excluded, as in the previous model: {names}. To learn from one, name it in new_columns."
        warnings.append(WarningMessage.from_text("still_excluded", text, columns=excluded))
    for role, name in stored_roles.items():
        if getattr(roles, role) is None:
            text = f"The previous model had the {role} column {name!r}; this fit has none."
            warnings.append(WarningMessage.from_text("role_dropped", text))
    return warnings


def _get_stored_settings(model: Model) -> dict[str, Any]:
    settings = model.settings | {"pinned": list_pinned_rules(model), "language": model.phrasing.language}
    if target := model.regression_target:
        settings |= {"loss": target.loss, "quantile": target.quantile, "power": target.power}
    return settings


def _get_stored_roles(model: Model) -> dict[str, str]:
    return model.roles | {role: name for role in ("exposure", "offset") if (name := getattr(model, role))}


def _list_requested_columns(settings: Mapping[str, Any]) -> set[str]:
    """Collect the columns that the user names in this fit's own settings."""
    pinned = [str(parts[0]) for rule in settings.get("pinned") or () for parts in rule["if"] if parts]
    named = (settings.get(key) or () for key in ("new_columns", "words", "monotone", "special_values", "ordered"))
    return set(pinned).union(*named)


def _describe_setting(name: str, value: Any) -> str:
    if name == "reason_codes":
        return f"reason_codes for {format_quoted_list(list(value))}"
    if name not in ("pinned", "deleted"):
        return f"{name}={value}"
    fixed_count = sum("weight" in rule for rule in value)
    suffix = f" ({fixed_count} with a fixed weight)" if fixed_count else ""
    return f"{len(value)} {name} rule{'s' * (len(value) != 1)}{suffix}"
