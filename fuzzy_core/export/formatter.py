"""Format numbers, conditions, effects and rules in a model's language and units.

Conditions become self-contained clauses, such as "age is low (27 or less, partly below 35)".
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from importlib import import_module
from typing import NamedTuple, get_args

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.export.markup import MULTIPLICATION_SIGN
from fuzzy_core.fuzzy_sets.hedge_algebra import WORD_NAMES
from fuzzy_core.fuzzy_sets.membership import Condition, Word, compute_crossover_points, get_matching_categories
from fuzzy_core.fuzzy_sets.vocabulary import OTHER_CATEGORY, Slope, create_category_word, is_crisp
from fuzzy_core.model.model import Language, Model
from fuzzy_core.model.rule_base import RegressionTarget, Rule, RuleBase
from fuzzy_core.parsing.notation import Notation
from fuzzy_core.rounding import count_decimals

SIGNIFICANT_DIGITS = 6
MAX_PERCENT_DECIMALS = 5

MAX_DISPLAYED_FACTOR = 1000  # Larger factors depend more on the regularization than on the data.

YEAR_RANGE = (1000, 2500)  # An integer column in this range is printed without a thousands separator.
MIN_DISPLAYED_SHARE = 0.005
# Above either limit, a rule base without a baseline defines its words in a table instead of inline.
MAX_INLINE_DEFINITION_RULES = 30
MAX_INLINE_DEFINITION_CONDITIONS = 3
RANKED_WORD_PATTERN = re.compile(r"(.+) \((\d+) of (\d+)\)")  # A word of a uniform grid, such as "low (1 of 3)".
RANKED_TERM_PATTERN = re.compile(r" \d+\)$")


class Formatter:
    def __init__(self, language: str = "en") -> None:
        if language not in get_args(Language):
            raise InputError(f"language must be one of {', '.join(get_args(Language))}; got {language!r}.")
        self.language = language
        self._catalog = import_module(f"fuzzy_core.export.languages.{language}")
        self._separators = str.maketrans(",.", self._catalog.SEPARATORS)

    def translate_term(self, name: str) -> str:
        """Translate a technical term, such as a column kind or a search stage."""
        return self._catalog.TERMS.get(name, name)

    def localize_number(self, text: str) -> str:
        """Replace the English separators in `text` with those of the language."""
        return text.translate(self._separators)

    def format_message(self, phrase: str, /, **parts: object) -> str:
        return self._catalog.PHRASES[phrase].format(**parts)

    def format_number(self, value: float, format_spec: str = ",") -> str:
        return self.localize_number(format(value, format_spec))

    def format_percent(self, share: float) -> str:
        """Format `share` as an integer percentage, or with two significant digits if it is near 0 or 1."""
        return self.format_rate(share) if min(share, 1 - share) < 0.0095 else self.format_number(share, ".0%")

    def format_rate(self, share: float, extra_digits: int = 0) -> str:
        """Format `share` with two significant digits of min(share, 1 - share). Only 0 and 1 give 0% and 100%."""
        smaller_share = float(f"{min(share, 1 - share):.2g}")
        if smaller_share <= 0:
            return self.format_number(share, "z.0%")
        decimals = count_decimals(smaller_share, 2) - 2
        if decimals > MAX_PERCENT_DECIMALS:
            return "<" + self.format_number(1e-5, ".3%") if share < 0.5 else ">" + self.format_number(1 - 1e-5, ".3%")
        return self.format_number(share, f".{decimals + extra_digits}%")

    def format_rate_pair(self, first: float, second: float) -> tuple[str, str]:
        """Format two rates with enough digits to distinguish them."""
        for extra in range(3):
            texts = self.format_rate(first, extra), self.format_rate(second, extra)
            if texts[0] != texts[1]:
                return texts
        return self.format_rate(first), self.format_rate(second)

    def format_exact(self, value: float, grouped: bool = True) -> str:
        """Format `value` in full if it has at most 12 significant digits, and otherwise round it to six."""
        if not math.isfinite(value) or not (value == 0 or 1e-9 < abs(value) < 1e15):
            return self.format_number(value, "g")
        if float(f"{value:.12g}") != value:
            value = round(value, max(count_decimals(value, SIGNIFICANT_DIGITS), 0))
        decimals = len(np.format_float_positional(value, trim="-").partition(".")[2])
        return self.format_number(value + 0.0, f"{',' * grouped}.{decimals}f")


ENGLISH_FORMATTER = Formatter()


def format_factor(logarithm: float, formatter: Formatter) -> str:
    """Format exp(logarithm) with three significant digits."""
    if logarithm > math.log(MAX_DISPLAYED_FACTOR + 0.5):
        return formatter.format_message("over", low=formatter.format_exact(MAX_DISPLAYED_FACTOR))
    if logarithm < -math.log(MAX_DISPLAYED_FACTOR + 0.5):
        return formatter.format_message("under", high=formatter.format_exact(1 / MAX_DISPLAYED_FACTOR))
    value = math.exp(logarithm)
    return formatter.format_number(value, f",.{max(count_decimals(float(f'{value:.3g}'), 3), 0)}f")


def get_rule_direction(rule: Rule) -> str:
    """Return "higher" or "lower" for a regression rule. An unweighted rule has the weight 0.0 or -0.0."""
    return "lower" if math.copysign(1, rule.weight) < 0 else "higher"


def is_decreasing(direction: object) -> bool:
    """Return whether a monotone `direction`, given as a word or a sign, is decreasing."""
    return str(direction).casefold() in ("lower", "-1")


def format_change(score_change: float, formatter: ModelFormatter) -> str:
    """Format a change in a regression score for a table: an amount such as "+12,000", or a factor."""
    if formatter.rule_base.inference.link == "log":
        return f"{MULTIPLICATION_SIGN} {format_factor(score_change, formatter)}"
    return ("-" if score_change < 0 else "+") + formatter.format_target_value(abs(score_change))


def format_change_phrase(score_change: float, formatter: ModelFormatter) -> str:
    """Format a change in a regression score for a sentence, such as "adds 12,000 to price"."""
    target = formatter.model.target
    if formatter.rule_base.inference.link == "log":
        return formatter.format_message("scales", target=target, factor=format_factor(score_change, formatter))
    amount = formatter.format_target_value(abs(score_change))
    return formatter.format_message("subtracts" if score_change < 0 else "adds amount", target=target, amount=amount)


class Clause(NamedTuple):
    column: str
    term: str  # The predicate, such as "at least high".
    definition: str = ""  # The term in the column's units. Empty if the term is self-explanatory.
    is_adjective: bool = False  # Vietnamese joins an adjective to its column without a verb.


class _ValueRange(NamedTuple):
    """A fuzzy interval of a column's values. A side without a slope is unbounded."""

    rises: Slope | None
    falls: Slope | None
    is_negated: bool = False  # The complement of a word, which excludes a crisp cut point itself.


def build_clauses(conditions: Sequence[Condition], formatter: ModelFormatter) -> Iterator[Clause]:
    """Yield one clause per condition, merging a lower and an upper bound on the same column."""
    remaining = list(conditions)
    while remaining:
        first = remaining.pop(0)
        for other in remaining:
            merged = other.column == first.column and (
                _merge_range_clause(first, other, formatter) or _merge_range_clause(other, first, formatter)
            )
            if merged:
                remaining.remove(other)
                yield merged
                break
        else:
            yield build_clause(first, formatter)


def build_clause(condition: Condition, formatter: ModelFormatter) -> Clause:
    column = formatter.columns[condition.column]
    if not condition.word:
        return Clause(column.name, formatter.format_message(condition.relation), is_adjective=True)
    if not isinstance(formatter.model.predictor, RuleBase):  # A neighbourhood's axis is one category or code.
        return Clause(column.name, formatter.format_word(column.name, condition.word))
    word = formatter.rule_base.get_word(condition)
    if not column.is_numeric:
        return _build_category_clause(condition, word, column, formatter)
    if word.codes:
        codes = [formatter.format_value(condition.column, code) for code in word.codes]
        term = _format_alternatives(codes, condition, formatter)
        definition = formatter.format_message("special codes" if word.codes[1:] else "special code")
        return Clause(column.name, term, definition, condition.relation == "is not")
    if word.numeric:
        span = _get_value_range(condition, formatter)
        if span is None:
            term, support = _format_numeric_range(_ValueRange(word.rises, word.falls), column, formatter)
            return Clause(column.name, formatter.format_message("is not", word=term), support, is_adjective=True)
        return Clause(column.name, *_format_numeric_range(span, column, formatter))
    term = _format_named_term(condition, formatter)
    is_value = any(math.isfinite(corner) and column.format_value(corner) == word.name for corner in word.get_corners())
    span = _get_value_range(condition, formatter)
    definition = "" if is_value else _format_definition(span, word, column, formatter)
    return Clause(column.name, term, definition, condition.relation != "is" or not is_value)


def _format_named_term(condition: Condition, formatter: ModelFormatter) -> str:
    word = formatter.format_word(condition.column, condition.word)
    if formatter.is_scorecard and condition.relation in ("is at least", "is at most"):
        is_lower_bound = condition.relation == "is at least"
        if formatter.columns[condition.column].kind != "number":
            return formatter.format_message("date from" if is_lower_bound else "date up to", low=word, high=word)
        return formatter.format_message("level or higher" if is_lower_bound else "level or lower", word=word)
    return formatter.format_message("not a word" if condition.relation == "is not" else condition.relation, word=word)


def _format_alternatives(names: Sequence[str], condition: Condition, formatter: ModelFormatter) -> str:
    if len(names) == 1:
        return formatter.format_message(condition.relation, word=names[0])
    if any("," in name or " or " in name for name in names):
        names = [f"“{name}”" for name in names]
    phrase = "one of" if condition.relation == "is" else "neither" if len(names) == 2 else "none of"
    return formatter.format_message(phrase, first=", ".join(names[:-1]), last=names[-1])


def _build_category_clause(condition: Condition, word: Word, column: Column, formatter: ModelFormatter) -> Clause:
    negated = condition.relation == "is not"
    if condition.relation in ("is at least", "is at most"):
        phrase = "level or higher" if condition.relation == "is at least" else "level or lower"
        if len(get_matching_categories(condition.relation, word, column)) == 1:  # The extreme level.
            phrase = "is"
        return Clause(column.name, formatter.format_message(phrase, word=formatter.format_word(column.name, word.name)))
    members = [formatter.format_word(column.name, name) for name in word.categories]
    members += [formatter.format_message("another value")] * word.others
    is_renamed = word.name in formatter.model.phrasing.column_words.get(column.name, ())
    if word.name == create_category_word(column, word.categories, word.others).name and not is_renamed:
        return Clause(column.name, _format_alternatives(members, condition, formatter), is_adjective=negated)
    term = formatter.format_message(condition.relation, word=formatter.format_word(column.name, word.name))
    return Clause(column.name, term, ", ".join(members) if members[1:] else "", negated)


def _get_value_range(condition: Condition, formatter: ModelFormatter) -> _ValueRange | None:
    """Return the interval in which `condition` holds, or None for a negated two-sided word, which has two."""
    word = formatter.rule_base.get_effective_word(condition)
    if condition.relation != "is not":
        return _ValueRange(word.rises, word.falls)
    return None if word.rises and word.falls else _ValueRange(word.falls, word.rises, is_negated=True)


def _format_definition(span: _ValueRange | None, word: Word, column: Column, formatter: ModelFormatter) -> str:
    if span is not None:
        return ", ".join(filter(None, _format_core_and_support(span, column, formatter)))
    below = _format_core_and_support(_ValueRange(None, word.rises, is_negated=True), column, formatter)[0]
    above = _format_core_and_support(_ValueRange(word.falls, None, is_negated=True), column, formatter)[0]
    return formatter.format_message("either side", below=below, above=above)


def _format_numeric_range(span: _ValueRange, column: Column, formatter: ModelFormatter) -> tuple[str, str]:
    """Return the term and its definition. The term is the 0.5-cut, which holds the rows that a rule counts."""
    core, support = _format_core_and_support(span, column, formatter)
    if not support:
        return core, ""
    low, high = compute_crossover_points(Word("", span.rises, span.falls).get_corners(), formatter.rule_base.curve)
    if column.whole:
        low, high = float(np.ceil(low)), float(np.floor(high))
    half_cut = _ValueRange(span.rises and (low, low), span.falls and (high, high))
    half, _ = _format_core_and_support(half_cut, column, formatter)
    if half == core or low > high:
        return core, support
    return half, f"{formatter.format_message('fully', range=core)}, {support}"


def _is_extreme_value(value: float | None, extreme: float | None, column: Column) -> bool:
    """Return whether `value` bounds the column's domain: 0 in a count, or either value in a binary column."""
    return column.whole and value == extreme and column.low == 0 and (value == 0 or column.high == 1)


def _precedes_multiple_of_ten(value: float, column: Column, formatter: ModelFormatter) -> bool:
    """Return whether an integer bound reads better as exclusive: "under 1,500" for "1,499 or less".

    A scorecard's rules repeat the bounds as its tables print them.
    """
    return column.kind == "number" and column.whole and value % 10 == 9 and not formatter.is_scorecard


def _format_core_and_support(span: _ValueRange, column: Column, formatter: ModelFormatter) -> tuple[str, str]:
    """Return the text of the core (full membership) and of the rest of the support (partial membership)."""
    rises, falls, negated = span
    prefix = "date " if column.kind in ("date", "time") else ""

    def format_bounds(phrase: str, low: float | None, high: float | None) -> str:
        bounds = {key: value for key, value in (("low", low), ("high", high)) if value is not None}
        texts = {key: formatter.format_quantity(column.name, value) for key, value in bounds.items()}
        return formatter.format_message(phrase, **texts)

    low = rises[1] if rises else None
    high = falls[0] if falls else None
    if rises and falls:
        core = format_bounds("exactly" if low == high else "between", low, high)
    elif slope := rises or falls:
        side = ("above", "below") if negated and slope[0] == slope[1] else ("from", "up to")
        end = low if high is None else high
        if _is_extreme_value(end, column.high if high is None else column.low, column):
            core = format_bounds("exactly", end, end)
        elif high is not None and side[1] == "up to" and _precedes_multiple_of_ten(high, column, formatter):
            core = format_bounds("under", None, high + 1)
        else:
            core = format_bounds(prefix + side[rises is None], low, high)
    else:
        core = formatter.format_message("any value")
    start = rises[0] if rises and not is_crisp(rises, column) else None
    end = falls[1] if falls and not is_crisp(falls, column) else None
    if start is None and end is None:
        return core, ""
    phrase = prefix + "below" if start is None else prefix + "above" if end is None else "within"
    return core, formatter.format_message("partly", range=format_bounds(phrase, start, end))


def _merge_range_clause(lower: Condition, upper: Condition, formatter: ModelFormatter) -> Clause | None:
    """Return one clause for both conditions if `lower` is a lower bound and `upper` an upper bound, else None."""
    column = formatter.columns[lower.column]
    if not (lower.word and upper.word):
        return None
    words = [formatter.rule_base.get_word(lower), formatter.rule_base.get_word(upper)]
    if not column.is_numeric:
        return _merge_level_clause(lower, upper, words, column, formatter)
    below = _get_value_range(lower, formatter)
    above = _get_value_range(upper, formatter)
    if not (below and above and below.rises and above.falls) or below.falls or above.rises:
        return None
    sides = (below, below.rises), (above, above.falls)
    is_exclusive = any(span.is_negated and slope[0] == slope[1] for span, slope in sides)
    if is_exclusive or below.rises[1] > above.falls[0]:  # One range would overstate the pair's membership.
        return None
    span = _ValueRange(below.rises, above.falls)
    if any(word.numeric for word in words):
        return Clause(column.name, *_format_numeric_range(span, column, formatter))
    first, second = sorted((lower, upper), key=lambda condition: condition.relation == "is not")
    phrase = "but" if second.relation == "is not" != first.relation else "both"
    first_term, second_term = _format_named_term(first, formatter), _format_named_term(second, formatter)
    term = formatter.format_message(phrase, first=first_term, second=second_term)
    return Clause(column.name, term, _format_definition(span, words[0], column, formatter), is_adjective=True)


def _merge_level_clause(
    lower: Condition, upper: Condition, words: Sequence[Word], column: Column, formatter: ModelFormatter
) -> Clause | None:
    if (lower.relation, upper.relation) != ("is at least", "is at most"):
        return None
    allowed = get_matching_categories(upper.relation, words[1], column)
    levels = [level for level in get_matching_categories(lower.relation, words[0], column) if level in allowed]
    if not levels:
        return None
    low, high = (formatter.format_word(column.name, level) for level in (levels[0], levels[-1]))
    return Clause(column.name, formatter.format_message("between" if levels[1:] else "exactly", low=low, high=high))


class ModelFormatter(Formatter):
    def __init__(self, model: Model, language: str | None = None, cache: dict[object, str] | None = None) -> None:
        """Create a formatter. `cache` stores formatted text, and can be shared for the same model and language."""
        super().__init__(language or model.phrasing.language)
        self.model = model
        self._cache = {} if cache is None else cache
        self.columns = {column.name: column for column in model.columns}

    @property
    def rule_base(self) -> RuleBase:
        assert isinstance(self.model.predictor, RuleBase)
        return self.model.predictor

    @property
    def has_baseline(self) -> bool:
        return isinstance(self.model.predictor, RuleBase) and bool(self.model.predictor.baseline)

    @cached_property
    def is_scorecard(self) -> bool:
        """Whether the model prints as a scorecard, which may be empty or have only interaction rules."""
        if not self.has_baseline:
            return False
        base = self.rule_base
        return bool(base.main_effects or base.pair_tables or not base.rules or any(rule.error for rule in base.rules))

    @property
    def target(self) -> RegressionTarget | None:
        """The regression target, or None for a classifier."""
        return self.model.regression_target

    @cached_property
    def has_inline_definitions(self) -> bool:
        """Whether each word in a rule is followed by its numeric definition."""
        base = self.rule_base
        are_rules_short = all(len(rule.conditions) <= MAX_INLINE_DEFINITION_CONDITIONS for rule in base.rules)
        return self.has_baseline or (base.n_rules <= MAX_INLINE_DEFINITION_RULES and are_rules_short)

    def format_value(self, name: str, value: float) -> str:
        """Format an encoded `value` of the column `name`."""
        column = self.columns[name]
        if math.isnan(value):
            return self.format_message("blank")
        if column.kind == "category" and value == column.other_code:
            return self.format_message("another value")
        if column.kind != "number":
            return column.format_value(value)
        is_years = column.whole and YEAR_RANGE[0] <= (column.low or 0) <= (column.high or 0) <= YEAR_RANGE[1]
        return self.format_exact(value, grouped=not is_years and value not in column.codes)

    def format_quantity(self, name: str, value: float) -> str:
        """Format an encoded `value` with the unit that the training file used, such as % or €."""
        column = self.columns[name]
        if not column.unit or math.isnan(value) or value in column.codes:
            return self.format_value(name, value)
        return column.attach_unit(self.format_value(name, column.to_display_unit(value)))

    def format_target_value(self, value: float, extra_digits: int = 0) -> str:
        """Format a regression target with three significant digits, or more if the median rule effect needs them."""
        if not value or not math.isfinite(value):
            return self.target_column.attach_unit(self.format_number(value + 0.0, "g"))
        decimals = count_decimals(value, 3)
        effects = [abs(rule.weight) for rule in self.rule_base.rules if rule.weight]
        if effects and self.rule_base.inference.link == "identity":
            decimals = max(decimals, count_decimals(float(np.median(effects)), 2))
        column, rounded = self.target_column, round(float(value), decimals + extra_digits)
        return column.attach_unit(self.format_exact(column.to_display_unit(rounded)))

    @cached_property
    def target_column(self) -> Column:
        notation = Notation(unit=self.target.unit, unit_first=self.target.unit_first) if self.target else None
        return Column(self.model.target, "number", notation=notation)

    def format_class(self, index: int) -> str:
        """Format the class at `index`. A label without letters is prefixed with the target's name."""
        label = self.model.classes[index]
        is_word = isinstance(label, str) and any(map(str.isalpha, label))
        return str(label) if is_word else f"{self.model.target} = {label}"

    @property
    def class_names(self) -> list[str]:
        return [self.format_class(index) for index in range(len(self.model.classes))]

    def format_word(self, column: str, word: str) -> str:
        phrasing, metadata = self.model.phrasing, self.columns[column]
        if word in phrasing.column_words.get(column, ()):
            return phrasing.column_words[column][word]
        if not metadata.is_numeric:
            is_other = word == OTHER_CATEGORY and word not in metadata.categories
            return self.format_message("another value") if is_other else word
        if word not in phrasing.words and (ranked := RANKED_WORD_PATTERN.fullmatch(word)):
            name, rank, count = ranked.groups()
            return self.format_message("ranked", word=self.format_word(column, name), rank=rank, count=count)
        first, _, last = word.partition(" to ")  # A run of neighboring words, such as "low to medium".
        if word not in phrasing.words and {first, last} <= set(WORD_NAMES.values()):
            low, high = (self.format_word(column, name) for name in (first, last))
            return self.format_message("between", low=low, high=high)
        translations = self._catalog.DATE_WORDS if metadata.kind in ("date", "time") else self._catalog.WORDS
        return phrasing.words.get(word) or translations.get(word, word)

    def format_term(self, condition: Condition) -> str:
        """Return the predicate of `condition`, such as "at least high"."""
        if condition not in self._cache:
            self._cache[condition] = build_clause(condition, self).term
        return self._cache[condition]

    def format_condition(self, condition: Condition) -> str:
        """Format `condition` without its numeric definition."""
        return self.format_clause(build_clause(condition, self))

    def format_clause(self, clause: Clause) -> str:
        phrase = "condition" if clause.is_adjective else "condition on a name"
        return self.format_message(phrase, column=clause.column, term=clause.term)

    def format_defined_clause(self, clause: Clause) -> str:
        text = self.format_clause(clause)
        if not clause.definition:
            return text
        return (
            f"{text[:-1]}: {clause.definition})"
            if RANKED_TERM_PATTERN.search(text)
            else f"{text} ({clause.definition})"
        )

    def format_premise(self, rule: Rule) -> str:
        conditions = rule.conditions
        if conditions not in self._cache:
            format_clause = self.format_defined_clause if self.has_inline_definitions else self.format_clause
            clauses = map(format_clause, build_clauses(conditions, self))
            self._cache[conditions] = self.format_message("and").join(clauses) or self.format_message("always")
        return self._cache[conditions]

    def format_class_shares(self, shares: Iterable[float], first: int | None = None) -> str:
        """List the classes with a non-negligible share: the class `first`, then the others by descending share."""
        ranked = sorted(enumerate(shares), key=lambda item: (item[0] != first, -item[1]))
        top = ranked[:2] + [item for item in ranked[2:] if item[1] >= MIN_DISPLAYED_SHARE]
        return ", ".join(f"{self.format_class(label)} ({self.format_percent(share)})" for label, share in top if share)

    def get_decided_label(self, rule: Rule) -> int:
        """Return the class that `rule` predicts. For a tree leaf, this applies the saved threshold or costs."""
        if rule.shares and self.model.decision:
            return int(self.model.choose_labels(np.array([rule.shares]) / sum(rule.shares))[0])
        return rule.label

    def format_rule(self, rule: Rule) -> str:
        premise = self.format_premise(rule)
        if self.target:
            return self.format_message("amount rule", premise=premise, change=format_change_phrase(rule.weight, self))
        label = self.get_decided_label(rule)
        outcome = self.format_class_shares(rule.shares, label) if rule.shares else self.format_class(label)
        return self.format_message("rule", premise=premise, outcome=outcome)


class TableFormatter(ModelFormatter):
    """A formatter for the pages' tables, in which all percentages have one precision, and so have all target values."""

    @cached_property
    def _percent_decimals(self) -> int:
        """One decimal, or enough for two significant digits of the rarer of two classes."""
        prior = self.model.predictor.prior
        decimals = count_decimals(100 * min(prior), 2) if len(prior) == 2 and min(prior) > 0 else 1
        return min(max(decimals, 1), MAX_PERCENT_DECIMALS)

    @cached_property
    def _target_decimals(self) -> int:
        """Enough for three significant digits of the mean, and for two of the median additive effect."""
        base, to_display_unit = self.rule_base, self.target_column.to_display_unit
        effects = [abs(rule.weight) for rule in base.rules if rule.weight and base.inference.link == "identity"]
        effect = to_display_unit(float(np.median(effects or [0])))
        size = max(to_display_unit(abs(base.prior[0])), effect) or 1
        return max(count_decimals(size, 3), count_decimals(effect or size, 2), 0)

    def format_rate(self, share: float, extra_digits: int = 0) -> str:
        """Format `share`. One that would round to 0% or 100% is given as a bound."""
        spec, step = f"z.{self._percent_decimals}%", 10.0 ** -(self._percent_decimals + 2)
        if 1e-12 < share < step / 2:
            return "<" + self.format_number(step, spec)
        if 1e-12 < 1 - share < step / 2:
            return ">" + self.format_number(1 - step, spec)
        return self.format_number(share, spec)

    def format_percent(self, share: float) -> str:
        return self.format_rate(share)

    def format_target_value(self, value: float, extra_digits: int = 0) -> str:
        column = self.target_column
        return column.attach_unit(self.format_number(column.to_display_unit(value), f"z,.{self._target_decimals}f"))
