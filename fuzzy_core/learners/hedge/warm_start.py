"""The model that the search starts from: the baseline, the pinned rules, and the features of a previous model."""

from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np

from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.learners.hedge.constraints import UserConstraints, compute_lookup
from fuzzy_core.learners.hedge.params import MIN_PINNED_WEIGHT
from fuzzy_core.learners.hedge.target import Response
from fuzzy_core.learners.hedge.terms import INTERCEPT, Feature, Individual, Kind, Term, TermSpace
from fuzzy_core.model.rule_base import PairTable, Rule, RuleBase

START_WEIGHT = 1e-6  # Marks a feature as selected, until its weight is fitted.


def create_initial_individual(response: Response, constraints: UserConstraints) -> Individual:
    weights = {INTERCEPT: response.compute_baseline()}
    for feature, pins in constraints.pins.items():
        weights[feature] = np.zeros(response.loss.output_count)
        for output, sign, weight in pins:
            size = 2 * MIN_PINNED_WEIGHT if weight is None else weight / response.raw_scale or 1e-300
            weights[feature][output] = sign * size
    return Individual.from_columns(weights)


class PreviousModelEncoder:
    """Expresses a saved rule base in the features of this fit, as far as the table can.

    Rules on one column become its main effect, so a flat list of rules also becomes a scorecard. `outputs` has this
    fit's output for each of the rule base's, or None for a class that the table lacks.
    """

    def __init__(
        self, base: RuleBase, outputs: Sequence[int | None], space: TermSpace, constraints: UserConstraints
    ) -> None:
        self._base, self._outputs, self._space, self._constraints = base, outputs, space, constraints
        self._indices = {grid.column.name: index for index, grid in enumerate(space.grids)}
        known = [rule for rule in base.rules if all(map(self._is_known, rule.conditions))]
        self._rules = [r for r in known if not (r.pinned or r.fixed or self._is_deleted(r.conditions, r))]
        self._tables = [table for table in base.pair_tables if self._is_intact(table)]
        self._conditions: dict[int, list[Condition]] = {}
        lines = [line.condition for effect in base.main_effects for line in effect.lines if line.condition]
        for condition in dict.fromkeys(
            [*filter(self._is_known, lines), *(c for r in self._rules for c in r.conditions)]
        ):
            self._conditions.setdefault(self._indices[condition.column], []).append(condition)

    def _is_deleted(self, premise: Sequence[Condition], rule: Rule | None = None) -> bool:
        output = self._outputs[self._base.get_effect(rule)[0] if rule else 0]
        return output is not None and self._constraints.is_deleted(self._base, premise, output)

    def _is_intact(self, table: PairTable) -> bool:
        """Check that `table` can be refitted as a whole. Otherwise each of its remaining cells becomes a rule.

        One feature spans several cells, so it would refill a deleted cell and offset a pinned one.
        """
        axes, cells = (*table.rows, *table.columns), set(product(table.rows, table.columns))
        return (
            all(self._is_known(c) and self._indices[c.column] not in self._constraints.fixed_words for c in axes)
            and not any(rule.conditions in cells for rule in self._base.rules if rule.pinned or rule.fixed)
            and not any(map(self._is_deleted, cells))
        )

    def _is_known(self, condition: Condition) -> bool:
        if condition.column not in self._indices:
            return False
        column = self._space.grids[self._indices[condition.column]].column
        word = self._base.get_word(condition) if condition.word else None
        if word is None or column.is_numeric:
            return word is None or not (word.categories or word.others)
        is_bound = condition.relation in ("is at least", "is at most")
        return (
            set(word.categories) <= set(column.levels)
            if is_bound
            else word.others or bool({*word.categories} & {*column.categories})
        )

    def _compute_lookup(self, condition: Condition) -> np.ndarray:
        word = self._base.get_word(condition) if condition.word else Word("")
        return compute_lookup(self._space.grids[self._indices[condition.column]], condition, word, "linear")

    def _find_slope(self, column: int, corners: tuple[float, float]) -> tuple[int, int]:
        """Return the knots nearest to `corners`, at least one apart."""
        knots = self._space.grids[column].knots
        low, high = (int(np.abs(knots - corner).argmin()) for corner in corners)
        return (low, high) if low < high else (max(high, 1) - 1, max(high, 1))

    def _list_knots(self, column: int) -> list[int]:
        words = [self._base.get_effective_word(condition) for condition in self._conditions[column] if condition.word]
        sides = (side for word in words for side in (word.rises, word.falls) if side)
        has_slopes = len(self._space.grids[column].knots) > 1
        return sorted({knot for side in sides if has_slopes for knot in self._find_slope(column, side)})

    def _encode_condition(self, condition: Condition) -> list[Term] | None:
        """Return the terms whose product is the condition. A slope over several words becomes their middle slope."""
        column = self._indices[condition.column]
        grid, lookup = self._space.grids[column], self._compute_lookup(condition)
        if fixed := self._constraints.fixed_words.get(column):
            if lines := [term for term in fixed.terms if np.allclose(self._space.get_lookup(term), lookup)]:
                return lines[:1]
            # A run of lines, such as "high or higher", stays valid while its word is one of the column's.
            word = self._base.get_word(condition) if condition.word else None
            if word and self._constraints.given_words.get(column, {}).get(word.name) == word:
                return [self._constraints.create_term(column, condition, word)]
            return None
        ordinary = np.flatnonzero(lookup[: grid.missing_bin]).tolist()
        if not ordinary:
            return [Term(column, members=(index,)) for index in self._space.special_bins[column] if lookup[index]][
                :1
            ] or None
        if not grid.column.is_numeric:
            return [Term(column, members=tuple(ordinary))] if len(ordinary) < grid.missing_bin else None
        word, knots = self._base.get_effective_word(condition) if condition.word else Word(""), self._list_knots(column)
        is_negated, terms = condition.relation == "is not", []
        for side, is_falling in ((word.rises, is_negated), (word.falls, not is_negated)):
            if side and knots:
                low, high = self._find_slope(column, side)
                slopes = list(pairwise(knot for knot in knots if low <= knot <= high))
                start, end = sorted(slopes[len(slopes) // 2], reverse=is_falling)
                terms.append(Term(column, start, end))
        return terms if terms and not (is_negated and len(terms) > 1) else None

    def _list_main_terms(self, column: int) -> list[Term]:
        space = self._space
        if column in self._constraints.fixed_words:
            return self._constraints.list_fixed_terms(column)
        specials = [Term(column, members=(index,)) for index in space.special_bins[column]]
        if space.grids[column].column.is_numeric:
            knots = self._list_knots(column)
            return specials + [Term(column, knots[0], knot) for knot in knots[1:]]
        sets = [term for condition in self._conditions[column] for term in self._encode_condition(condition) or ()]
        return specials + [Term(column, members=group) for group in space.group_categories(column, sets)[1:]]

    def _list_cells(self, table: PairTable) -> list[Feature]:
        """Return the products of the two axes' cuts that the table's effects need."""
        rules = [
            r for r in self._rules if r.kind == "pair_table" and r.conditions in set(product(table.rows, table.columns))
        ]
        axes = []
        for conditions in (table.rows, table.columns):
            encoded = list(map(self._encode_condition, conditions))
            if not rules or not all(encoded):
                return []
            cuts = [terms[0] for terms in encoded if terms]
            # Each axis is taken relative to its word with the fewest effects, which is the one without any.
            effect_counts = [sum(condition in rule.conditions for rule in rules) for condition in conditions]
            reference = int(np.argmin(effect_counts))
            if cuts[0].is_ramp:
                basis = np.array(
                    [[(row >= cut) != (cut <= reference) for row in range(len(cuts))] for cut in range(1, len(cuts))]
                )
                cuts = [Term(t.column, t.end, t.start) if cut <= reference else t for cut, t in enumerate(cuts[1:], 1)]
            else:
                kept = [index for index in range(len(cuts)) if index != reference or effect_counts[index]]
                basis, cuts = np.eye(len(cuts))[kept], [cuts[index] for index in kept]
            axes.append((cuts, np.linalg.pinv(basis.astype(float))))
        effects = np.zeros((len(table.rows), len(table.columns)))
        for rule in rules:
            effects[table.rows.index(rule.conditions[0]), table.columns.index(rule.conditions[1])] = (
                self._base.get_effect(rule)[1]
            )
        weights = np.abs(axes[0][1].T @ effects @ axes[1][1])
        pairs = np.argwhere(weights > 0.01 * weights.max()).tolist()
        return [Feature(Kind.CELL, tuple(sorted((axes[0][0][row], axes[1][0][column])))) for row, column in pairs]

    def _encode_rule(self, rule: Rule, max_conditions: int) -> list[Feature]:
        columns = {self._indices[condition.column] for condition in rule.conditions}
        encoded = [self._encode_condition(condition) for condition in rule.conditions]
        if len(columns) == 1:
            terms = self._list_main_terms(column := columns.pop())
            if rule.kind == "main_effect" and column in self._constraints.fixed_words:
                terms = [term for term in terms if [term] in encoded] or terms  # A line without a rule stays at 0.
            return [Feature(Kind.MAIN, (term,)) for term in terms]
        is_in_table = rule.kind == "pair_table" and any(
            rule.conditions[0] in table.rows and rule.conditions[1] in table.columns for table in self._tables
        )
        if is_in_table or not all(encoded) or not 1 < len(columns) <= max_conditions:
            return []
        return [Feature(Kind.RULE, tuple(sorted({term for terms in encoded for term in terms or ()})))]

    def add_features(self, individual: Individual, max_conditions: int) -> Individual:
        weights, output_count = individual.to_columns(), len(individual.weights)
        features: list[tuple[Feature, int, float]] = []
        for rule in self._rules:
            output, effect = self._base.get_effect(rule)
            if (index := self._outputs[output]) is not None:
                features += [(feature, index, effect) for feature in self._encode_rule(rule, max_conditions)]
        for table in self._tables if output_count == 1 and max_conditions > 1 else ():
            features += [(feature, 0, 1.0) for feature in self._list_cells(table)]
        for feature, output, effect in features:
            can_exist = feature.kind == Kind.MAIN or self._constraints.can_interact[list(feature.columns)].all()
            is_unconstrained = feature.kind != Kind.CELL or not self._constraints.monotone[list(feature.columns)].any()
            if can_exist and is_unconstrained and feature not in self._constraints.pins:
                weights.setdefault(feature, np.zeros(output_count))[output] = np.copysign(START_WEIGHT, effect)
        return Individual.from_columns(weights)
