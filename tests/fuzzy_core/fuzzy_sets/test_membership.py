import numpy as np
import pytest

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Condition, Word, compile_conditions

SCORE = Column("score", "number", 0, 100, codes=(-8.0, -7.0))
GRADE = Column("grade", "category", categories=("bad", "fair", "good"), levels=("good", "fair", "bad"))
WORDS = {
    "score": [Word("low", falls=(20, 40)), Word("-7", codes=(-7.0,))],
    "grade": [Word("fair", categories=("fair",))],
}


def evaluate_condition(column, relation, word, cells):
    arrays = compile_conditions([Condition(column.name, relation, word)], [column], WORDS, "linear")
    return arrays.compute_degrees(np.array([cells], float))[0].tolist()


@pytest.mark.parametrize(
    ("relation", "word", "expected"),
    [
        ("is", "low", [0, 0, 1, 0.75, 0, 0]),
        ("is not", "low", [0, 0, 0, 0.25, 1, 0]),
        ("is", "-7", [0, 1, 0, 0, 0, 0]),
        ("is not", "-7", [1, 0, 1, 1, 1, 0]),
        ("is present", "", [1, 1, 1, 1, 1, 0]),
        ("is missing", "", [0, 0, 0, 0, 0, 1]),
    ],
)
def test_degrees_special_codes(relation, word, expected):
    assert evaluate_condition(SCORE, relation, word, [-8, -7, 10, 25, 90, np.nan]) == expected


def test_degrees_follow_level_order():
    bad, fair, good, unlisted = range(4)
    assert evaluate_condition(GRADE, "is at least", "fair", [good, fair, bad, unlisted, np.nan]) == [0, 1, 1, 0, 0]
    assert evaluate_condition(GRADE, "is at most", "fair", [good, fair, bad, unlisted, np.nan]) == [1, 1, 0, 0, 0]
