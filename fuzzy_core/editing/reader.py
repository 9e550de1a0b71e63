"""Parse a rules file and apply it to a model. Errors name the rule and its line."""

import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import yaml
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from fuzzy_core.dataset.targets import Label
from fuzzy_core.editing.scorecard import (
    TableKey,
    clear_deleted_errors,
    find_edited_tables,
    index_table_premises,
    is_partition,
)
from fuzzy_core.editing.terms import apply_custom_words, apply_phrasing, drop_default_words, replace_learned_words
from fuzzy_core.editing.writer import get_editable_rule_base, list_deleted_rules, serialize_pinned_rules
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.export.formatter import ModelFormatter, get_rule_direction, is_decreasing
from fuzzy_core.export.tables import get_consequent
from fuzzy_core.fuzzy_sets.hedge_algebra import WORD_NAMES
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.fuzzy_sets.parser import ConditionPart, get_monotone_direction, parse_condition, serialize_condition
from fuzzy_core.model.decision import find_class_index
from fuzzy_core.model.model import Model, Phrasing
from fuzzy_core.model.rule_base import Rule, RuleBase

MAX_LOG_WEIGHT = 1_000.0
ColumnRestorer = Callable[[Model, Mapping[str, Collection[str]]], Model]  # See `restore_columns`.
REASON_SETTINGS = ("reason_codes", "immutable_columns")


class ConditionReader:
    """A parser of conditions. `words` holds the rule base's words, and those that parsed conditions have added."""

    def __init__(self, base: RuleBase, formatter: ModelFormatter) -> None:
        self.words = dict(base.words)
        self._formatter = formatter
        # An unedited condition must round-trip exactly, even if its text could also parse to another word.
        present = [c for c in reversed(base.list_conditions()) if not c.word or self._find_word(c)]
        self._known_conditions = {repr(self.serialize_condition(condition)): condition for condition in present}
        # Two conditions on numeric words can be written alike, so entire premises are matched first.
        premises = [*(cell for _, cell in index_table_premises(base).values()), *(r.conditions for r in base.rules)]
        self._known_premises = {
            repr(list(map(self.serialize_condition, premise))): premise
            for premise in premises
            if all(not c.word or self._find_word(c) for c in premise)
        }

    def read_premise(self, entries: list[list[str | list[str]]], location: str) -> tuple[Condition, ...]:
        known = self._known_premises.get(repr(entries))
        return known or tuple(dict.fromkeys(self.read_condition(parts, location) for parts in entries))

    def serialize_condition(self, condition: Condition) -> list[ConditionPart]:
        return serialize_condition(condition, self._formatter.columns[condition.column], self.words[condition.column])

    def read_condition(self, parts: Sequence[str | list[str]], location: str) -> Condition:
        if existing := self._known_conditions.get(repr(list(parts))):
            return existing
        name = str(parts[0])
        if name in self._formatter.columns and name not in self.words:
            raise InputError(f"{location} names the column {name!r}, which training left out, so it has no words.")
        if name not in self.words:
            hint = format_suggestion(name, self._formatter.columns)
            raise InputError(f"{location} names the column {name!r}, which the model lacks.{hint}")
        resolved = [*parts[:2], *(self._resolve_display_name(value, name) for value in parts[2:])]
        condition, word = parse_condition(resolved, self._formatter.columns[name], self.words[name], location)
        if word:
            self.words[name] = (*self.words[name], word)
        return condition

    def check_monotone(self, rule: Rule, location: str) -> None:
        """Raise InputError if a condition of `rule` has the wrong direction on a column declared monotone."""
        formatter = self._formatter
        monotone = formatter.model.settings.get("monotone") or {}
        for condition in rule.conditions:
            word = self._find_word(condition)
            if word is None or condition.column not in monotone:
                continue
            required, constraint = self._get_monotone_constraint(rule, monotone[condition.column])
            direction = get_monotone_direction(condition.relation, word, formatter.columns[condition.column])
            if direction not in (required, None):
                raise InputError(
                    f"{location} says {condition.to_text()!r}, which breaks the guarantee that {constraint} as "
                    f"{condition.column!r} rises. A rule with `then: {get_consequent(rule, formatter.model)}` may "
                    f"only say that it is at {'least' if required > 0 else 'most'} something."
                )

    def _get_monotone_constraint(self, rule: Rule, declared: Label) -> tuple[int, str]:
        """Return the direction (1 or -1) required of the rule's conditions, and the constraint as text."""
        model = self._formatter.model
        if not model.classes:
            lowers = is_decreasing(declared)
            agrees = lowers == (get_rule_direction(rule) == "lower")
            return (1 if agrees else -1), f"{model.target} never {'rises' if lowers else 'falls'}"
        label = find_class_index(declared, model.classes, "monotone")
        return (1 if rule.label == label else -1), f"{self._formatter.format_class(label)} never grows less likely"

    def _find_word(self, condition: Condition) -> Word | None:
        return next((word for word in self.words[condition.column] if word.name == condition.word), None)

    def _resolve_display_name(self, value: str | list[str], column: str) -> str | list[str]:
        """Map a word as it is printed (renamed or translated) to its stored name."""
        if isinstance(value, list):
            return [str(self._resolve_display_name(item, column)) for item in value]
        names = [*(word.name for word in self.words[column]), *self._formatter.columns[column].categories]
        stored_names = {self._formatter.format_word(column, name).casefold(): name for name in names}
        return value if value in names else stored_names.get(value.casefold(), value)


class RuleEdit(NamedTuple):
    model: Model  # Existing rules keep their counts, and their weights unless the file overrides them.
    unweighted_indices: list[int]  # New rules that have no weight yet.
    edited_tables: frozenset[TableKey] = frozenset()


class _RuleEntry(Struct):
    conditions: list[list[str | list[str]]] = field(name="if")
    then: str
    weight: Annotated[float, Meta(ge=0, le=sys.float_info.max)] | None = None
    pinned: bool = False
    lowers: bool = False  # Whether the weight is negative, with more than two classes.
    separate: bool = False  # Whether it is an interaction although a line or a cell has its conditions.


class _ReasonEntry(Struct, forbid_unknown_fields=True):
    code: Annotated[str, Meta(min_length=1)]
    text: Annotated[str, Meta(min_length=1)]


class _ReasonSettings(Struct):
    reason_codes: dict[str, _ReasonEntry] = {}
    immutable_columns: list[str] = []


class _MappingWithLine(dict[str, Any]):
    line: int


class _TextLoader(yaml.BaseLoader):
    """A loader that keeps scalars as strings. It rejects duplicate keys, by which a missing dash would drop a rule."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = _MappingWithLine(super().construct_mapping(node, deep))  # type: ignore[arg-type]
        mapping.line, seen = node.start_mark.line + 1, set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def read_rules_file(path: str | os.PathLike[str], model: Model, restore: ColumnRestorer | None = None) -> RuleEdit:
    """Apply the file at `path` to `model`. `restore` profiles the columns that the file names but no rule used."""
    document = _load_yaml(Path(path))
    original = model
    _check_keys(document, ["rules", "own_words", *REASON_SETTINGS, *Phrasing.__struct_fields__], str(path))
    names = {key: value or {} for key, value in document.items() if key in Phrasing.__struct_fields__}
    phrasing = _convert_to_struct(msgspec.to_builtins(model.phrasing) | names, Phrasing, str(path))
    if lacking := _find_columns_to_restore(document, replace(model, phrasing=phrasing)):
        if restore is not None:
            model = restore(model, lacking)
        else:
            _reject_missing_words(lacking, model)
    model = _apply_reason_settings(document, model, str(path))
    if "own_words" in document:
        model = apply_custom_words(model, document["own_words"] or {})
    model = apply_phrasing(model, phrasing)
    base = get_editable_rule_base(model)
    unweighted: list[int] = []
    if "rules" in document:
        if base is None:
            raise InputError(f"The rules of a {model.learner} model cannot be edited; only its words can be renamed.")
        if not isinstance(document["rules"], list):
            raise InputError(f"In {path}, `rules:` must be a list, with a dash before each rule's `if:`.")
        edited, unweighted, _ = _apply_rule_entries(document["rules"], base, model)
        deleted = list_deleted_rules(model, edited) if "pinned" in model.settings else None
        if deleted is not None and deleted != (model.settings.get("deleted") or []):
            edited = replace(edited, settings=edited.settings | {"deleted": deleted})
        model = edited
    read_model, model = model, replace_learned_words(drop_default_words(model, original), original)
    if base is None or (after := get_editable_rule_base(model)) is None:
        return RuleEdit(model, [])
    if after.rules != (get_editable_rule_base(read_model) or after).rules:  # Custom words replaced some lines.
        unweighted = [index for index, rule in enumerate(after.rules) if not (rule.weight or rule.fixed)]
    if "pinned" in model.settings and "rules" in document:
        model = replace(model, settings=model.settings | {"pinned": serialize_pinned_rules(model) or None})
    return RuleEdit(model, unweighted, find_edited_tables(base, after))


def _apply_reason_settings(document: dict[str, Any], model: Model, location: str) -> Model:
    """Store the file's `reason_codes` and `immutable_columns` in the model's settings, if they differ."""
    given = {key: document[key] for key in REASON_SETTINGS if key in document}
    parsed = _convert_to_struct({key: value for key, value in given.items() if value}, _ReasonSettings, location)
    names, settings = [column.name for column in model.columns], dict(model.settings)
    for key in given:
        value = msgspec.to_builtins(getattr(parsed, key))
        for name in value:
            if name not in names:
                raise InputError(
                    f"`{key}:` names the column {name!r}, which the model lacks.{format_suggestion(name, names)}"
                )
        if key == "reason_codes":  # The file holds text, so a code that is a number keeps its type only if unchanged.
            stored = settings.get(key) or {}
            for name, entry in value.items():
                if entry == {field_name: str(item) for field_name, item in stored.get(name, {}).items()}:
                    value[name] = stored[name]
        if (value or None) != (settings.get(key) or None):
            settings[key] = value or None
    return replace(model, settings=settings)


def _load_yaml(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        raise InputError(f"Cannot read the rules file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        marks = (mark for mark in (error.context_mark, error.problem_mark) if mark)
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
        raise InputError(f"{path}, line {lines}: {error.problem}. Check the dashes, brackets and indents.") from None
    except yaml.YAMLError, RecursionError:
        raise InputError(f"{path} is not YAML text. Save it as UTF-8.") from None
    if not isinstance(document, dict):
        raise InputError(
            f"{path} is not a rules file. Write one with `hedgerules rules format=yaml`, or `save_rules` in Python."
        )
    return document


def _find_columns_to_restore(document: dict[str, Any], model: Model) -> dict[str, set[str]]:
    """Return the columns whose words the file's rules need from a table, each with its typed words.

    Those are columns without words, and numeric columns that lack a typed word. Malformed entries are skipped.
    """
    base = get_editable_rule_base(model)
    entries, custom = document.get("rules"), document.get("own_words")
    if base is None or not isinstance(entries, list):
        return {}
    premises = (entry.get("if") for entry in entries if isinstance(entry, dict))
    conditions = [parts for premise in premises for parts in premise or () if isinstance(parts, list) and parts]
    formatter, lacking = ModelFormatter(model), {}
    for column in (column for column in model.columns if column.is_numeric or column.kind == "category"):
        values = [parts[2] if parts[2:] else None for parts in conditions if parts[0] == column.name]
        defined = [word.name for word in base.words.get(column.name, ())]
        if isinstance(custom, dict) and isinstance(custom.get(column.name), dict):
            defined += custom[column.name]
        stored_names = {
            formatter.format_word(column.name, name).casefold(): name for name in (*WORD_NAMES.values(), *defined)
        }
        typed = {
            stored_names.get(v.casefold(), v)
            for v in values
            if isinstance(v, str) and v[:1].isalpha() and v not in defined
        }
        has_defaults = column.is_numeric and bool(base.baseline)
        if (values and column.name not in base.words) or (has_defaults and typed - {*defined}):
            lacking[column.name] = typed - {*defined}
    return lacking


def _reject_missing_words(lacking: Mapping[str, set[str]], model: Model) -> None:
    """Raise InputError if only a table can define a word. A misspelled word is left for the parser to report."""
    base = get_editable_rule_base(model)
    for name, typed in lacking.items():
        defaults = sorted(typed & {*WORD_NAMES.values()})
        if base and name not in base.words:
            cause = f"No rule uses {name!r} yet, so the model holds none of its values"
        elif defaults:
            cause = f"{name!r} has no word {defaults[0]!r} yet, and its default meaning comes from a table"
        else:
            continue
        raise InputError(f"{cause}. New or changed rules need data.path=, or in Python they need X and y.")


def _check_keys(mapping: Iterable[str], valid_keys: list[str], location: str) -> None:
    for key in mapping:
        if key not in valid_keys:
            hint = format_suggestion(key, valid_keys) or f" The keys are {', '.join(valid_keys)}."
            raise InputError(f"{location} has an unknown key, {key!r}.{hint}")


def _convert_to_struct[Entry: Struct](raw: Any, struct_type: type[Entry], location: str) -> Entry:
    try:
        return msgspec.convert(raw, struct_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{location} is not valid: {str(error).replace('$.', '')}.") from None


def _apply_rule_entries(entries: list[Any], base: RuleBase, model: Model) -> RuleEdit:
    existing = {_get_signed_identity(rule): rule for rule in base.rules}
    reader = ConditionReader(base, ModelFormatter(model))
    rule_numbers: dict[object, int] = {}
    table_premises = index_table_premises(base)
    partitions = {effect.column for effect in base.main_effects if is_partition(effect)}
    rules, unweighted = [], []
    for number, raw in enumerate(entries, 1):
        location = f"Rule {number}" + (f" (line {raw.line})" if isinstance(raw, _MappingWithLine) else "")
        entry = _parse_rule_entry(raw, location)
        rule = _create_unweighted_rule(reader.read_premise(entry.conditions, location), entry, model, location)
        if not entry.separate and (position := table_premises.get(frozenset(rule.conditions))):
            rule = replace(rule, kind=position[0], conditions=position[1])
        previous = existing.get(_get_signed_identity(rule))
        # The direction of a partition or a pair table depends on all its weights, so it is checked after they are set.
        is_partition_line = rule.kind == "main_effect" and rule.conditions[0].column in partitions
        is_changed = previous is None or entry.weight not in (None, abs(previous.weight))
        if is_changed and not is_partition_line and rule.kind != "pair_table":
            reader.check_monotone(rule, location)
        key = rule.identity if rule.kind == "interaction" else (rule.conditions, base.get_effect(rule)[0])
        if (first := rule_numbers.setdefault((rule.kind, key), number)) != number:
            raise InputError(f"{location} repeats rule {first}. Delete one of them.")
        if previous is None and entry.weight is None:
            unweighted.append(number - 1)
        if entry.pinned and "pinned" not in model.settings:
            raise InputError(f"{location} is pinned, but {model.learner} cannot keep rules. Only hedge can.")
        is_pinned = entry.pinned or (entry.weight is not None and "pinned" in model.settings)
        rule = replace(previous or rule, conditions=rule.conditions, pinned=is_pinned, fixed=False)
        if entry.weight is not None:
            rule = replace(rule, weight=math.copysign(entry.weight, rule.weight), fixed=True, error=None)
        rules.append(rule)
    edited = replace(base, rules=tuple(rules), words=reader.words).drop_empty_tables()
    return RuleEdit(replace(model, predictor=clear_deleted_errors(base, edited)), unweighted)


def _get_signed_identity(rule: Rule) -> tuple[object, ...]:
    """Return a key that also distinguishes rules of opposite sign, and a line or a cell from a separate rule."""
    return rule.kind, rule.identity, get_rule_direction(rule)


def _create_unweighted_rule(conditions: tuple[Condition, ...], entry: _RuleEntry, model: Model, location: str) -> Rule:
    base = get_editable_rule_base(model)
    if base and base.inference.link != "identity" and (entry.weight or 0) > MAX_LOG_WEIGHT:
        raise InputError(f"{location} has a weight above {MAX_LOG_WEIGHT:,.0f}. A weight is the logarithm of a factor.")
    if entry.lowers and not (base and base.is_additive and base.output_count > 1):
        raise InputError(f"{location} says `lowers: true`, which needs a hedge model of more than two classes.")
    if model.classes:
        return Rule(conditions, find_class_index(entry.then, model.classes, location), -0.0 if entry.lowers else 0.0)
    if entry.then.casefold() not in ("higher", "lower"):
        raise InputError(f"{location} says `then: {entry.then}`, but a number can only get higher or lower.")
    return Rule(conditions, 0, -0.0 if entry.then.casefold() == "lower" else 0.0)


def _parse_rule_entry(raw: Any, location: str) -> _RuleEntry:
    if not isinstance(raw, dict):
        raise InputError(f"{location} needs `if:` and `then:`.")
    _check_keys(raw, list(_RuleEntry.__struct_encode_fields__), location)
    conditions = raw.get("if")
    if not conditions or not all(isinstance(parts, list) and len(parts) in (2, 3) for parts in conditions):
        raise InputError(
            f"{location} needs `if:` with a list of conditions, each like `- [income, is, high]`. Put double "
            "quotes around a name that holds a comma."
        )
    return _convert_to_struct(raw, _RuleEntry, location)
