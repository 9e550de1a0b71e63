"""Differences between two scorecards' main effects, column by column.

Two fits place their words at different values and may choose different reference lines, so their rules do not
correspond. The effects are therefore compared as functions of the column, each relative to its mean.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.fuzzy_sets.membership import compile_conditions
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import MainEffect, RuleBase

ChangeStatus = Literal["kept", "changed", "added", "dropped"]
CHANGE_STATUSES: tuple[ChangeStatus, ...] = ("kept", "changed", "added", "dropped")
EFFECT_TOLERANCE = 0.25  # A smaller relative change of an effect is refitting noise, and counts as "kept".
MIN_CHANGE_SHARE = 0.05  # Of the widest main effect's range. A smaller change in a weak column counts as "kept".

Value = float | str | None  # A number, a category, or None for a missing value.


class ColumnChange(NamedTuple):
    """One column's main effect in two models. Effects are on the raw scale, by [value, output]."""

    column: str
    status: ChangeStatus
    values: list[str]  # Where a word of either model holds fully; or each category. Then special codes and missing.
    old_effects: np.ndarray
    new_effects: np.ndarray

    @property
    def changes(self) -> np.ndarray:
        """The largest absolute change among the outputs, by [value]."""
        return np.abs(self.new_effects - self.old_effects).max(axis=1)


def diff_columns(old: Model, new: Model, output_order: Sequence[int] | None) -> list[ColumnChange]:
    """Compare the main effects, with the largest change first. Return none unless both models can be compared so.

    `output_order` has the index in `new` of each class of `old`, or is None if their classes differ.
    """
    before, after = old.predictor, new.predictor
    if not (isinstance(before, RuleBase) and isinstance(after, RuleBase)) or output_order is None:
        return []
    are_scorecards = ModelFormatter(old).is_scorecard and ModelFormatter(new).is_scorecard
    if not are_scorecards or before.inference.link != after.inference.link:
        return []
    names = dict.fromkeys(effect.column for base in (after, before) for effect in base.main_effects)
    ranges = [np.ptp(b.get_line_effects(e), axis=0).max() for b in (before, after) for e in b.main_effects]
    min_change = MIN_CHANGE_SHARE * max(ranges, default=0.0)
    changes = [_compare_column(name, old, new, output_order, min_change) for name in names]
    return sorted(changes, key=lambda change: -change.changes.max())


def _compare_column(name: str, old: Model, new: Model, output_order: Sequence[int], min_change: float) -> ColumnChange:
    sides = [_ColumnEffect(model, name) for model in (old, new)]
    present = [side for side in sides if side.effect]
    texts = {value: side.format_value(value) for side in present for value in side.list_values()}
    codes = {code for side in present for code in side.column.codes}
    values = sorted(texts, key=lambda v: (v is None, isinstance(v, str), v in codes, v if isinstance(v, float) else 0))
    before, after = (side.compute_effects(values) for side in sides)
    after = after[:, output_order] if after.shape[1] > 1 else after * (-1 if output_order[:1] == [1] else 1)
    status: ChangeStatus = "added" if not sides[0].effect else "dropped"
    if len(present) == 2:
        spread = max(np.ptp(effects, axis=0).max() for effects in (before, after))
        change = np.ptp(after - before, axis=0).max()
        status = "changed" if change > max(EFFECT_TOLERANCE * spread, min_change) else "kept"
    return ColumnChange(name, status, [texts[value] for value in values], before, after)


class _ColumnEffect:
    """A model's main effect on one column, which may be absent."""

    def __init__(self, model: Model, name: str) -> None:
        self._formatter = ModelFormatter(model)
        self._base = self._formatter.rule_base
        self.effect: MainEffect | None = next((e for e in self._base.main_effects if e.column == name), None)
        self.column = self._formatter.columns.get(name) or Column(name, "number")

    def list_values(self) -> list[Value]:
        column = self.column
        conditions = [line.condition for line in self.effect.lines if line.condition] if self.effect else []
        words = [self._base.get_word(condition) for condition in conditions if condition.word]
        corners = [float(corner) for word in words for corner in word.get_corners() if math.isfinite(corner)]
        values: list[Value] = [*corners, *column.codes, *(column.levels or column.categories)]
        return [*values, None] if column.blanks else values

    def format_value(self, value: Value) -> str:
        if isinstance(value, str):
            return self._formatter.format_word(self.column.name, value)
        return self._formatter.format_quantity(self.column.name, math.nan if value is None else value)

    def compute_effects(self, values: Sequence[Value]) -> np.ndarray:
        """Return the effects by [value, output], less their training mean. A value without a line has that mean."""
        base, effect, column = self._base, self.effect, self.column
        if effect is None:
            return np.zeros((len(values), base.output_count))
        conditions = [line.condition for line in effect.lines if line.condition]
        cells = np.array([list(map(self._encode_value, values))], float)
        degrees = compile_conditions(conditions, [column], base.words, base.curve).compute_degrees(cells)
        line_effects = base.get_line_effects(effect)
        shares = np.array([line.share for line in effect.lines])
        effects = degrees.T @ line_effects[: len(conditions)] - shares @ line_effects / (shares.sum() or 1)
        effects[~degrees.any(axis=0) & (len(conditions) == len(effect.lines))] = 0
        # Adding one amount to every class changes no probability.
        return effects - (effects @ base.prior)[:, None] if base.output_count > 1 else effects

    def _encode_value(self, value: Value) -> float:
        if value is None or isinstance(value, str) == self.column.is_numeric:
            return math.nan
        return self.column.get_category_code(value) if isinstance(value, str) else value
