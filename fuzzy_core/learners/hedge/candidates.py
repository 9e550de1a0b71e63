"""The features that a round may add, shortlisted from histograms of the gradient."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, pairwise, product
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.shard import Shard
from fuzzy_core.learners.hedge.significance import Thresholds, compute_split_penalty
from fuzzy_core.learners.hedge.task import Residuals, Task
from fuzzy_core.learners.hedge.terms import (
    Feature,
    Kind,
    Premise,
    Term,
    TermSpace,
    collect_tables,
    collect_terms,
    list_knots,
)
from fuzzy_core.model.rule_base import CATEGORIES_PER_LINE
from fuzzy_core.numerics import reordering_kernel

SHORTLIST_SHARE = 0.4  # Of its threshold. A histogram understates the gain of a feature that others correlate with.
MAX_ORDERINGS = 3  # Outputs by whose gradient a column's categories are sorted.
MAX_CELLS = 3  # Candidate cells for each parent and column.
MAX_SINGLE_CATEGORIES = 12
MAX_HISTOGRAM_CELLS = 2**23
CHECKED_PROPOSALS = 2  # For each candidate rule, since many do not read true. A long model checks more.
PARENT_SAMPLE_SCALE = 4


class Cut(NamedTuple):
    """A condition that an interaction may take."""

    terms: Premise  # One, or the two slopes of a run of words.
    line_count: int  # With the words that it would add to its column.


class Parents(NamedTuple):
    """The premises that a round tries to extend."""

    premises: Sequence[Premise]
    line_counts: np.ndarray
    uses_column: np.ndarray  # By [column, parent].

    @classmethod
    def from_premises(cls, space: TermSpace, premises: Sequence[Premise]) -> Parents:
        uses_column = np.zeros((len(space.grids), len(premises)), bool)
        for index, terms in enumerate(premises):
            uses_column[[term.column for term in terms], index] = True
        return cls(premises, np.array(list(map(space.count_rule_lines, premises))), uses_column)


class CandidateGenerator:
    """The candidates of one round. Without `free_words`, new words lie at the algebra's default points."""

    def __init__(self, task: Task, residuals: Residuals, line_price: float, free_words: bool) -> None:
        self.task, self.space, self.residuals, self.line_price = task, task.space, residuals, line_price
        self.features = residuals.individual.features
        self.thresholds = Thresholds.from_discoveries(task, self.features)
        self.dispersion = float(residuals.dispersions.mean())
        self.main_terms = collect_terms(self.features, [Kind.MAIN])
        self.interaction_terms = collect_terms(self.features, [Kind.CELL, Kind.RULE])
        self.free_words = free_words

    def _list_open_knots(self, column: int, is_free: bool) -> list[int]:
        """Return the knots that may become words. None may lie on a slope that an interaction uses."""
        grid = self.space.grids[column]
        knots = range(len(grid.knots)) if is_free else self.space.algebra_knots[column]
        ramps = [sorted((term.start, term.end)) for term in self.interaction_terms[column] if term.is_ramp]
        blocked = {knot for low, high in ramps for knot in range(low + 1, high)}
        return sorted({*knots, *list_knots(self.main_terms[column] + self.interaction_terms[column])} - blocked)

    def _map_columns[Result](
        self, method: Callable[..., list[Result]], items: Sequence[Any], *args: Any
    ) -> list[Result]:
        """Call `method` on the workers with each item's arguments and then `args`, and concatenate the results."""
        state = self.residuals, self.line_price, self.free_words
        return self.task.map_items(_call_generator, items, state, method, *args)

    def propose_main_effects(self) -> list[Feature]:
        terms = self._map_columns(CandidateGenerator._propose_words, [(i,) for i in range(len(self.space.grids))])
        return [Feature(Kind.MAIN, (term,)) for term in terms]

    def _propose_words(self, column: int) -> list[Term]:
        grid, active = self.space.grids[column], self.main_terms[column]
        if column in self.task.constraints.fixed_words:
            return self.task.constraints.list_fixed_terms(column)
        specials = [Term(column, members=(index,)) for index in self.space.special_bins[column]]
        specials = self._choose_terms(column, active, len(specials), specials)
        count = round(TUNING.words_per_round * max(self.task.max_lines / 100 / self.task.loss.output_count, 1) ** 0.3)
        if grid.column.levels:
            steps = [
                Term(column, members=tuple(range(first, grid.missing_bin))) for first in range(1, grid.missing_bin)
            ]
            return specials + self._choose_terms(column, active, count, steps)
        if not grid.column.is_numeric:
            return specials + self._choose_terms(column, active, count, *self._list_splits(column))
        ramps = [term for term in active if term.is_ramp]
        first = [] if ramps else self._choose_first_ramp(column)
        if not ramps and not first:
            return specials
        anchor = (ramps or first)[0].start
        knots = np.array([knot for knot in self._list_open_knots(column, self.free_words) if knot != anchor])
        chosen = self._choose_lookups(column, active + first, self._evaluate_ramps(column, anchor, knots), count)
        return specials + first + [Term(column, anchor, knot) for knot in knots[chosen].tolist()]

    def _evaluate_ramps(self, column: int, starts: np.ndarray | int, ends: np.ndarray) -> np.ndarray:
        grid = self.space.grids[column]
        lookups, first = np.zeros((len(ends), grid.bin_count)), np.reshape(grid.knots[starts], (-1, 1))
        lookups[:, : grid.missing_bin] = ((grid.values - first) / (grid.knots[ends, None] - first)).clip(0, 1)
        return lookups

    def _choose_first_ramp(self, column: int) -> list[Term]:
        """Its start, the anchor, is the end that is nearer to the median."""
        knots, ranks = np.array(self._list_open_knots(column, is_free=False)), self.space.grids[column].ranks
        lows, highs = (knots[indices] for indices in _get_index_pairs(len(knots)))
        chosen = self._choose_lookups(column, self.main_terms[column], self._evaluate_ramps(column, lows, highs), 1)
        pairs = zip(lows[chosen].tolist(), highs[chosen].tolist(), strict=True)
        return [Term(column, *sorted(pair, key=lambda knot: abs(ranks[knot] - 0.5))) for pair in pairs]

    def _list_splits(self, column: int) -> tuple[list[Term], np.ndarray]:
        """Return subsets of each group of categories, the most extreme by gradient, and what each must gain."""
        span, other_bin = self.space.spans[column], self.space.default_bins[column]
        gradient, hessian = self.residuals.gradient[:, span], self.residuals.hessian[:, span] + 10 * self.dispersion
        outputs = np.argsort(-(gradient**2 / hessian).sum(axis=1), kind="stable")[:MAX_ORDERINGS]
        is_seen = self.space.bin_weights[span] > 0
        penalties: dict[Term, float] = {}
        for group in self.space.group_categories(column, self.main_terms[column]):
            members = np.array(group)[is_seen[list(group)]]
            sizes = _list_subset_sizes(len(members))
            if not len(sizes):
                continue
            costs = compute_split_penalty(len(members), sizes) * self.dispersion
            costs += self.line_price * ((sizes - 1) // CATEGORIES_PER_LINE)
            for output in outputs:
                order = members[
                    np.argsort(gradient[output, members] / hessian[output, members], kind="stable")
                ].tolist()
                for ranked, (size, cost) in product((order, order[::-1]), zip(sizes.tolist(), costs, strict=True)):
                    if other_bin not in ranked[:size]:  # Its complement is also tried.
                        penalties[Term(column, members=tuple(sorted(ranked[:size])))] = cost
        return list(penalties), np.array(list(penalties.values()))

    def _choose_terms(
        self,
        column: int,
        active: Sequence[Term],
        count: int,
        terms: Sequence[Term],
        penalties: np.ndarray | float = 0.0,
    ) -> list[Term]:
        if not terms:
            return []
        lookups = np.zeros((len(terms), self.space.grids[column].bin_count))
        rows = [row for row, term in enumerate(terms) for _ in term.members]
        lookups[rows, [index for term in terms for index in term.members]] = 1
        return [terms[index] for index in self._choose_lookups(column, active, lookups, count, penalties)]

    def _choose_lookups(
        self, column: int, active: Sequence[Term], lookups: np.ndarray, count: int, penalties: np.ndarray | float = 0.0
    ) -> np.ndarray:
        """Return the indices of at most `count` `lookups`, by forward selection within the column."""
        if not len(lookups):
            return np.empty(0, np.intp)
        span, ordinary_count = self.space.spans[column], self.space.grids[column].missing_bin
        lookups[:, :ordinary_count] -= (lookups[:, :ordinary_count] @ self.space.shares[column])[:, None]
        basis = np.vstack([np.ones(lookups.shape[1]), *map(self.space.get_main_lookup, active), lookups])
        gradient, hessian = (
            np.ascontiguousarray(part[:, span]) for part in (self.residuals.gradient, self.residuals.hessian)
        )
        floor = SHORTLIST_SHARE * self.thresholds.word * self.dispersion
        return _select_forward(
            basis, gradient, hessian, floor, SHORTLIST_SHARE * penalties + np.zeros(len(lookups)), count
        )

    def _list_slopes(self, column: int) -> list[Term]:
        """Return the conditions that the column's present words can express."""
        terms, grid = self.main_terms[column] + self.interaction_terms[column], self.space.grids[column]
        if column in self.task.constraints.fixed_words:
            return self.task.constraints.list_fixed_terms(column)
        specials = [Term(column, members=(index,)) for index in self.space.special_bins[column]] if terms else []
        if grid.column.is_numeric:
            return specials + [Term(column, *pair) for pair in pairwise(list_knots(terms))]
        groups = self.space.group_categories(column, terms)
        if grid.column.levels:
            return specials + [Term(column, members=tuple(range(g[0], grid.missing_bin))) for g in groups[1:]]
        sets = [term for term in terms if not self.space.is_special(term)]
        sets += [Term(column, members=group) for group in groups] if len(groups) > 2 else []
        return specials + list(dict.fromkeys(map(self._drop_other_bin, sets)))

    def _drop_other_bin(self, term: Term) -> Term:
        """Of a set and its complement, return the one that does not hold for unlisted categories."""
        is_negated = self.space.default_bins[term.column] in term.members
        return (self.space.get_complement(term) or term) if is_negated else term

    def _list_cuts(self, column: int) -> list[Cut]:
        cuts = dict.fromkeys(self._list_slopes(column), 0)
        grid, terms = self.space.grids[column], self.main_terms[column] + self.interaction_terms[column]
        if column in self.task.constraints.fixed_words:
            new: Mapping[Term, int] = {}
        elif grid.column.is_numeric:
            words, knots = list_knots(terms), self._list_open_knots(column, is_free=False)
            pairs = (pair for width in (1, 2, 4, 8) for pair in zip(knots, knots[width:], strict=False))
            free = [] if not self.free_words else self._list_open_knots(column, is_free=True)
            nearest = [(knot, words[index]) for knot in free for index in _find_neighbors(words, knot)]
            new = {
                Term(column, low, high): (low not in words) + (high not in words)
                for low, high in (*pairs, *map(sorted, nearest))
                if not any(low < word < high for word in words)
            }
        elif grid.column.levels:
            new = {Term(column, members=tuple(range(i, grid.missing_bin))): 1 for i in range(1, grid.missing_bin)}
        else:
            commonest = np.argsort(-self.space.shares[column][: len(grid.column.categories)], kind="stable")
            commonest = commonest[: min(MAX_SINGLE_CATEGORIES, grid.missing_bin - 1)]
            new = {Term(column, members=(index,)): 1 for index in commonest.tolist()}
        singles = [Cut((t,), added + self.space.count_condition_lines(t)) for t, added in {**new, **cuts}.items()]
        runs = combinations([term for term in cuts if term.is_ramp], 2)
        return singles + [Cut((rising, Term(column, falling.end, falling.start)), 1) for rising, falling in runs]

    def _choose_parents(self, max_conditions: int, rng: np.random.Generator) -> list[Premise]:
        """Draw the premises to extend: conditions of the columns with the largest effects, and present rules."""
        scorer, weights = self.residuals.scorer, self.residuals.individual.weights
        variances = np.add.reduceat((scorer.tables**2 * self.residuals.hessian).sum(axis=0), self.space.offsets[:-1])
        typical = float(variances.max()) * 0.01 + 1e-9
        priorities: dict[Premise, float] = {}
        for column in np.flatnonzero(self.task.constraints.can_interact).tolist():
            slopes = self._list_slopes(column)
            size = variances[column] + typical * (1 + 3 * len(self.interaction_terms[column]))
            priorities |= {(term,): size / len(slopes) for term in slopes}
            if not slopes and (cuts := self._list_cuts(column)):  # Its halves may still interact with another's.
                shares = self.space.shares[column]
                lookups = np.array([self.space.get_lookup(cut.terms[0])[: len(shares)] for cut in cuts])
                priorities[cuts[(lookups**2 @ shares - (lookups @ shares) ** 2).argmax()].terms] = typical / 4
        for (kind, terms), column_weights in zip(self.features, weights.T, strict=True):
            if kind in (Kind.CELL, Kind.RULE):
                columns, priority = (
                    {term.column for term in terms},
                    typical * (1 + 4 * min(np.abs(column_weights).max(), 2)),
                )
                if len(columns) < max_conditions:
                    priorities[terms] = priority
                for column in sorted(columns):  # The rest of the rule, so that this condition is chosen again.
                    priorities.setdefault(tuple(term for term in terms if term.column != column), priority / 4)
        count = TUNING.parent_count * np.sqrt(self.task.settings.effort * max(self.task.max_lines / 100, 1))
        count = min(count, MAX_HISTOGRAM_CELLS / self.residuals.gradient.size)
        keys = rng.exponential(size=len(priorities)) / np.sqrt(list(priorities.values()))
        premises = list(priorities)
        return [premises[index] for index in np.argsort(keys)[: max(round(count), 2)]]

    def propose_interactions(
        self, max_conditions: int, rng: np.random.Generator
    ) -> tuple[list[Feature], list[tuple[int, ...]]]:
        """Return the candidates, and the pairs of columns that may become tables."""
        task, parents = self.task, self._choose_parents(max_conditions, rng)
        if not parents:
            return [], []
        sampling = task.plan_sampling(self.residuals, PARENT_SAMPLE_SCALE, rng.random(), task.proposal_rows)
        arguments = self.residuals.scorer, sampling, self.space.pack_premises(parents)
        (sums,) = task.table.compute_total(Shard.sum_parent_histograms, *arguments)
        items = [
            (column, *np.ascontiguousarray(np.moveaxis(sums[:, :, self.space.spans[column]], -1, 0), np.float32))
            for column in np.flatnonzero(task.constraints.can_interact).tolist()
        ]
        proposals = self._map_columns(
            CandidateGenerator._extend_parents, items, Parents.from_premises(self.space, parents)
        )
        proposals.sort(key=attrgetter("value"), reverse=True)
        new_tables = self._choose_tables(proposals)
        tables = {*collect_tables(self.features), *new_tables}
        count = task.settings.search_rules or TUNING.interaction_count * max(task.max_lines / 100, 1) ** 0.7
        checked_count = round(CHECKED_PROPOSALS * count * task.size_factor**0.5)
        cells: list[Feature] = []
        rules: list[Proposal] = []
        for proposal in proposals:
            if len(rules) >= checked_count and (len(cells) >= 2 * count or not tables):
                break
            terms = tuple(sorted(proposal.parent + proposal.terms))
            if tuple(term.column for term in terms) in tables:
                cells += [Feature(Kind.CELL, tuple(map(self._orient_term, terms)))] * all(map(self._fits_axis, terms))
            elif proposal.is_best:
                rules.append(proposal)
        cells = list(dict.fromkeys(cells))[: round(count)]
        return cells + self._orient_rules(rules[:checked_count])[: round(count)], new_tables

    def _extend_parents(
        self, column: int, gradient: np.ndarray, hessian: np.ndarray, parents: Parents
    ) -> list[Proposal]:
        """Return the best cuts of `column` for each parent, from sums by [output, parent, bin]."""
        if not (cuts := self._list_cuts(column)):
            return []
        lookups = np.array([self.space.get_lookup(cut.terms[0]) for cut in cuts], np.float32).T
        if runs := [self.space.get_lookup(cut.terms[1]) for cut in cuts if len(cut.terms) > 1]:
            lookups[:, -len(runs) :] *= np.array(runs, np.float32).T
        masses = hessian.sum(axis=2, keepdims=True) + 1e-9
        means = hessian @ lookups / masses
        scores = gradient @ lookups - means * gradient.sum(axis=2, keepdims=True)
        # The main effect of the cut takes the share of the variance that the parent has of the rows.
        shares = np.clip(masses / self.residuals.total_hessian[:, None, None], 0, 0.95)
        variances = np.maximum(hessian @ np.square(lookups) - means**2 * masses, 0) * (1 - shares) + self.dispersion
        gains = np.maximum(scores**2 / variances - SHORTLIST_SHARE * self.thresholds.cell * self.dispersion, 0)
        values = gains.sum(axis=0) / np.add.outer(parents.line_counts, [cut.line_count for cut in cuts])
        values[parents.uses_column[column]] = 0
        best = values.argmax(axis=1)[:, None]
        if self.task.max_tables:  # A table may take several cells of one parent, but no run.
            best = np.hstack(
                [best, np.argsort(-values[:, : len(cuts) - len(runs)], axis=1, kind="stable")[:, :MAX_CELLS]]
            )
        ranked = np.take_along_axis(values, best, axis=1).ravel()
        positions = np.flatnonzero(ranked)
        rows, ranks = np.divmod(positions, best.shape[1])
        chosen = best[rows, ranks]
        outputs = gains[:, rows, chosen].argmax(axis=0)
        parts = ranked[positions], rows, chosen, outputs, np.where(scores[outputs, rows, chosen] > 0, 1, -1), ranks == 0
        return [
            Proposal(value, parents.premises[row], cuts[cut].terms, *rest)
            for value, row, cut, *rest in zip(*(part.tolist() for part in parts), strict=True)
        ]

    def _fits_axis(self, term: Term) -> bool:
        return not self.space.is_special(term) and term.column not in self.task.constraints.fixed_words

    def _choose_tables(self, proposals: Sequence[Proposal]) -> list[tuple[int, ...]]:
        """Return the pairs of columns whose proposals gain most, as far as there is room for more tables."""
        tables, monotone = collect_tables(self.features), self.task.constraints.monotone
        totals: dict[tuple[int, ...], float] = defaultdict(float)
        for proposal in proposals:
            first, second = proposal.parent[0].column, proposal.terms[0].column
            pair = (first, second) if first < second else (second, first)
            is_pair = len(proposal.parent) == len(proposal.terms) == 1
            if is_pair and pair not in tables and not (monotone[first] or monotone[second]):
                totals[pair] += proposal.value
        unfit = {f.columns for f in self.features if f.kind == Kind.RULE and not all(map(self._fits_axis, f.terms))}
        ranked = [pair for pair in sorted(totals, key=totals.__getitem__, reverse=True) if pair not in unfit]
        return ranked[: min(self.task.max_tables - len(tables), -(-self.task.max_tables // 3))]

    def _orient_term(self, term: Term) -> Term:
        """Return the term or its complement, whichever holds for fewer rows, so that typical rows have no effect."""
        return (self.space.get_complement(term) or term) if self.space.get_center(term) > 0.5 else term

    def _list_orientations(self, terms: Premise) -> list[tuple[Premise, int]]:
        """Return `terms` with the sign 1, and a single term's complement with the sign -1."""
        complement = self.space.get_complement(terms[0]) if len(terms) == 1 else None
        return [(terms, 1), ((complement,), -1)] if complement else [(terms, 1)]

    def _orient_rules(self, proposals: Sequence[Proposal]) -> list[Feature]:
        """Return each proposal in a form that reads true, if it has one.

        Beside the main effects, a rule with one condition's complement and the opposite sign is the same model.
        """
        variants: list[tuple[int, Premise, int]] = []
        for index, (_, parent, terms, _, sign, _) in enumerate(proposals):
            for (first, first_sign), (second, second_sign) in product(*map(self._list_orientations, (parent, terms))):
                variants.append((index, tuple(sorted(first + second)), sign * first_sign * second_sign))
        bounds = self.task.compute_rule_bounds([terms for _, terms, _ in variants])
        chosen: dict[int, tuple[float, Premise]] = {}
        for position, (index, terms, sign) in enumerate(variants):
            if limit := abs(bounds[int(sign > 0), proposals[index].output, position]):
                chosen[index] = max(chosen.get(index, (0, ())), (limit, terms))
        return list(dict.fromkeys(Feature(Kind.RULE, terms) for _, terms in chosen.values()))


def _call_generator(
    task: Task, items: Sequence[Any], state: tuple[Residuals, float, bool], method: Callable[..., list[Any]], *args: Any
) -> list[Any]:
    generator = CandidateGenerator(task, *state)
    return [result for item in items for result in method(generator, *item, *args)]


class Proposal(NamedTuple):
    """A parent premise with one more condition."""

    value: float  # The estimated gain for each line.
    parent: Premise
    terms: Premise
    output: int  # The one that gains most.
    sign: int  # Of its weight there.
    is_best: bool  # Among the cuts of its column.


def _find_neighbors(words: Sequence[int], knot: int) -> list[int]:
    """Return the indices of the sorted `words` just below and just above `knot`, unless it is one of them."""
    index = sum(word < knot for word in words)
    return [] if knot in words else [neighbor for neighbor in (index - 1, index) if 0 <= neighbor < len(words)]


@lru_cache(maxsize=128)
def _get_index_pairs(count: int) -> np.ndarray:
    return np.array(list(combinations(range(count), 2)), np.intp).reshape(-1, 2).T


def _list_subset_sizes(category_count: int) -> np.ndarray:
    """Past two lines of categories, only subsets that fill their last line."""
    sizes = np.arange(1, category_count)
    return sizes[(sizes <= 2 * CATEGORIES_PER_LINE) | (sizes % CATEGORIES_PER_LINE == 0)]


@reordering_kernel
def _select_forward(
    basis: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, floor: float, penalties: np.ndarray, count: int
) -> np.ndarray:
    """Choose at most `count` of the last `len(penalties)` rows of `basis` [feature, bin]. The others are in the model.

    This is Gram-Schmidt under each output's `hessian` [output, bin]. An output's gain counts as far as it exceeds
    `floor`, and a feature's gain as far as it exceeds its penalty.
    """
    feature_count, bin_count = basis.shape
    active_count = feature_count - len(penalties)
    residuals = np.empty((len(gradient), feature_count, bin_count))
    for output in range(len(gradient)):
        for feature in range(feature_count):
            for index in range(bin_count):
                residuals[output, feature, index] = basis[feature, index]
    chosen = np.empty(count, np.int64)
    for step in range(active_count + count):
        pivot = step
        if step >= active_count:
            best_gain = 0.0
            for feature in range(active_count, feature_count):
                gain = -penalties[feature - active_count]
                for output in range(len(gradient)):
                    score, variance, largest = 0.0, 0.0, 1e-12
                    for index in range(bin_count):
                        value = residuals[output, feature, index]
                        score += value * gradient[output, index]
                        variance += value * value * hessian[output, index]
                        largest += value * value
                    gain += max(score * score / (variance + 0.05 * floor * largest + 1e-12) - floor, 0.0)
                if gain > best_gain:
                    best_gain, pivot = gain, feature
            if best_gain == 0:
                return chosen[: step - active_count]
            chosen[step - active_count] = pivot - active_count
        for output in range(len(gradient)):
            direction, norm = residuals[output, pivot].copy(), 1e-12
            for index in range(bin_count):
                norm += direction[index] * direction[index] * hessian[output, index]
            for feature in range(feature_count):
                row, overlap = residuals[output, feature], 0.0
                for index in range(bin_count):
                    overlap += row[index] * direction[index] * hessian[output, index]
                overlap /= norm
                for index in range(bin_count):
                    row[index] -= overlap * direction[index]
    return chosen
