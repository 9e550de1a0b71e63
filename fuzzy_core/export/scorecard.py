"""Describe a scorecard's lines and pair tables in a model's language, and tabulate them as data frames."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fuzzy_core.errors import InputError
from fuzzy_core.export.formatter import ModelFormatter, build_clause
from fuzzy_core.export.tables import CONFIDENCE_Z, Record, format_word_range, records_to_frame
from fuzzy_core.fuzzy_sets.membership import Condition, Word, compute_crossover_points, get_matching_categories
from fuzzy_core.fuzzy_sets.vocabulary import create_category_word, is_crisp
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import PointsCard, has_points
from fuzzy_core.model.rule_base import CATEGORIES_PER_LINE, MainEffect, PairTable, Rule, RuleBase

if TYPE_CHECKING:
    import pandas as pd

SCORECARD_FIELDS = ("column", "word", "values", "effect", "lower", "upper", "share", "observed")


class WordLabel(NamedTuple):
    """The text of one line of a main effect, or of one row or column of a pair table."""

    parts: list[str]  # The word, or its categories in groups of CATEGORIES_PER_LINE.
    core: str = ""  # Where the word holds fully. Empty if `parts` say that.
    counted_range: str = ""  # The values of the rows behind a numeric line's share and rates.

    @property
    def word(self) -> str:
        return " ".join(self.parts)

    @property
    def defined_word(self) -> str:
        return f"{self.word} ({self.core})" if self.core else self.word


def label_conditions(conditions: Sequence[Condition | None], formatter: ModelFormatter) -> list[WordLabel]:
    """Return the labels of a main effect's lines, or of one axis of a pair table."""
    base, translate = formatter.rule_base, formatter.format_message
    words = [base.get_effective_word(c) if c and c.word else Word("") for c in conditions]
    fuzzy = [word for word in words if word.rises or word.falls]
    is_partition = all(a.falls == b.rises for a, b in pairwise([Word(""), *fuzzy, Word("")]))
    listed = {category for word in words for category in word.categories}
    labels = []
    for condition, word, next_word in zip(conditions, words, [*words[1:], Word("")], strict=True):
        if condition is None:
            labels.append(WordLabel([translate("any other value")]))
        elif condition.word and condition.relation != "is not" and not formatter.columns[condition.column].is_numeric:
            labels.append(_label_categories(condition, word, listed, formatter))
        elif condition.relation != "is not" and (word.rises or word.falls):
            labels.append(_label_fuzzy_word(condition, word, next_word, is_partition, formatter))
        else:
            clause = build_clause(condition, formatter)
            label = WordLabel([clause.term], clause.definition)
            labels.append(WordLabel([label.defined_word]) if word.codes else label)
    return labels


def _label_categories(condition: Condition, word: Word, listed: set[str], formatter: ModelFormatter) -> WordLabel:
    """`listed` has the categories of all words in the same table. "Any other value" stands for a long remainder."""
    column = formatter.columns[condition.column]
    names = [formatter.format_word(column.name, c) for c in get_matching_categories(condition.relation, word, column)]
    if any("," in name for name in names):
        names = [f"“{name}”" for name in names]
    if word.others:
        is_abridged = len(names) >= CATEGORIES_PER_LINE and listed >= set(column.categories)
        names = [*([] if is_abridged else names), formatter.format_message("any other value")]
    starts = range(0, len(names), CATEGORIES_PER_LINE)
    parts = [", ".join(names[start : start + CATEGORIES_PER_LINE]) + "," * (start != starts[-1]) for start in starts]
    is_generated = word.name == create_category_word(column, word.categories, word.others).name
    is_renamed = word.name in formatter.model.phrasing.column_words.get(column.name, ())
    if (is_renamed or not is_generated) and [formatter.format_word(column.name, word.name)] != names:
        parts[0] = f"{formatter.format_word(column.name, word.name)}: {parts[0]}"
    return WordLabel(parts)


def _label_fuzzy_word(
    condition: Condition, word: Word, next_word: Word, is_partition: bool, formatter: ModelFormatter
) -> WordLabel:
    column = formatter.columns[condition.column]
    core = format_word_range(word, column.name, formatter)[0]
    if column.whole and (extreme := _find_extreme_core(word, column.low, column.high)) is not None:
        core = formatter.format_quantity(column.name, extreme)
    counted_range = _format_counted_range(word, next_word, column.name, formatter)
    name = core if word.numeric else formatter.format_term(condition)
    if not is_partition and not all(is_crisp(slope, column) for slope in (word.rises, word.falls) if slope):
        core = build_clause(condition, formatter).definition  # No neighbor tells where this word fades.
    return WordLabel([name], "" if core == name else core, counted_range)


def _find_extreme_core(word: Word, low: float | None, high: float | None) -> float | None:
    """Return 0 for a count's word "0 or less", 1 for a binary column's "1 or more", and otherwise None."""
    if low == 0 and word.falls and word.falls[0] == 0 and not word.rises:
        return 0.0
    return 1.0 if (low, high) == (0, 1) and word.rises and word.rises[1] == 1 and not word.falls else None


def _format_counted_range(word: Word, next_word: Word, name: str, formatter: ModelFormatter) -> str:
    """Format the values that count for `word`: where it holds at least half, unless the next word does too."""
    column, curve = formatter.columns[name], formatter.rule_base.curve
    low, high = (float(f"{bound:.12g}") for bound in compute_crossover_points(word.get_corners(), curve))
    includes_high = word.falls != next_word.rises
    if column.whole:
        low = float(np.ceil(low))
        high = float(np.floor(high) if includes_high else np.ceil(high) - 1)
        includes_high = True
        if column.low == 0:
            low, high = 0 if high == 0 else low, 1 if low == column.high == 1 else high
    translate, prefix = formatter.format_message, "date " * (column.kind != "number")
    start, end = (formatter.format_quantity(name, bound) if math.isfinite(bound) else "" for bound in (low, high))
    if not start:
        return translate(prefix + "up to" if includes_high else "date below" if prefix else "under", high=end)
    if not end:
        return translate(prefix + "from", low=start)
    if low == high:
        return start
    end = end if includes_high else translate("date below" if prefix else "under", high=end)
    return translate("between", low=start, high=end)


def _rank_condition(condition: Condition | None, base: RuleBase) -> int:
    """Return a sort key that puts "any other value" after the listed categories, and before missing values."""
    if condition is None or not condition.word:
        return 2
    word = base.get_word(condition)
    return 2 if word.codes else int(word.others)


def sort_main_effect(effect: MainEffect, base: RuleBase) -> MainEffect:
    """Return `effect` with its lines in reading order."""
    order = sorted(range(len(effect.lines)), key=lambda index: _rank_condition(effect.lines[index].condition, base))
    return MainEffect(effect.column, tuple(effect.lines[index] for index in order), order.index(effect.reference))


def sort_pair_table(table: PairTable, base: RuleBase) -> PairTable:
    """Return `table` with its rows and columns in reading order."""
    rank = partial(_rank_condition, base=base)
    return PairTable(tuple(sorted(table.rows, key=rank)), tuple(sorted(table.columns, key=rank)))


def label_main_effect(effect: MainEffect, formatter: ModelFormatter) -> list[WordLabel]:
    return label_conditions([line.condition for line in effect.lines], formatter)


def compute_line_margins(base: RuleBase, effect: MainEffect) -> np.ndarray:
    """Return the half-widths of the 95% intervals by [line, output], with NaN for an effect that has no interval."""
    margins = CONFIDENCE_Z * base.get_line_errors(effect)
    margins[(margins == 0) & (base.get_line_effects(effect) != 0)] = np.nan
    return margins


def find_cell_rules(base: RuleBase, table: PairTable) -> list[list[list[Rule]]]:
    """Return the rules of each cell, by [row][column]. A cell without an effect has none."""
    rules: dict[frozenset[Condition], list[Rule]] = {}
    for rule in base.rules:
        if rule.kind == "pair_table":
            rules.setdefault(frozenset(rule.conditions), []).append(rule)
    return [[rules.get(frozenset((row, column)), []) for column in table.columns] for row in table.rows]


def _create_scorecard_formatter(model: Model, language: str | None) -> ModelFormatter:
    formatter = ModelFormatter(model, language)
    if not formatter.is_scorecard:
        raise InputError(
            f"This {model.learner} model is a list of rules, not a scorecard. "
            "Use rules_table or format=text, or fit the hedge learner."
        )
    return formatter


def build_scorecard_frame(model: Model, language: str | None = None) -> pd.DataFrame:
    """Return a row for each line of each main effect, and with more than two classes for each class too."""
    formatter = _create_scorecard_formatter(model, language)
    base, records = formatter.rule_base, []
    card = PointsCard(model) if has_points(model) else None
    is_multiclass, is_logarithmic = base.output_count > 1, base.inference.link == "log"
    for effect in (sort_main_effect(effect, base) for effect in base.main_effects):
        effects, margins = base.get_line_effects(effect), compute_line_margins(base, effect)
        for index, (line, label) in enumerate(zip(effect.lines, label_main_effect(effect, formatter), strict=True)):
            rates = (line.rates or (math.nan,) * base.output_count)[-base.output_count :]
            for output, (size, margin, rate) in enumerate(zip(effects[index], margins[index], rates, strict=True)):
                texts = effect.column, label.word, label.counted_range or label.word
                figures = size, size - margin, size + margin, line.share, rate
                record: Record = dict(zip(SCORECARD_FIELDS, (*texts, *figures), strict=True))
                record |= {"points": int(card.to_points(size))} if card else {}
                record |= {"class": model.classes[output]} if is_multiclass else {}
                record |= {"relativity": np.exp(size)} if is_logarithmic else {}
                record |= {} if line.exposure is None else {"exposure": line.exposure}
                records.append(
                    record | {"holds_fully": label.core or label.word, "reference": index == effect.reference}
                )
    optional = ["points"] * bool(card) + ["class"] * is_multiclass + ["relativity"] * is_logarithmic
    return records_to_frame(records, [*SCORECARD_FIELDS, *optional, "holds_fully", "reference"], index_levels=0)


def build_pair_frames(model: Model, language: str | None = None) -> dict[tuple[str, str], pd.DataFrame]:
    """Return each pair table's effects on the raw scale, keyed by the columns of its rows and of its columns."""
    import pandas as pd

    formatter = _create_scorecard_formatter(model, language)
    base, frames = formatter.rule_base, {}
    for table in (sort_pair_table(table, base) for table in base.pair_tables):
        index, columns = (
            pd.Index([label.defined_word for label in label_conditions(axis, formatter)], name=axis[0].column)
            for axis in (table.rows, table.columns)
        )
        cells = find_cell_rules(base, table)
        effects = [[sum(base.get_effect(rule)[1] for rule in cell) for cell in row] for row in cells]
        frames[table.rows[0].column, table.columns[0].column] = pd.DataFrame(effects, index, columns, float)
    return frames
