"""Find the smallest change of one column that flips a decision.

Each column is searched on a grid over its training range, which is finer where a membership function slopes. The
nearest flip on each side is bracketed, refined, and rounded to a value that also flips the decision. Each stage scores
all columns in one batch, since a call of the scorer costs as much as hundreds of rows.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.targets import Label
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model, Scorer
from fuzzy_core.rounding import count_decimals, round_toward

GRID_STEPS = 64  # Over a column's range, and in each refinement round.
MIN_SLOPE_GRID_STEPS = 16  # Between two corners of a membership function.
REFINEMENT_ROUNDS = 3
GRID_FRACTIONS = np.arange(GRID_STEPS + 1) / GRID_STEPS
ROUNDING_ATTEMPTS = 4
MAX_OVERSHOOT = 0.01  # The distance of a rounded value past the flip, as a fraction of the change.


class Counterfactual(NamedTuple):
    column: str
    old: str
    new: str
    value: float | str  # `new` as a number, as days since 1970, or as a category.
    size: float  # As a fraction of the training range; 1 for another category or a filled missing value.
    prediction: Label


class _SearchGrid(NamedTuple):
    """The trial values of all columns, concatenated."""

    column_indices: np.ndarray  # [trial]
    values: np.ndarray  # [trial], ascending within a column.
    column_offsets: list[int]  # [column + 1]: the index of each column's first trial.


class _FlipBracket(NamedTuple):
    """An interval in which the decision flips, searching outward from `origin`."""

    column_index: int
    origin: float
    unflipped_value: float
    flipped_value: float
    label: int  # The predicted class at `flipped_value`.


_SEARCH_GRID_CACHE: WeakKeyDictionary[Scorer, _SearchGrid] = WeakKeyDictionary()


class _RowPerturber:
    def __init__(self, model: Model, values: np.ndarray) -> None:
        self.model = model
        self.values = values
        self.columns = model.scorer.columns

    def predict_trials(self, column_indices: np.ndarray, trials: np.ndarray) -> tuple[int, np.ndarray]:
        """Return the row's class, and its class with each trial value substituted. Special codes never flip it."""
        rows = np.repeat(self.values[:, None], len(trials) + 1, axis=1)
        rows[column_indices, np.arange(len(trials))] = trials
        labels = self.model.choose_labels(self.model.scorer(rows)[0])
        original_label, labels = int(labels[-1]), labels[:-1]
        for index, column in enumerate(self.columns):
            for code in column.codes:
                labels[(column_indices == index) & (trials == code)] = original_label
        return original_label, labels

    def find_first_flips(self, brackets: list[_FlipBracket], trials: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield the index and class of each bracket's first trial that flips, or -1 and the bracket's class."""
        column_indices = np.repeat([bracket.column_index for bracket in brackets], trials.shape[1])
        original_label, labels = self.predict_trials(column_indices, trials.ravel())
        trial_labels = labels.reshape(trials.shape)
        for bracket, candidates, first in zip(
            brackets, trial_labels, (trial_labels != original_label).argmax(axis=1).tolist(), strict=True
        ):
            yield (first, int(candidates[first])) if candidates[first] != original_label else (-1, bracket.label)


def find_counterfactuals(
    formatter: ModelFormatter, values: np.ndarray, cells: Mapping[str, str]
) -> list[Counterfactual]:
    """Return the smallest flipping change of each column but `immutable_columns`, in ascending order of size."""
    perturber = _RowPerturber(formatter.model, values)
    immutable = formatter.model.settings.get("immutable_columns") or ()
    brackets = [b for b in _find_coarse_brackets(perturber) if perturber.columns[b.column_index].name not in immutable]
    exact = [bracket for bracket in brackets if bracket.unflipped_value == bracket.flipped_value]
    inexact = [bracket for bracket in brackets if bracket.unflipped_value != bracket.flipped_value]
    brackets = exact + _round_brackets(perturber, _refine_brackets(perturber, inexact))
    nearest: dict[int, _FlipBracket] = {}
    for bracket in sorted(brackets, key=lambda b: (b.column_index, abs(b.flipped_value - b.origin), b.flipped_value)):
        nearest.setdefault(bracket.column_index, bracket)
    changes = []
    for index, bracket in nearest.items():
        column = perturber.columns[index]
        text = formatter.format_quantity(column.name, bracket.flipped_value)
        new = bracket.flipped_value if column.is_numeric else text
        size = _compute_change_size(column, float(values[index]), bracket.flipped_value)
        prediction = formatter.model.classes[bracket.label]
        changes.append(Counterfactual(column.name, cells[column.name], text, new, size, prediction))
    return sorted(changes, key=lambda change: change.size)


def _compute_change_size(column: Column, old: float, new: float) -> float:
    if column.low is None or column.high is None or column.low == column.high:
        return 1.0
    return abs(new - old) / (column.high - column.low) if math.isfinite(old) and old not in column.codes else 1.0


def _get_search_grid(scorer: Scorer) -> _SearchGrid:
    if scorer not in _SEARCH_GRID_CACHE:
        grids = [_build_column_grid(column, _get_column_slopes(scorer, j)) for j, column in enumerate(scorer.columns)]
        sizes = [len(grid) for grid in grids]
        column_indices = np.repeat(np.arange(len(grids)), sizes)
        values = np.concatenate([np.empty(0), *grids])
        _SEARCH_GRID_CACHE[scorer] = _SearchGrid(column_indices, values, np.cumsum([0, *sizes]).tolist())
    return _SEARCH_GRID_CACHE[scorer]


def _get_column_slopes(scorer: Scorer, index: int) -> np.ndarray:
    """Return the intervals in which the column can affect the score, by [slope, (start, end)]."""
    if not isinstance(scorer, RuleScorer):
        return np.array([[-np.inf, np.inf]])
    return scorer.condition_arrays.corners[scorer.condition_arrays.column_indices == index].reshape(-1, 2)


def _build_column_grid(column: Column, slopes: np.ndarray) -> np.ndarray:
    if column.low is None or column.high is None:
        return np.arange(len(column.categories), dtype=float)
    low, high = column.low, column.high
    knots = sorted({low, high, *slopes[(slopes > low) & (slopes < high)].tolist()})
    segments = [np.array(knots)]
    for start, end in pairwise(knots):
        is_sloping = ((slopes[:, 0] < end) & (slopes[:, 1] > start)).any()
        fraction = (end / 2 - start / 2) / (high / 2 - low / 2)  # Halved to avoid overflow.
        steps = max(MIN_SLOPE_GRID_STEPS, round(GRID_STEPS * fraction)) if is_sloping else 2
        segments.append(_interpolate_linearly(start, end, np.arange(1, steps) / steps))
    grid = np.concatenate(segments)
    return np.unique(np.rint(grid) if column.whole else grid)


def _interpolate_linearly(start: float | np.ndarray, end: float | np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return start * (1 - fractions) + end * fractions


def _get_search_origin(column: Column, old: float) -> float:
    """Return `old` clipped to the training range, or the range's midpoint for a missing value or special code."""
    if column.low is None or column.high is None:
        return old
    if math.isnan(old) or old in column.codes:
        middle = column.low / 2 + column.high / 2
        return float(round(middle)) if column.whole else middle
    return min(max(old, column.low), column.high)


def _find_coarse_brackets(perturber: _RowPerturber) -> Iterator[_FlipBracket]:
    """Yield the nearest flip on the grid on each side of each column's origin."""
    grid = _get_search_grid(perturber.model.scorer)
    origins = list(map(_get_search_origin, perturber.columns, perturber.values.tolist(), strict=True))
    column_indices = np.concatenate([grid.column_indices, np.arange(len(origins))])
    original, labels = perturber.predict_trials(column_indices, np.concatenate([grid.values, origins]))
    for index in set(column_indices[labels != original].tolist()):
        span = slice(grid.column_offsets[index], grid.column_offsets[index + 1])
        trials = list(zip(grid.values[span].tolist(), labels[span].tolist(), strict=True))
        origin, origin_label = origins[index], int(labels[len(grid.column_indices) + index])
        if not perturber.columns[index].is_numeric:
            code, label = next(trial for trial in trials if trial[1] != original)
            yield _FlipBracket(index, code, code, code, label)
        elif origin_label != original:
            yield _FlipBracket(index, origin, origin, origin, origin_label)
        else:
            for side in ([t for t in reversed(trials) if t[0] < origin], [t for t in trials if t[0] > origin]):
                steps = pairwise([(origin, original), *side])
                flips = ((previous, value, label) for (previous, _), (value, label) in steps if label != original)
                if flip := next(flips, None):
                    yield _FlipBracket(index, origin, *flip)


def _refine_brackets(perturber: _RowPerturber, brackets: list[_FlipBracket]) -> list[_FlipBracket]:
    is_integer = np.array([[perturber.columns[b.column_index].whole] for b in brackets], bool)
    for _ in range(REFINEMENT_ROUNDS):
        gaps = np.array([[abs(b.flipped_value - b.unflipped_value)] for b in brackets])
        if (is_integer & (gaps <= 1)).all():
            break
        ends = np.array([(b.unflipped_value, b.flipped_value) for b in brackets])
        trials = _interpolate_linearly(ends[:, :1], ends[:, 1:], GRID_FRACTIONS)
        np.rint(trials, out=trials, where=is_integer)
        flips = perturber.find_first_flips(brackets, trials)
        brackets = [
            _FlipBracket(b.column_index, b.origin, float(values[max(first - 1, 0)]), float(values[first]), label)
            for b, values, (first, label) in zip(brackets, trials, flips, strict=True)
        ]
    return brackets


def _round_brackets(perturber: _RowPerturber, brackets: list[_FlipBracket]) -> list[_FlipBracket]:
    """Move each `flipped_value` outward to the number with the fewest digits that still flips the decision."""
    integer_brackets = [b for b in brackets if perturber.columns[b.column_index].whole]
    brackets = [b for b in brackets if not perturber.columns[b.column_index].whole]
    if not brackets:
        return integer_brackets
    trials = [[*_iter_rounded_candidates(b, perturber.columns[b.column_index]), b.flipped_value] for b in brackets]
    flips = perturber.find_first_flips(brackets, np.array(trials))
    return integer_brackets + [
        b._replace(flipped_value=candidates[first], label=label)
        for b, candidates, (first, label) in zip(brackets, trials, flips, strict=True)
    ]


def _iter_rounded_candidates(bracket: _FlipBracket, column: Column) -> Iterator[float]:
    direction = 1 if bracket.flipped_value > bracket.origin else -1
    min_change = MAX_OVERSHOOT * ((column.high or 0) - (column.low or 0))
    min_digits = count_decimals(MAX_OVERSHOOT * max(abs(bracket.flipped_value - bracket.origin), min_change), 1)
    for digits in range(min_digits, min_digits + ROUNDING_ATTEMPTS):
        yield round_toward(bracket.flipped_value, direction, digits)
