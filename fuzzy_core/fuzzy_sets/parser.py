"""Parsing and serialization of the conditions and words in a rules file, a pinned rule or the `words` setting.

A condition is [column, relation, value]:

    [income, is, high]                      a word of the column
    [purpose, is not, [business, study]]    a set of categories
    [grade, is at least, D]                 an ordered category
    [times late, is at least, 2]            a cut point; or [0, 2], where it starts to hold and where it holds fully
    [age, is, [18, 25]]                     a range; or four numbers, with a slope on each side
    [score, is, -7]                         one number, or a special code
    [boat, is present]
"""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, cast, get_args

import numpy as np
from msgspec import Struct

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.targets import format_label
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.fuzzy_sets.membership import Condition, Relation, Word, get_matching_categories
from fuzzy_core.fuzzy_sets.vocabulary import (
    OTHER_CATEGORY,
    create_category_word,
    create_code_word,
    create_numeric_word,
    create_range_word,
    is_crisp,
)

ConditionPart = str | int | float | bool | list[str | int | float | bool]
UNARY_RELATIONS = ("is missing", "is present")
BOUND_RELATIONS = ("is at least", "is at most")
WORD_SYNONYMS = {"lowest": "extremely low", "highest": "extremely high"}
MAX_LISTED_WORDS = 20


class RuleMeaning(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The `meaning` of a pinned or deleted rule: its words' definitions, since another fit places words elsewhere."""

    conditions: tuple[tuple[Relation, Word | None], ...]  # In the order of the rule's "if".
    lines: tuple[Word | None, ...] = ()  # For a line, all the words of its main effect. None is for missing values.
    reference: int = 0  # An index of `lines`, or their count for the rows on which none holds.


def parse_condition(
    parts: Sequence[Any], column: Column, words: Sequence[Word], where: str = "A condition"
) -> tuple[Condition, Word | None]:
    """Parse `parts` to a condition, and its word if that is not in `words`. `where` prefixes any error message."""
    relation = _parse_relation(parts, column, where)
    if relation in UNARY_RELATIONS:
        return Condition(column.name, relation), None
    raw = parts[2]
    word = None if _is_list(raw) else _find_word_by_name(format_label(raw).strip(), words)
    if not column.is_numeric:
        word = word or _parse_category_word(raw, column, words, where)
        if relation in BOUND_RELATIONS and (len(word.categories) != 1 or word.others):
            raise InputError(f"{where}: {relation!r} takes one level of {column.name!r}.")
    elif word is None or (word.numeric and _parse_number(raw, column) is not None):
        relation, word = _parse_numeric_word(relation, raw, column, words, where)
    elif word.codes and relation in BOUND_RELATIONS:
        raise InputError(f"{where}: {relation!r} does not apply to a special code, because codes are unordered.")
    else:
        relation, word = _simplify_condition(relation, word, words)
        if word is None:
            return Condition(column.name, relation), None
    existing = next((other for other in words if other.name == word.name), None)
    if existing and (existing.categories, existing.codes) != (word.categories, word.codes):
        raise InputError(f"{where} needs a word {word.name!r}, which means something else in {column.name!r}.")
    return Condition(column.name, relation, word.name), None if existing else word


def serialize_condition(condition: Condition, column: Column, words: Sequence[Word]) -> list[ConditionPart]:
    """Invert `parse_condition`. Sets and numbers are written explicitly, so they keep their meaning in another fit."""
    name, relation = condition.column, condition.relation
    if not condition.word:
        return [name, relation]
    word = next(word for word in words if word.name == condition.word)
    if word.codes:
        return [name, relation, _unwrap_singleton([column.format_value(code) for code in word.codes])]
    if word.numeric and (raw := _serialize_numeric_word(relation, word, column)):
        return [name, *raw]
    if len(word.categories) + word.others > 1 and word == create_category_word(column, word.categories, word.others):
        return [name, relation, [*word.categories, *[OTHER_CATEGORY] * word.others]]
    return [name, relation, word.name]


def parse_custom_words(column: Column, spec: Mapping[str, Any]) -> tuple[Word, ...]:
    """Parse the user-defined words in `spec`, and sort them from low to high.

    Each is [where it starts to hold, where it holds fully], or four rising numbers for a word with two sides.
    """
    if not column.is_numeric:
        raise InputError(f"words needs a column of numbers or dates, but {column.name!r} has kind {column.kind!r}.")
    if not isinstance(spec, Mapping) or not spec:
        raise InputError(f"The words of {column.name!r} must look like {{low: [135, 130], high: [145, 150]}}.")
    words = [_parse_custom_word(str(name).strip(), points, column) for name, points in spec.items()]
    return tuple(sorted(words, key=lambda word: word.get_corners()[1:3]))


def get_monotone_direction(relation: Relation, word: Word, column: Column) -> int | None:
    """Return +1 if the condition's degree increases with its column, -1 if it decreases, and 0 if it does both.

    Return None if it is constant over ordinary values, as for a special code, and so satisfies either constraint.
    """
    if relation in UNARY_RELATIONS or word.codes:
        return None
    if column.is_numeric:
        rises = bool(word.rises) and relation != "is at most"
        falls = bool(word.falls) and relation != "is at least"
    elif column.levels:
        steps = np.diff(np.isin(column.levels, get_matching_categories(relation, word, column)).astype(int))
        rises = bool((steps > 0).any())
        falls = bool((steps < 0).any())
    else:
        return 0
    if not rises and not falls:
        return None
    return falls - rises if relation == "is not" else rises - falls


def _is_list(raw: Any) -> bool:
    return isinstance(raw, Sequence) and not isinstance(raw, str)


def _unwrap_singleton(texts: Sequence[str]) -> ConditionPart:
    return texts[0] if len(texts) == 1 else list(texts)


def _parse_relation(parts: Sequence[Any], column: Column, where: str) -> Relation:
    if len(parts) not in (2, 3):
        raise InputError(f"{where} must be [column, relation, word], as in [income, is, high].")
    is_ordered = column.is_numeric or column.levels
    allowed = [relation for relation in get_args(Relation) if is_ordered or relation not in BOUND_RELATIONS]
    if parts[1] not in allowed:
        raise InputError(f"{where} cannot say {parts[1]!r} of {column.name!r}. Choose from: {', '.join(allowed)}.")
    has_word = len(parts) == 3 and parts[2] not in ("", [], None)
    if has_word == (parts[1] in UNARY_RELATIONS):
        raise InputError(f"{where}: {parts[1]!r} {'takes no word' if has_word else 'needs a word'} after it.")
    return cast(Relation, parts[1])


def _find_word_by_name(raw: str, words: Sequence[Word]) -> Word | None:
    exact = {word.name: word for word in words}
    folded = {name.casefold(): word for name, word in exact.items()}
    return exact.get(raw) or folded.get(raw.casefold()) or exact.get(WORD_SYNONYMS.get(raw.casefold(), ""))


def _create_unknown_word_error(raw: Any, column: Column, names: Sequence[str], where: str) -> InputError:
    hint = format_suggestion(str(raw), names) or f" Its words are: {', '.join(names[:MAX_LISTED_WORDS]) or 'none'}."
    hint += " A number or a list of numbers is also accepted." if column.kind == "number" else ""
    return InputError(f"{where} uses the word {raw!r}, which {column.name!r} does not have.{hint}")


def _parse_category_word(raw: Any, column: Column, words: Sequence[Word], where: str) -> Word:
    members, others = [], False
    for item in raw if _is_list(raw) else [raw]:
        code = column.get_category_code(format_label(item))
        if code < column.other_code:
            members.append(column.categories[int(code)])
        elif item == OTHER_CATEGORY:
            others = True
        else:
            names = dict.fromkeys([*column.categories, *(word.name for word in words)])
            raise _create_unknown_word_error(item, column, list(names), where)
    return create_category_word(column, members, others)


def _simplify_condition(relation: Relation, word: Word, words: Sequence[Word]) -> tuple[Relation, Word | None]:
    """Return the canonical relation and word for a condition on a one-sided `word`.

    "At least high" is "high". "At least low" rules out only what is lower still, so it is "not very low".
    """
    if bool(word.rises) == bool(word.falls) or relation == "is not":
        return relation, word
    open_relation: Relation = "is at least" if word.rises else "is at most"
    if relation in ("is", open_relation):
        return (open_relation if word.name in ("slightly low", "slightly high") else "is"), word

    def get_extremity(other: Word) -> float:
        return sum(other.rises) if other.rises else -sum(other.falls or ())

    same_side = [
        other for other in words if (bool(other.rises), bool(other.falls)) == (bool(word.rises), bool(word.falls))
    ]
    beyond = [
        other for other in same_side if other.numeric == word.numeric and get_extremity(other) > get_extremity(word)
    ]
    return ("is not", min(beyond, key=get_extremity)) if beyond else ("is present", None)


def _parse_number(raw: Any, column: Column) -> float | None:
    try:
        if column.kind == "date":
            value = float((np.datetime64(str(raw).strip(), "s") - np.datetime64(0, "s")) / np.timedelta64(1, "D"))
        elif column.kind == "time" and ":" in str(raw):
            value = sum(float(part) / 60**index for index, part in enumerate(str(raw).split(":")))
        elif column.unit and column.unit in str(raw):
            value = float(Decimal(str(raw).replace(column.unit, "")) / Decimal(column.to_display_unit(1)))
        else:
            value = float(raw)
    except TypeError, ValueError, InvalidOperation:
        return None
    return value if math.isfinite(value) else None


def _parse_numeric_word(
    relation: Relation, raw: Any, column: Column, words: Sequence[Word], where: str
) -> tuple[Relation, Word]:
    items = raw if _is_list(raw) else [raw]
    values = [value for item in items if (value := _parse_number(item, column)) is not None]
    if len(values) < len(items):
        invalid = next(item for item in items if _parse_number(item, column) is None)
        raise _create_unknown_word_error(invalid, column, [word.name for word in words], where)
    if relation not in BOUND_RELATIONS and set(values) <= set(column.codes):
        return relation, create_code_word(column, values)
    is_sorted = values == sorted(values, reverse=relation == "is at most")
    if is_sorted and relation in BOUND_RELATIONS and len(values) <= 2:
        is_lower_bound = relation == "is at least"
        if len(values) == 1:
            return "is", create_range_word(column, *((values[0], None) if is_lower_bound else (None, values[0])))
        slope = (min(values), max(values))
        return "is", create_numeric_word(column, *((slope, None) if is_lower_bound else (None, slope)))
    if is_sorted and relation not in BOUND_RELATIONS and len(values) <= 2:
        return relation, create_range_word(column, values[0], values[-1])
    if is_sorted and relation not in BOUND_RELATIONS and len(values) == 4:
        return relation, create_numeric_word(column, (values[0], values[1]), (values[2], values[3]))
    if relation in BOUND_RELATIONS:
        raise InputError(f"{where}: {relation!r} takes one number, or [where it starts to hold, where it holds fully].")
    raise InputError(f"{where}: {relation!r} takes one number, a range as [lowest, highest], or four rising numbers.")


def _serialize_numeric_word(relation: Relation, word: Word, column: Column) -> tuple[Relation, ConditionPart] | None:
    """Return the relation and its numbers, or None if only the word's name can express the condition."""
    rises = None if relation == "is at most" else word.rises
    falls = None if relation == "is at least" else word.falls
    negated = relation == "is not"
    if rises and falls:
        crisp = is_crisp(rises, column) and is_crisp(falls, column) and not {rises[1], falls[0]} <= set(column.codes)
        points = list(dict.fromkeys([rises[1], falls[0]])) if crisp else [*rises, *falls]
        return relation, _unwrap_singleton([column.format_value(point) for point in points])
    slope = rises or falls
    if slope is None or (negated and slope[0] == slope[1]):
        return None
    is_increasing = bool(rises) != negated
    points = list(slope if is_increasing else reversed(slope))[is_crisp(slope, column) :]
    texts = [column.format_value(point) for point in points]
    return "is at least" if is_increasing else "is at most", _unwrap_singleton(texts)


def _parse_custom_word(name: str, raw: Any, column: Column) -> Word:
    prefix = f"The word {name!r} of {column.name!r}"
    items = raw if _is_list(raw) else [raw]
    points = [value for item in items if (value := _parse_number(item, column)) is not None]
    if not name or len(points) != len(items) or len(points) not in (2, 4):
        raise InputError(
            f"{prefix} needs two {column.kind}s, where it starts to hold and where it holds fully, as in "
            "high: [145, 150]. A word with two sides needs four."
        )
    if len(points) == 4:
        if points != sorted(points):
            raise InputError(f"{prefix} needs its four {column.kind}s from lowest to highest.")
        return Word(name, (points[0], points[1]), (points[2], points[3]))
    start, full = points
    named_side = ("high" in name.casefold().split()) - ("low" in name.casefold().split())
    side = (start < full) - (start > full) or named_side
    if not side:
        raise InputError(f"{prefix} needs two different {column.kind}s, to show on which side it holds.")
    if side == -named_side:
        raise InputError(
            f"{prefix} would hold {'above' if side > 0 else 'below'} {column.format_value(full)}. Give first where "
            "it starts to hold, and then where it holds fully: "
            f"[{column.format_value(full)}, {column.format_value(start)}]."
        )
    return Word(name, rises=(start, full)) if side > 0 else Word(name, falls=(full, start))
