"""Build the statements of reason codes, which describe a row's value in its column's units.

Each player has two lists: one for rows whose degree exceeds the training mean, and one for the others. The first
statement whose predicate the value satisfies applies, so the kernel and SQL select the same text. A column with a
main effect has one list, which names the row's line.
"""

import math
import operator
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.export.formatter import Clause, ModelFormatter, build_clause, build_clauses
from fuzzy_core.export.scorecard import label_main_effect
from fuzzy_core.fuzzy_sets.membership import Condition, compile_conditions, compute_crossover_points
from fuzzy_core.model.coalitions import Player
from fuzzy_core.model.rule_base import MainEffect
from fuzzy_core.rounding import compute_linear_ticks

Operator = Literal["blank", "=", "<", "<=", ">", ">=", "any"]
NEGATED_OPERATORS: dict[Operator, Operator] = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
OPERATOR_PHRASES = {"<": "below", "<=": "up to", ">": "above", ">=": "from"}
OPERATOR_FUNCTIONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
MAX_SLOPE_STEPS = 5  # The maximum number of intervals per slope.


class Predicate(NamedTuple):
    operator: Operator
    value: float = 0.0

    def negate(self) -> Predicate:
        return Predicate(NEGATED_OPERATORS[self.operator], self.value)

    def is_satisfied_by(self, value: float) -> bool:
        """Evaluate the predicate on a non-missing `value`."""
        return self.operator == "any" or (
            self.operator != "blank" and OPERATOR_FUNCTIONS[self.operator](value, self.value)
        )


class ReasonStatement(NamedTuple):
    predicate: Predicate
    text: str


class _SlopeBound(NamedTuple):
    """One sloping side of a condition."""

    condition: Condition
    core_predicate: Predicate  # True where the degree is 1.
    support_predicate: Predicate  # True where the degree is positive.
    steps: list[float]  # Round numbers on the slope, in ascending order of degree.

    def find_tightest_met(self, value: float) -> Predicate:
        """Return the strictest bound on this slope that `value` satisfies."""
        comparison: Operator = ">=" if self.core_predicate.operator[0] == ">" else "<="
        predicates = [self.core_predicate, *(Predicate(comparison, step) for step in reversed(self.steps))]
        return next((p for p in predicates if p.is_satisfied_by(value)), self.support_predicate)

    def find_tightest_unmet(self, value: float) -> Predicate:
        """Return the negation of the loosest bound on this slope that `value` violates."""
        comparison: Operator = "<=" if self.core_predicate.operator[0] == ">" else ">="
        predicates = [self.support_predicate.negate(), *(Predicate(comparison, step) for step in self.steps)]
        return next((p for p in predicates if p.is_satisfied_by(value)), self.core_predicate.negate())


def build_statements(player: Player, is_met: bool, formatter: ModelFormatter) -> list[ReasonStatement]:
    """Build the player's statements in priority order. The last predicate accepts any value."""
    column = formatter.columns[player[0].column]
    missing, present = (formatter.format_condition(Condition(column.name, r)) for r in ("is missing", "is present"))
    missing_statement = ReasonStatement(Predicate("blank"), missing)
    word_conditions = [condition for condition in player if condition.word]
    if not word_conditions or any(condition.relation == "is missing" for condition in player):
        return [missing_statement, ReasonStatement(Predicate("any"), present)]
    if not column.is_numeric:
        return [missing_statement, *_build_category_statements(column, formatter)]
    codes = [ReasonStatement(Predicate("=", c), _format_special_code(c, column, formatter)) for c in column.codes]
    return [missing_statement, *codes, *_build_numeric_statements(word_conditions, is_met, column, formatter)]


def build_line_statements(effect: MainEffect, formatter: ModelFormatter) -> list[tuple[ReasonStatement, int]]:
    """Build the statements of a main effect in priority order, each with its line's index, or -1 if it has none."""
    base, column = formatter.rule_base, formatter.columns[effect.column]
    conditions = [line.condition for line in effect.lines if line.condition]
    arrays = compile_conditions(conditions, [column], base.words, base.curve)

    def find_line(value: float) -> int:
        holding = np.flatnonzero(arrays.compute_degrees(np.array([[value]], float))[:, 0] >= 0.5).tolist()
        return max(holding, default=len(conditions) if len(conditions) < len(effect.lines) else -1)

    missing = ReasonStatement(Predicate("blank"), formatter.format_condition(Condition(column.name, "is missing")))
    statements = [(missing, find_line(math.nan))]
    if not column.is_numeric:
        category_lines = map(find_line, [*range(len(column.categories)), column.other_code])
        return [*statements, *zip(_build_category_statements(column, formatter), category_lines, strict=True)]
    for code in column.codes:
        statement = ReasonStatement(Predicate("=", code), _format_special_code(code, column, formatter))
        statements.append((statement, find_line(code)))
    words = [base.get_word(condition) for condition in conditions if condition.word]
    crossovers = (compute_crossover_points(word.get_corners(), base.curve) for word in words)
    points = sorted({float(f"{point:.12g}") for pair in crossovers for point in pair if math.isfinite(point)})
    # Each piece is an upper bound with a value below it: the open interval before a point, and then the point.
    arrays = arrays._replace(special_codes=np.full_like(arrays.special_codes, np.nan))
    pieces = []
    for previous, point in pairwise([-sys.float_info.max, *points, sys.float_info.max]):
        pieces += [(Predicate("<", point), previous / 2 + point / 2), (Predicate("<=", point), point)]
    pieces[-2:] = [(Predicate("any"), pieces[-2][1])]
    labels = label_main_effect(effect, formatter)
    lower_bounds: list[Predicate] = []
    for index, run in groupby(pieces, lambda piece: find_line(piece[1])):
        upper = list(run)[-1][0]
        bounds = [*lower_bounds, *[upper] * (upper.operator != "any")]
        if index >= 0 and (condition := effect.lines[index].condition):
            term = "" if base.get_word(condition).numeric else labels[index].word
            values = labels[index].counted_range
            text = formatter.format_defined_clause(Clause(column.name, term or values, term and values, bool(term)))
        elif bounds:
            text = _format_predicates("", bounds, column, formatter)
        else:
            text = formatter.format_condition(Condition(column.name, "is present"))
        statements.append((ReasonStatement(upper, text), index))
        lower_bounds = [upper.negate()] if upper.operator != "any" else []
    return statements


def _build_category_statements(column: Column, formatter: ModelFormatter) -> Iterator[ReasonStatement]:
    """Yield one statement per category, which is more specific than naming the condition's set."""
    for code, category in enumerate(column.categories):
        clause = Clause(column.name, formatter.format_word(column.name, category))
        yield ReasonStatement(Predicate("=", code), formatter.format_clause(clause))
    clause = Clause(column.name, formatter.format_message("unlisted"))
    yield ReasonStatement(Predicate("any"), formatter.format_clause(clause))


def _format_special_code(code: float, column: Column, formatter: ModelFormatter) -> str:
    clause = Clause(column.name, formatter.format_value(column.name, code), formatter.format_message("special code"))
    return formatter.format_defined_clause(clause)


def _build_numeric_statements(
    conditions: Sequence[Condition], is_met: bool, column: Column, formatter: ModelFormatter
) -> Iterator[ReasonStatement]:
    """Yield the statements for numbers or dates that are neither missing nor special codes."""
    words = {condition: formatter.rule_base.get_effective_word(condition) for condition in conditions}
    needs_code = [c for c, word in words.items() if word.codes and c.relation == "is"]
    sloping = [c for c, word in words.items() if not word.codes]
    has_gap = any(c.relation == "is not" and words[c].rises and words[c].falls for c in sloping)
    bounds = [bound for condition in sloping for bound in _iter_slope_bounds(condition, column, formatter)]
    if needs_code:
        yield ReasonStatement(Predicate("any"), _format_negated_conditions(needs_code[:1], column, formatter))
    elif not bounds or (is_met and has_gap):
        yield ReasonStatement(Predicate("any"), _format_conditions(conditions, formatter))
    elif has_gap:
        yield ReasonStatement(Predicate("any"), _format_negated_conditions(sloping, column, formatter))
    else:
        yield from _build_interval_statements(sloping, bounds, is_met, formatter)


def _format_conditions(conditions: Sequence[Condition], formatter: ModelFormatter) -> str:
    clauses = build_clauses(conditions, formatter)
    return formatter.format_message("and").join(map(formatter.format_defined_clause, clauses))


def _format_negated_conditions(conditions: Sequence[Condition], column: Column, formatter: ModelFormatter) -> str:
    texts = []
    for condition in conditions:
        if condition.relation in ("is", "is not"):
            texts.append(formatter.format_defined_clause(build_clause(_negate_condition(condition), formatter)))
        else:
            for bound in _iter_slope_bounds(condition, column, formatter):
                texts.append(_format_predicates("", [bound.core_predicate.negate()], column, formatter))
    return formatter.format_message("or").join(texts)


def _negate_condition(condition: Condition) -> Condition:
    return replace(condition, relation="is" if condition.relation == "is not" else "is not")


def _iter_slope_bounds(condition: Condition, column: Column, formatter: ModelFormatter) -> Iterator[_SlopeBound]:
    word = formatter.rule_base.get_effective_word(condition)
    sides = []
    if word.rises:
        sides.append((word.rises, Predicate(">=", word.rises[1]), Predicate(">", word.rises[0])))
    if word.falls:
        sides.append((word.falls, Predicate("<=", word.falls[0]), Predicate("<", word.falls[1])))
    for slope, core, open_support in sides:
        support = core if slope[0] == slope[1] else open_support
        steps = _compute_slope_steps(*slope, column)[:: 1 if core.operator == ">=" else -1]
        if condition.relation == "is not":
            yield _SlopeBound(condition, support.negate(), core.negate(), steps[::-1])
        else:
            yield _SlopeBound(condition, core, support, steps)


def _compute_slope_steps(low: float, high: float, column: Column) -> list[float]:
    """Return round numbers strictly between `low` and `high`."""
    if not 1e-9 * max(abs(low), abs(high)) < high - low < math.inf:
        return []
    steps = compute_linear_ticks(low, high, MAX_SLOPE_STEPS, min_step=float(column.whole or column.kind == "date"))
    return [step for step in (float(f"{step:.12g}") + 0.0 for step in steps) if low < step < high]


def _build_interval_statements(
    conditions: Sequence[Condition], bounds: Sequence[_SlopeBound], is_met: bool, formatter: ModelFormatter
) -> list[ReasonStatement]:
    """Build a statement for each corner, step and open interval between them, and merge equal neighbors."""
    points = sorted({value for b in bounds for value in (b.core_predicate.value, b.support_predicate.value, *b.steps)})
    pieces = []
    for point in points:
        pieces += [(Predicate("<", point), math.nextafter(point, -math.inf)), (Predicate("<=", point), point)]
    pieces.append((Predicate("any"), math.inf))
    format_reason = _format_met_reason if is_met else _format_unmet_reason
    texts = ((predicate, format_reason(value, conditions, bounds, formatter)) for predicate, value in pieces)
    statements = [ReasonStatement(predicate, text) for predicate, text in texts if text]
    merged = [list(run)[-1] for _, run in groupby(statements, key=lambda statement: statement.text)]
    last = merged.pop().text if merged else _format_conditions(conditions, formatter)
    return [*merged, ReasonStatement(Predicate("any"), last)]


def _format_met_reason(
    value: float, conditions: Sequence[Condition], bounds: Sequence[_SlopeBound], formatter: ModelFormatter
) -> str:
    """Describe the bounds that `value` satisfies. Return "" if its degree is 0."""
    if not all(bound.support_predicate.is_satisfied_by(value) for bound in bounds):
        return ""
    column = formatter.columns[conditions[0].column]
    is_in_core = len(conditions) == 1 and all(bound.core_predicate.is_satisfied_by(value) for bound in bounds)
    term = _format_reason_term(conditions[0], formatter) if is_in_core else ""
    predicates = _close_at_minimum([bound.find_tightest_met(value) for bound in bounds], value, column)
    return _format_predicates(term, predicates, column, formatter)


def _format_unmet_reason(
    value: float, conditions: Sequence[Condition], bounds: Sequence[_SlopeBound], formatter: ModelFormatter
) -> str:
    """Describe the first bound that `value` violates. Return "" if its degree is 1."""
    outside = [bound for bound in bounds if not bound.support_predicate.is_satisfied_by(value)]
    unmet = outside or [bound for bound in bounds if not bound.core_predicate.is_satisfied_by(value)]
    if not unmet:
        return ""
    condition = unmet[0].condition
    column = formatter.columns[condition.column]
    has_term = outside and condition.relation in ("is", "is not")
    term = _format_reason_term(_negate_condition(condition), formatter) if has_term else ""
    predicates = _close_at_minimum([unmet[0].find_tightest_unmet(value)], value, column)
    return _format_predicates(term, predicates, column, formatter)


def _close_at_minimum(predicates: list[Predicate], value: float, column: Column) -> list[Predicate]:
    """Add a lower bound at the column's minimum, so that the text is "is 0" and not "is 0 or less"."""
    is_at_minimum = value == column.low and predicates == [Predicate("<=", value)]
    return [Predicate(">=", value), *predicates] if is_at_minimum else predicates


def _format_reason_term(condition: Condition, formatter: ModelFormatter) -> str:
    """Format a word or its negation. Return "" for a numeric word or a range, which would repeat the bounds."""
    word = formatter.rule_base.get_word(condition)
    corners = map(formatter.columns[condition.column].format_value, (*(word.rises or ()), *(word.falls or ())))
    is_simple = condition.relation in ("is", "is not") and not word.numeric and word.name not in corners
    return formatter.format_term(condition) if is_simple else ""


def _format_predicates(term: str, predicates: Sequence[Predicate], column: Column, formatter: ModelFormatter) -> str:
    """Format the interval that satisfies all `predicates`, after `term` if it is not empty."""
    lower = max((p for p in predicates if p.operator[0] == ">"), key=lambda p: p.value, default=None)
    upper = min((p for p in predicates if p.operator[0] == "<"), key=lambda p: p.value, default=None)
    limits = {
        side: formatter.format_quantity(column.name, p.value) for side, p in (("low", lower), ("high", upper)) if p
    }
    if lower and upper:
        is_closed = (lower.operator, upper.operator) == (">=", "<=")
        phrase = "within" if not is_closed else "exactly" if lower.value == upper.value else "between"
    else:
        phrase = "date " * (column.kind in ("date", "time")) + OPERATOR_PHRASES[predicates[0].operator]
    values = formatter.format_message(phrase, **limits)
    if term:
        return formatter.format_defined_clause(Clause(column.name, term, values, is_adjective=True))
    return formatter.format_clause(Clause(column.name, values))
