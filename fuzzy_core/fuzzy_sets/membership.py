"""Words, conditions, and the membership degrees of values in them."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from fuzzy_core.dataset.columns import Column
from fuzzy_core.numerics import kernel

Relation = Literal["is", "is not", "is at least", "is at most", "is missing", "is present"]
Curve = Literal["s", "linear"]
CATEGORY_CODE_COUNT = 256


class Word(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A fuzzy set in a column's units, a set of its categories, or a set of its special codes.

    Membership goes from 0 to 1 across `rises` and back to 0 across `falls`. A word without one is open on that side.
    """

    name: str
    rises: tuple[float, float] | None = None
    falls: tuple[float, float] | None = None
    categories: tuple[str, ...] = ()
    others: bool = False  # Whether it includes all unlisted categories.
    codes: tuple[float, ...] = ()  # A word for special codes holds for no ordinary number.
    numeric: bool = False  # Whether it is named after its corners, as in "2 or more".

    def get_corners(self) -> tuple[float, float, float, float]:
        return (*(self.rises or (-np.inf, -np.inf)), *(self.falls or (np.inf, np.inf)))


class Condition(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, order=True):
    column: str
    relation: Relation
    word: str = ""

    def to_parts(self) -> list[str]:
        return [self.column, self.relation, self.word] if self.word else [self.column, self.relation]

    def to_text(self) -> str:
        return " ".join(self.to_parts())


class ConditionArrays(NamedTuple):
    """Conditions compiled for kernels. A missing value satisfies only "is missing"."""

    column_indices: np.ndarray  # [conditions]: a row of the matrix of values.
    corners: np.ndarray  # [conditions, 4]
    crisp_indices: np.ndarray  # [conditions]: a row of `category_masks` for a category, else -1.
    category_masks: np.ndarray  # bool [crisp conditions, CATEGORY_CODE_COUNT]
    missing_degrees: np.ndarray  # [conditions]
    is_negated: np.ndarray  # bool [conditions]: whether an ordinary value's degree is complemented.
    special_codes: np.ndarray  # [conditions, code]: the column's special codes, padded with NaN.
    code_degrees: np.ndarray  # [conditions, code]
    is_s_curve: bool

    def compute_degrees(self, values: np.ndarray) -> np.ndarray:
        """Return the degrees [condition, row] of float64 `values` [column, row]."""
        return _compute_degrees(values, *self)


def compile_conditions(
    conditions: Sequence[Condition], columns: Sequence[Column], words: Mapping[str, Sequence[Word]], curve: Curve
) -> ConditionArrays:
    index_of = {column.name: code_index for code_index, column in enumerate(columns)}
    word_of = {(name, word.name): word for name in index_of for word in words.get(name, ())}
    corners, crisp = np.empty((len(conditions), 4)), np.full(len(conditions), -1)
    masks: list[np.ndarray] = []
    codes = np.full((len(conditions), max((len(column.codes) for column in columns), default=0)), np.nan)
    code_degrees = np.zeros(codes.shape)
    for index, condition in enumerate(conditions):
        column = columns[index_of[condition.column]]
        word = word_of[column.name, condition.word] if condition.word else Word("")
        corners[index] = np.nan if word.codes else word.get_corners()
        if column.codes:
            codes[index, : len(column.codes)] = column.codes
            matches = [_matches_special_code(condition, word, code) for code in column.codes]
            code_degrees[index, : len(column.codes)] = matches
        if condition.word and column.kind == "category":
            crisp[index] = len(masks)
            masks.append(_build_category_mask(condition.relation, word, column))
    relations = np.array([condition.relation for condition in conditions], str)
    corners[relations == "is at most", :2] = -np.inf
    corners[relations == "is at least", 2:] = np.inf
    corners[relations == "is missing"] = np.nan
    indices = np.array([index_of[condition.column] for condition in conditions], np.int64)
    mask_table = np.array(masks, bool).reshape(-1, CATEGORY_CODE_COUNT)
    missing_degrees = (relations == "is missing").astype(float)
    negated = (relations == "is not") & (crisp < 0)
    return ConditionArrays(
        indices, corners, crisp, mask_table, missing_degrees, negated, codes, code_degrees, curve == "s"
    )


def _matches_special_code(condition: Condition, word: Word, code: float) -> bool:
    if word.codes:
        return (code in word.codes) != (condition.relation == "is not")
    return condition.relation == "is present"


def get_matching_categories(relation: Relation, word: Word, column: Column) -> tuple[str, ...]:
    """Return the categories of `word`, extended along `column.levels` for "is at least" and "is at most"."""
    if relation == "is at least":
        return column.levels[column.levels.index(word.categories[0]) :]
    if relation == "is at most":
        return column.levels[: column.levels.index(word.categories[-1]) + 1]
    return word.categories


def _build_category_mask(relation: Relation, word: Word, column: Column) -> np.ndarray:
    mask = np.zeros(CATEGORY_CODE_COUNT, bool)
    for category in get_matching_categories(relation, word, column):
        mask[int(column.get_category_code(category))] = True
    mask[column.other_code] = word.others
    return mask != (relation == "is not")


def compute_crossover_points(corners: Sequence[float], curve: Curve) -> tuple[float, float]:
    """Return the bounds of the interval on which membership is at least 0.5."""
    fraction = 1 - np.sqrt(3 / 8) if curve == "s" else 0.5
    start, top, edge, end = corners
    low = top if start == top else start + fraction * (top - start)
    return float(low), float(edge if edge == end else edge + fraction * (end - edge))


@kernel
def evaluate_s_curve(t: float) -> float:
    """Evaluate the S function of Du et al. (2020), whose inflection point is at t = 0.25."""
    return 4 * t * t if t <= 0.25 else 1 - (1 - t) * (1 - t) * (4 / 3)


@kernel
def _compute_degree(value: float, start: float, top: float, edge: float, end: float, is_s_curve: bool) -> float:
    """Return the membership of `value`: on the rising slope if it is below `top`, else on the falling one."""
    rising = value < top
    position = (value - (start if rising else edge)) / (top - start if rising else end - edge)
    position = position if position > 0 else 0.0  # An open side gives NaN, and so 0.
    position = position if position < 1 else 1.0
    if is_s_curve:
        position = evaluate_s_curve(position)
    return position if rising else 1 - position


@kernel
def fill_membership_tables(
    tables: np.ndarray,
    full_membership: int,
    corners: np.ndarray,
    terms: np.ndarray,
    values: np.ndarray,
    bin_counts: np.ndarray,
    is_s_curve: bool,
) -> None:
    """Write the rounded degrees of `terms` to `tables` [individual, term, bin], except where `values` is NaN.

    `corners` is by [individual, column, word, 4], and `terms` by [column, word]. `values` is by [column, bin], and only
    its first `bin_counts` bins are read. A word with NaN corners is skipped.
    """
    for individual in range(len(tables)):
        for column in range(terms.shape[0]):
            for word in range(terms.shape[1]):
                start, top = corners[individual, column, word, 0], corners[individual, column, word, 1]
                edge, end = corners[individual, column, word, 2], corners[individual, column, word, 3]
                term = terms[column, word]
                for bin_ in range(bin_counts[column] if top == top else 0):
                    value, previous = values[column, bin_], np.int32(tables[individual, term, bin_])
                    degree = np.int32(_compute_degree(value, start, top, edge, end, is_s_curve) * full_membership + 0.5)
                    tables[individual, term, bin_] = degree if value == value else previous


@kernel
def _compute_degrees(
    values: np.ndarray,
    column: np.ndarray,
    corners: np.ndarray,
    crisp: np.ndarray,
    masks: np.ndarray,
    missing_degrees: np.ndarray,
    negated: np.ndarray,
    codes: np.ndarray,
    code_degrees: np.ndarray,
    is_s_curve: bool,
) -> np.ndarray:
    """Return the degrees [condition, row], given `values` [column, row] and the fields of `ConditionArrays`."""
    degrees = np.empty((len(column), values.shape[1]))
    for index in range(len(column)):
        cells, out, fill = values[column[index]], degrees[index], missing_degrees[index]
        start, top, edge, end = corners[index, 0], corners[index, 1], corners[index, 2], corners[index, 3]
        if crisp[index] >= 0:
            mask = masks[crisp[index]]
            for row in range(len(cells)):
                out[row] = mask[np.uint8(cells[row])] if cells[row] == cells[row] else fill
        elif top != top or edge != edge:  # NaN corners: no value meets the condition.
            for row in range(len(cells)):
                out[row] = 0.0 if cells[row] == cells[row] else fill
        else:
            for row in range(len(cells)):
                value = cells[row]
                out[row] = _compute_degree(value, start, top, edge, end, is_s_curve) if value == value else fill
        if negated[index]:
            for row in range(len(cells)):
                out[row] = 1 - out[row] if cells[row] == cells[row] else fill
        for code_index in range(codes.shape[1]):
            code, degree = codes[index, code_index], code_degrees[index, code_index]
            for row in range(len(cells) if code == code else 0):
                out[row] = degree if cells[row] == code else out[row]
    return degrees
