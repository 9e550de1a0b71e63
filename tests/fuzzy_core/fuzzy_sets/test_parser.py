import numpy as np
import pytest

from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Word, compile_conditions
from fuzzy_core.fuzzy_sets.parser import (
    get_monotone_direction,
    parse_condition,
    parse_custom_words,
    serialize_condition,
)

COLUMNS = {
    column.name: column
    for column in (
        Column("late", "number", 0, 9, whole=True, codes=(-8.0, -7.0)),
        Column("debt", "number", 0, 10),
        Column("day", "date", 0, 20_000, whole=True),
        Column("grade", "category", categories=("B", "A", "C", "7"), levels=("A", "B", "C", "7")),
        Column("job", "category", categories=("x", "y", "x or y"), pooled=True),
    )
}
SHOULDERS = (
    *(Word(name, falls=(at, at + 1)) for at, name in enumerate(["extremely low", "very low", "low", "slightly low"])),
    Word("medium", (3, 4), (5, 6)),
    *(Word(n, rises=(at, at + 1)) for at, n in enumerate(["slightly high", "high", "very high", "extremely high"], 5)),
)


def parse_parts(parts):
    column = COLUMNS[parts[0]]
    words = SHOULDERS if column.name == "debt" else ()
    condition, word = parse_condition(parts, column, words)
    return condition, column, (*words, word) if word else words


@pytest.mark.parametrize(
    ("parts", "values", "degrees", "direction"),
    [
        (["late", "is at least", 2], [1, 2, 9, -7, np.nan], [0, 1, 1, 0, 0], 1),
        (["late", "is at most", "1"], [1, 2, -7], [1, 0, 0], -1),
        (["late", "is at least", [0, 4]], [0, 1, 4], [0, 0.25, 1], 1),
        (["late", "is at most", [4, 0]], [0, 1, 4], [1, 0.75, 0], -1),
        (["late", "is", 3], [2, 3, 4], [0, 1, 0], 0),
        (["late", "is not", [2, 3]], [1, 2, 3, 4, -7], [1, 0, 0, 1, 0], 0),
        (["late", "is", -7], [-7, -8, 0], [1, 0, 0], None),
        (["late", "is", [-7, -8]], [-7, -8, 0], [1, 1, 0], None),
        (["debt", "is at least", 2.5], [2.499, 2.5], [0, 1], 1),
        (["debt", "is at most", 2.5], [2.5, 2.501], [1, 0], -1),
        (["debt", "is", [1, 2, 3, 5]], [1.5, 2.5, 4], [0.5, 1, 0.5], 0),
        (["debt", "is not", "HIGH"], [6, 6.5, 7], [1, 0.5, 0], -1),
        (["day", "is at least", "1970-01-11"], [9, 10], [0, 1], 1),
        (["grade", "is at least", "b"], [0, 1, 2, 3, 4], [1, 0, 1, 1, 0], 1),
        (["grade", "is not", 7], [0, 3], [1, 0], -1),
        (["grade", "is", ["C", "A"]], [0, 1, 2], [0, 1, 1], 0),
        (["job", "is", ["y", "x"]], [0, 1, 2], [1, 1, 0], 0),
        (["job", "is", "x or y"], [0, 1, 2], [0, 0, 1], 0),
        (["job", "is", ["x", "another value"]], [0, 1, 3], [1, 0, 1], 0),
    ],
)
def test_parse_condition_degrees_and_round_trip(parts, values, degrees, direction):
    condition, column, words = parse_parts(parts)
    arrays = compile_conditions([condition], [column], {column.name: words}, "linear")
    assert arrays.compute_degrees(np.array([values], float))[0].tolist() == degrees
    word = next(word for word in words if word.name == condition.word)
    assert get_monotone_direction(condition.relation, word, column) == direction
    written = serialize_condition(condition, column, words)
    assert parse_parts(written) == (condition, column, words)
    assert parse_condition(written, column, words) == (condition, None)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ("is at least, low", "is not very low"),
        ("is at least, very low", "is not extremely low"),
        ("is at most, slightly high", "is not high"),
        ("is, highest", "is extremely high"),
        ("is at most, lowest", "is extremely low"),
        ("is at least, high", "is high"),
        ("is, slightly high", "is at least slightly high"),
        ("is at most, medium", "is at most medium"),
        ("is at least, lowest", "is present"),
    ],
)
def test_parse_condition_canonicalizes_one_sided_words(parts, expected):
    assert parse_parts(["debt", *parts.split(", ")])[0].to_text() == f"debt {expected}"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["debt", "is", "hihg"], "Did you mean 'high'"),
        (["debt", "is", "nan"], "uses the word 'nan'"),
        (["debt", "is", [3, 1]], "lowest, highest"),
        (["debt", "is at least", [3, 1]], "where it starts to hold"),
        (["debt", "is", []], "needs a word"),
        (["debt"], "must be"),
        (["job", "is at least", "x"], "cannot say 'is at least'"),
        (["job", "is", ["x", "z"]], "uses the word 'z'"),
        (["grade", "is at most", ["A", "B"]], "one level"),
    ],
)
def test_parse_condition_error_messages(parts, message):
    with pytest.raises(InputError, match=message):
        parse_parts(parts)


def test_parse_custom_words_sorted():
    words = parse_custom_words(COLUMNS["debt"], {"high": ["7", 8], "fine": [2, 3, 7, 8], "low": [3, 3]})
    assert words == (Word("low", falls=(3, 3)), Word("fine", (2, 3), (7, 8)), Word("high", rises=(7, 8)))


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        ("debt", {"low": [1, 2]}, r"would hold above 2.*\[2, 1\]"),
        ("debt", {"odd": [2, 2]}, "two different"),
        ("debt", {"low": 3}, "needs two numbers"),
        ("debt", {"fine": [1, 3, 2, 4]}, "lowest to highest"),
        ("debt", {}, "must look like"),
        ("job", {"low": [2, 1]}, "numbers or dates"),
    ],
)
def test_parse_custom_words_rejects_invalid_spec(name, spec, message):
    with pytest.raises(InputError, match=message):
        parse_custom_words(COLUMNS[name], spec)
