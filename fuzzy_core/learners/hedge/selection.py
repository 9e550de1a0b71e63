"""Choose features from a pool by stepwise selection on the loss's quadratic model, with the sweep operator.

A feature pays for its resources, such as a word or a table's row, unless another has already. A resource has a cost in
lines, and a threshold of significance.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fuzzy_core.learners.hedge.params import RETRAINING_FACTOR, TUNING
from fuzzy_core.learners.hedge.shard import Shard, Whitening
from fuzzy_core.learners.hedge.significance import Thresholds, compute_split_penalty
from fuzzy_core.learners.hedge.task import Residuals, Task
from fuzzy_core.learners.hedge.terms import (
    GIVEN,
    Design,
    Feature,
    Individual,
    Kind,
    Term,
    collect_tables,
    collect_terms,
    list_knots,
)
from fuzzy_core.numerics import kernel

MAX_ADJUSTMENTS = 12
MIN_CORRELATION = 0.05  # Of a main effect with the observed rates. The printed lines only approximate the bins.
CELL_LINES = 0.05  # A cell takes no line, but is not free to read.
LINE_COST = 0.1  # In rules, when those are limited.
COLUMN, NEWCOMER, WORD, TABLE, RULE, OTHER = range(6)  # The roles of resources.


class Resources(NamedTuple):
    indices: np.ndarray  # By [feature, slot], padded with -1.
    lines: np.ndarray  # By [resource].
    thresholds: np.ndarray  # By [resource], in chi-squared.


class PoolSums(NamedTuple):
    """What the rows say about a model's features and some candidates."""

    features: tuple[Feature, ...]
    whitening: Whitening
    grams: np.ndarray  # By [output, whitened feature, whitened feature].
    interaction_sums: np.ndarray  # From `Shard.sum_pool`.
    bounds: np.ndarray  # The weights that each feature may have, by [(lower, upper), output, feature].

    @classmethod
    def collect(cls, task: Task, residuals: Residuals, candidates: Sequence[Feature]) -> PoolSums:
        design = Design(task.space, sorted({*residuals.individual.features, *candidates}))
        features, (whitening, premises) = design.features, Whitening.from_design(design)
        arguments = residuals.scorer, task.plan_sampling(residuals), premises, design.interactions
        grams, sums = task.table.compute_total(Shard.sum_pool, *arguments)
        bounds = np.multiply.outer([-np.inf, np.inf], np.ones((len(grams), len(features))))
        for is_kept in (False, True):
            previous = task.constraints.previous
            if rules := [i for i, f in enumerate(features) if f.kind == Kind.RULE and (f in previous) == is_kept]:
                bounds[:, :, rules] = task.compute_rule_bounds([features[i].terms for i in rules], not is_kept)
        task.constraints.restrict_bounds(task.space, task.table.response, features, bounds)
        return cls(features, whitening, grams, sums, bounds)


class Pool:
    """A model's features and some candidates, with the quadratic model of the loss around that model."""

    def __init__(self, task: Task, residuals: Residuals, sums: PoolSums, ridges: Sequence[float]) -> None:
        self.task, self.space, self.residuals = task, task.space, residuals
        self.design = design = Design(task.space, sums.features)
        self.features, self.bounds = sums.features, sums.bounds
        self.weights = residuals.individual.expand_weights(self.features)
        self.grams, (linear, diagonals, squares) = sums.whitening.restore_gram(sums.grams), sums.interaction_sums
        indices = np.arange(design.main_count, len(self.features))
        self.grams[:, indices, indices] = np.maximum(
            self.grams[:, indices, indices], diagonals / 2
        )  # Missed by the sample.
        self.gradient = np.hstack([design.project_histogram(residuals.gradient), linear])
        self.ridge = design.compute_ridge(ridges)
        if len(self.grams) == 1:
            gram, span = self.grams[0], slice(design.main_count, None)
            covariance = gram[span, span] - np.outer(gram[0, span], gram[0, span]) / gram[0, 0]
            self.ridge[span, span] += TUNING.interaction_penalty * covariance
        self.dispersions = self._estimate_dispersions(squares / np.maximum(diagonals, 1e-12))
        self.conflicts = self._find_conflicts()

    def _estimate_dispersions(self, interaction_ratios: np.ndarray) -> np.ndarray:
        """Return the variance of each feature's score over its Hessian, by [output, feature], or the model's if larger.

        A feature whose gain rests on a few large residuals, as under a heavy tail, then has to gain that much more.
        """
        design, residuals = self.design, self.residuals
        ratios = np.hstack([np.zeros((len(self.weights), design.main_count)), interaction_ratios])
        for column, block in design.blocks.items():
            span, lookups = self.space.spans[column], design.lookups[column]
            moments = lookups * self.space.bin_weights[span] @ lookups.T
            duals = np.linalg.solve(moments + np.diag(1e-9 * moments.diagonal() + 1e-9), lookups)
            squared = np.square(np.vstack([lookups, duals])).T
            local = residuals.squares[:, span] @ squared / np.maximum(residuals.hessian[:, span] @ squared, 1e-300)
            ratios[:, block] = local.reshape(len(local), 2, -1).max(axis=1)
        overall = residuals.dispersions[:, None]
        ratios = np.maximum(ratios, overall)
        return (
            np.sqrt(ratios * overall) if self.task.loss.is_classification else ratios
        )  # Near the likelihood-ratio test.

    def _find_conflicts(self) -> np.ndarray:
        """Return by [feature, feature] whether one has a word on the other's slope, or nearly repeats it."""
        ramps = [
            (index, term.column, *sorted((term.start, term.end)), feature.kind != Kind.MAIN)
            for index, feature in enumerate(self.features)
            for term in feature.terms
            if term.is_ramp
        ]
        conflicts = _find_slope_conflicts(np.array(ramps, np.int64).reshape(-1, 5), len(self.features))
        first = sum(feature.kind < Kind.RULE for feature in self.features)
        products = self.grams[:, first:, first:].sum(axis=0)
        norms = np.sqrt(products.diagonal())
        conflicts[first:, first:] |= products > TUNING.max_cosine_similarity * np.outer(norms, norms)
        np.fill_diagonal(conflicts, False)
        return conflicts


class Selector:
    """The state of a stepwise selection, which starts from the pool's model."""

    def __init__(self, pool: Pool, line_price: float, main_covariances: Mapping[int, float]) -> None:
        """`main_covariances` is `Task.main_covariances`, which a worker's copy of the task lacks."""
        self._main_covariances = main_covariances
        self.pool, self.task, self.space, self.features = pool, pool.task, pool.space, pool.features
        self.line_price, self._can_add = line_price, True
        self.shadow_price = line_price  # The largest gain for each line that the size limit has cost.
        self.is_required = np.array([not f.terms or f in self.task.constraints.pins for f in self.features])
        self.is_offset = self.is_required & ((pool.weights <= pool.bounds[0]) | (pool.weights >= pool.bounds[1]))
        self.is_active = (pool.weights != 0) & ~self.is_offset
        self.is_active[:, 0] = True
        self.is_banned = self.is_offset | (pool.bounds[0] == pool.bounds[1])
        self.matrices = pool.grams + pool.ridge
        diagonals = np.einsum("kii->ki", self.matrices)
        diagonals += 1e-9 * diagonals + 1e-9
        self.min_pivots = 1e-8 * diagonals
        self.scores = pool.gradient + np.matvec(pool.grams, pool.weights * ~self.is_offset)
        for matrix, scores, is_active in zip(self.matrices, self.scores, self.is_active, strict=True):
            _sweep_block(matrix, scores, np.flatnonzero(is_active))
        users = defaultdict(list)
        for index in np.flatnonzero(~self.is_required).tolist():
            for column in set(self.features[index].columns):
                users[column].append(index)
        self._users = {column: np.array(users[column], np.intp) for column in pool.design.blocks}  # Features by column.
        self._kinds = np.array([feature.kind for feature in self.features])
        self._list_resources()
        self._update_thresholds()

    def _list_resources(self) -> None:
        """List what each feature needs, and the chi-squared that the search for it could gain by chance."""
        space, model = self.space, self.pool.residuals.individual.features
        main_terms, used_terms = collect_terms(model, [Kind.MAIN]), collect_terms(model, [Kind.CELL, Kind.RULE])
        row_sides = {pair: self._choose_row_side(cells) for pair, cells in collect_tables(self.features).items()}
        self._keys: dict[tuple[Any, ...], tuple[int, float]] = {}
        self._split_penalties = np.zeros(len(self.features))
        splits: dict[Term, tuple[int, float]] = {}
        rows = []
        for index, (kind, terms) in enumerate(self.features):
            needs: list[tuple[tuple[Any, ...], float]] = []
            for term in terms if kind < Kind.PINNED else ():
                column, is_shown = term.column, kind == Kind.MAIN or bool(main_terms[term.column])
                role = WORD if is_shown else OTHER
                if not is_shown and column not in self.task.associated_columns:
                    needs.append(((NEWCOMER, column), 0))
                if term.is_ramp:
                    needs += [((role, column, knot), is_shown) for knot in (term.start, term.end)]
                elif term.start == GIVEN:
                    needs.append(((role, term), is_shown))
                elif space.is_special(term):
                    is_first = space.grids[column].column.is_numeric and not main_terms[column]
                    needs += [((role, term, part), 0) for part in range(1 + is_first)]  # As many as a first ramp.
                else:
                    if term not in splits:
                        splits[term] = self._describe_split(term, main_terms[column])
                    needs.append(((role, term), splits[term][0] * is_shown))
                    self._split_penalties[index] += splits[term][1] * (kind == Kind.MAIN)
            if kind == Kind.MAIN:
                unshown = 0 if main_terms[column] else len(list_knots(used_terms[column]))
                has_reference = not space.grids[column].column.is_numeric
                needs.append(((COLUMN, column), has_reference + len(space.special_bins[column]) + unshown))
            elif kind == Kind.CELL:
                pair = self.features[index].columns
                row_term = terms[row_sides[pair]]
                row = frozenset((row_term.start, row_term.end)), row_term.members
                needs += [
                    ((TABLE, pair), 1),
                    ((OTHER, pair, row), space.count_condition_lines(row_term)),
                    ((OTHER, index), CELL_LINES),
                ]
            elif kind >= Kind.RULE:
                needs.append(((RULE if kind == Kind.RULE else OTHER, index), space.count_rule_lines(terms)))
            rows.append([self._keys.setdefault(key, (len(self._keys), lines))[0] for key, lines in needs])
        width = max(map(len, rows))
        indices = np.array([row + [-1] * (width - len(row)) for row in rows], np.int64).reshape(len(rows), width)
        lines = np.array([lines for _, lines in self._keys.values()], float)
        self.resources = Resources(indices, lines, np.zeros(len(lines)))
        self._resource_roles = np.array([self._describe_role(*key[:2]) for key in self._keys], int).reshape(-1, 3).T

    def _describe_role(self, role: int, subject: Any) -> tuple[int, bool, int]:
        """Also return whether a column is associated, and a column's first words or a rule's conditions beyond two."""
        if role == COLUMN:
            return role, subject in self.task.associated_columns, 1 + self.space.grids[subject].column.is_numeric
        return role, False, max(len(self.features[subject].terms) - 2, 0) if role == RULE else 0

    def _choose_row_side(self, cells: Sequence[Feature]) -> int:
        """Return which of a pair's columns is likely to give the table its rows."""
        model = set(self.pool.residuals.individual.features)
        cells = [cell for cell in cells if cell in model] or cells
        sizes = [len({cell.terms[side] for cell in cells}) for side in (0, 1)]
        return int(sizes[1] < sizes[0]) ^ int(max(sizes) >= 8)

    def _describe_split(self, term: Term, main_terms: Sequence[Term]) -> tuple[int, float]:
        """Return the lines that a set of categories adds to its column's other sets, and its penalty for chance."""
        space, column, members = self.space, term.column, set(term.members)
        is_seen = (space.bin_weights[space.spans[column]] > 0).tolist()
        line_count, penalty = 0, 0.0
        for group in space.group_categories(column, [other for other in main_terms if other != term]):
            inside, outside = [i for i in group if i in members], [i for i in group if i not in members]
            if inside and outside:
                line_count += sum(space.count_group_lines(column, part) for part in (inside, outside))
                line_count -= space.count_group_lines(column, group)
                if not space.grids[column].column.levels:
                    penalty += float(
                        compute_split_penalty(*(sum(is_seen[i] for i in part) for part in (group, inside)))
                    )
        return line_count, penalty

    def _update_thresholds(self) -> None:
        self.levels = levels = Thresholds.from_discoveries(self.task, self.list_active_features())
        thresholds = np.take([0, levels.weight, levels.cell, levels.rule_weight, 0], self._kinds)
        thresholds += self._split_penalties * self.task.settings.condition_cost
        surcharge = levels.word - levels.weight
        roles, is_associated, amounts = self._resource_roles
        prices = np.take(
            [0, levels.column, surcharge, levels.pair - levels.cell, levels.pair - levels.rule_weight, 0], roles
        )
        # A column's first feature also pays for its words, of which a ramp has two.
        columns = np.where(is_associated, 0, levels.column - levels.weight) - surcharge * amounts
        self.resources.thresholds[:] = np.where(roles == COLUMN, columns, prices + levels.condition * amounts)
        if previous := self.task.constraints.previous:
            is_kept = np.array([feature in previous for feature in self.features])
            thresholds *= np.where(is_kept, 0, RETRAINING_FACTOR)
            self.resources.thresholds[:] = np.maximum(self.resources.thresholds, 0) * RETRAINING_FACTOR
            kept_resources = self.resources.indices[is_kept]
            self.resources.thresholds[kept_resources[kept_resources >= 0]] = 0
        self.thresholds = thresholds * self.pool.dispersions * ~self.is_required

    def list_active_features(self) -> list[Feature]:
        return [self.features[index] for index in np.flatnonzero(self.is_active.any(axis=0) | self.is_required)]

    def get_individual(self) -> Individual:
        """Return the selected features, at the minimum of the quadratic model."""
        weights = np.where(self.is_offset, self.pool.weights, self.scores * self.is_active)
        weights[self.is_active & (weights == 0)] = 1e-12
        return Individual.from_columns(dict(zip(self.features, weights.T, strict=True)))

    def compute_size_penalty(self, is_used: np.ndarray) -> float:
        """Return the penalty, in units of the loss, for the weights that `is_used` by [output, feature]."""
        indices = np.unique(self.resources.indices[is_used.any(axis=0)])
        indices = indices[indices >= 0]
        penalty = self.thresholds[is_used].sum() + self.line_price * self.resources.lines[indices].sum()
        penalty += self.resources.thresholds[indices].sum() * self.pool.residuals.dispersions.mean()
        return float(penalty) / 2

    def predict_fall(self) -> float:
        """Return the fall in loss that the quadratic model predicts for the selection."""
        pool = self.pool
        step = self.scores * self.is_active - pool.weights * ~self.is_offset
        return float(np.vdot(pool.gradient - np.matvec(pool.grams, step) / 2, step))

    def _run(self, max_cost: float, can_add: bool = True) -> float:
        """Select within `max_cost`, and return the cost. It is in lines, or mostly in rules if those are limited."""
        pool, counts_rules = self.pool, bool(self.task.settings.max_rules)
        cost, price = _select_stepwise(
            self.matrices,
            self.scores,
            self.is_active,
            self.is_banned.copy() if can_add else np.ones_like(self.is_banned),
            self.is_required,
            self.thresholds,
            pool.bounds,
            self.min_pivots,
            pool.conflicts,
            *self.resources,
            pool.dispersions.mean(axis=0),
            self.line_price,
            counts_rules,
            float(max_cost),
        )
        self.shadow_price = max(price, self.line_price) if price else self.shadow_price
        return cost

    def _measure_cost(self) -> float:
        indices = np.unique(self.resources.indices[self.is_active.any(axis=0) | self.is_required])
        lines = self.resources.lines[indices[indices >= 0]].sum()
        return float(lines * LINE_COST + self.is_active[:, 1:].sum() if self.task.settings.max_rules else lines) + 1e-6

    def _measure_size(self, max_lines: int, max_rules: int | None) -> float:
        """Return the exact size of the selection, as a share of the limit that it is nearest to."""
        size = self.space.count_lines(self.list_active_features()) / max_lines
        return max(size, self.count_rules() / max_rules) if max_rules else size

    def count_rules(self) -> int:
        """Return an upper bound on the rules of the saved model."""
        terms, count = collect_terms(self.list_active_features()), 0
        for is_used in self.is_active | self.is_offset:
            count += int(is_used[self.pool.design.main_count :].sum())
            for column, block in self.pool.design.blocks.items():
                count += len(self.space.list_main_lines(column, terms[column])) - 1 if is_used[block].any() else 0
        return count

    def select(self, max_lines: int, max_rules: int | None, can_add: bool = True) -> None:
        """Select significant features within the limits. Each discovery lowers the thresholds for the next."""
        max_cost, self._can_add = float(max_rules or max_lines), can_add
        if (size := self._measure_size(max_lines, max_rules)) > 0.3:  # The resources only approximate the size.
            max_cost = self._measure_cost() / size
        for _ in range(MAX_ADJUSTMENTS if can_add else 0):
            levels = self.levels
            self._run(max_cost * TUNING.overshoot)
            self._update_thresholds()
            if not self._drop_misleading_effects() and np.allclose(levels, self.levels, rtol=0.03):
                break
        for attempt in range(MAX_ADJUSTMENTS + len(self.features)):
            cost = self._run(max_cost, can_add=can_add and attempt < MAX_ADJUSTMENTS / 2)
            if self._drop_misleading_effects():
                continue
            size = self._measure_size(max_lines, max_rules)
            has_room = can_add and attempt < MAX_ADJUSTMENTS / 3 and size < 0.985 and cost > max_cost - 3
            if size <= 1 and not has_room:
                break
            max_cost = max_cost / max(size, 0.5) if size < 1 else min(cost / np.sqrt(size), cost - 0.01)

    def _drop_misleading_effects(self) -> bool:
        """Drop and ban the features that make a main effect mislead. Return whether there were any."""
        was_dropped = False
        blocks, monotone = self.pool.design.blocks, self.task.constraints.monotone
        deficits = self._measure_deficits() if blocks else ()
        for position, (column, block) in enumerate(blocks.items()):
            if deficits[position] <= 0 and not monotone[column]:
                continue
            while (index := self._find_culprit(column, block, self._measure_deficits()[position])) is not None:
                self.is_banned[:, index] = was_dropped = True
                for output in np.flatnonzero(self.is_active[:, index]):
                    _sweep(self.matrices[output], self.scores[output], index)
                    self.is_active[output, index] = False
        return was_dropped

    @cached_property
    def _main_statistics(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what relates the main effects to the observed rates.

        That is each feature's covariance with them by [output, feature]; a block-diagonal matrix whose quadratic form
        is the square of the largest covariance that an effect of its size could have; and each block's start.
        """
        design, lifts, weights = self.pool.design, self.task.table.marginals.lifts, self.space.bin_weights
        moments, spreads = np.zeros((design.main_count,) * 2), (lifts**2 / (weights + 1e-300)).sum(axis=0)
        for column, block in design.blocks.items():
            span, lookups = self.space.spans[column], design.lookups[column]
            moments[block, block] = lookups * (weights[span] * spreads[span].sum()) @ lookups.T
        return design.project_histogram(lifts), moments, np.array([block.start for block in design.blocks.values()])

    def _measure_deficits(self) -> np.ndarray:
        """Return by [column with a block] how far its effect's covariance with the observed rates is below the minimum.

        An effect must correlate with those rates. Interactions must also leave it a share of what it explained without
        them, or they would stand in for it.
        """
        (contrasts, moments, starts), span = self._main_statistics, slice(self.pool.design.main_count)
        weights = self.scores[:, span] * self.is_active[:, span]
        parts = contrasts * weights, contrasts * self.pool.weights[:, span], weights @ moments * weights
        covariances, present, spreads = np.add.reduceat(np.sum(parts, axis=1), starts, axis=1)
        earlier = np.array([self._main_covariances.get(column, 0.0) for column in self.pool.design.blocks])
        minima = np.maximum(TUNING.min_main_effect_share * earlier, MIN_CORRELATION * np.sqrt(np.abs(spreads)))
        # The pool's own model needs no repair.
        minima = np.where(present > 0, np.minimum(minima, present * (0.9 if self._can_add else 0)), minima)
        is_exempt = np.logical_or.reduceat(self.is_required[span], starts) | (spreads == 0)
        return np.where(is_exempt, 0.0, minima - covariances)

    def _find_culprit(self, column: int, block: slice, deficit: float) -> int | None:
        """Return the feature whose removal best repairs an effect's `deficit` or breach of `monotone`, if any."""
        space, lookups = self.space, self.pool.design.lookups[column]
        weights, contrasts = self.scores[:, block] * self.is_active[:, block], self._main_statistics[0][:, block]
        if not weights.any() or self.is_required[block].all():
            return None
        if deficit <= 0 and (sign := self.task.constraints.monotone[column]):
            steps = sign * np.diff(lookups[:, : space.grids[column].missing_bin])
            contrasts = steps[:, (weights @ steps).argmin()][None] if steps.size else 0 * contrasts
            deficit = -np.vdot(contrasts, weights) - 1e-9
        indices = self._users[column][self.is_active[:, self._users[column]].any(axis=0)]
        if deficit <= 0 or not len(indices):
            return None
        is_active = self.is_active[:, indices]
        ratios = self.scores[:, indices] * is_active / np.where(is_active, self.matrices[:, indices, indices], 1)
        losses = -(ratios * self.scores[:, indices]).sum(axis=0)
        sensitivities = np.einsum(
            "ki,kij->kj", contrasts * self.is_active[:, block], self.matrices[:, block][:, :, indices]
        )
        repairs = np.clip(-(sensitivities * ratios).sum(axis=0), 1e-6 * deficit, deficit)
        losses[self.pool.weights[:, indices].any(axis=0)] *= 10  # It is the new features that broke it.
        return int(indices[(losses / repairs).argmin()])


def _sweep_block(matrix: np.ndarray, scores: np.ndarray, indices: np.ndarray) -> None:
    """Do what `_sweep` would for each of `indices`, with matrix products."""
    rows = matrix[indices]
    inverse = np.linalg.inv(rows[:, indices])
    inverse = (inverse + inverse.T) / 2
    solved, weights = inverse @ rows, inverse @ scores[indices]
    scores -= weights @ rows
    matrix -= rows.T @ solved
    scores[indices], matrix[indices], matrix[:, indices] = weights, solved, solved.T
    matrix[np.ix_(indices, indices)] = -inverse


@kernel
def _sweep(matrix: np.ndarray, scores: np.ndarray, pivot: int) -> None:
    """Add feature `pivot` to the model, or drop it if it is in (Goodnight 1979).

    For a feature in the model, `scores` then has its weight, and the diagonal of `matrix` minus its variance. For any
    other they have its gradient and its Hessian, given the model.
    """
    column, diagonal, score = matrix[pivot].copy(), matrix[pivot, pivot], scores[pivot]
    for row in range(len(scores)):
        factor, out = column[row] / diagonal, matrix[row]
        for index in range(len(scores)):
            out[index] -= factor * column[index]
        scores[row] -= factor * score
    for index in range(len(scores)):
        matrix[pivot, index] = matrix[index, pivot] = column[index] / abs(diagonal)
    matrix[pivot, pivot] = -1 / diagonal
    scores[pivot] = score / abs(diagonal)


@kernel
def _find_slope_conflicts(ramps: np.ndarray, feature_count: int) -> np.ndarray:
    """`ramps` is by [ramp, (feature, column, lower knot, upper knot, whether it is an interaction's)]."""
    conflicts = np.zeros((feature_count, feature_count), np.bool_)
    for first in range(len(ramps)):
        for second in range(len(ramps) if ramps[first, 4] else 0):
            low, high = ramps[first, 2], ramps[first, 3]
            if ramps[first, 1] == ramps[second, 1] and (low < ramps[second, 2] < high or low < ramps[second, 3] < high):
                conflicts[ramps[first, 0], ramps[second, 0]] = conflicts[ramps[second, 0], ramps[first, 0]] = True
    return conflicts


@kernel
def _select_stepwise(
    matrices: np.ndarray,
    scores: np.ndarray,
    is_active: np.ndarray,
    is_banned: np.ndarray,
    is_required: np.ndarray,
    thresholds: np.ndarray,
    bounds: np.ndarray,
    min_pivots: np.ndarray,
    conflicts: np.ndarray,
    resources: np.ndarray,
    resource_lines: np.ndarray,
    resource_thresholds: np.ndarray,
    dispersions: np.ndarray,
    line_price: float,
    counts_rules: bool,
    max_cost: float,
) -> tuple[float, float]:
    """Drop and add features until none is insignificant, the cost is within `max_cost`, and no other one fits.

    The arrays from `scores` to `min_pivots` are by [output, feature], but `is_required` is by [feature]. What is
    dropped is banned, so the loop ends. Return the cost, and the largest gain for each unit of cost that was given up.
    """
    output_count, feature_count = scores.shape
    line_cost, rule_cost = (LINE_COST, 1.0) if counts_rules else (1.0, 0.0)
    users, blockers = np.zeros(len(resource_lines), np.int64), np.zeros(feature_count, np.int64)
    is_used, surpluses = np.zeros(feature_count, np.bool_), np.zeros((output_count, feature_count))
    shadow_price = 0.0
    while True:
        cost = 0.0
        for feature in range(feature_count):
            weight_count = 0
            for output in range(output_count):
                weight_count += is_active[output, feature]
            cost += rule_cost * weight_count * (feature > 0)
            if (weight_count > 0 or is_required[feature]) != is_used[feature]:
                is_used[feature] = not is_used[feature]
                change = 1 if is_used[feature] else -1
                for other in range(feature_count):
                    blockers[other] += change * conflicts[feature, other]
                for resource in resources[feature]:
                    if resource >= 0:
                        users[resource] += change
        for resource in range(len(users)):
            cost += line_cost * resource_lines[resource] * (users[resource] > 0)

        # The surplus of a weight is its gain, or the loss from dropping it, less its threshold.
        weakest, weakest_output, lowest_surplus = -1, -1, 0.0
        cheapest, cheapest_output, lowest_ratio = -1, -1, np.inf
        best, best_output, highest_ratio = -1, -1, 0.0
        for feature in range(feature_count):
            if is_required[feature]:
                continue
            held, offered = 0.0, 0.0
            least_output, most_output = -1, -1
            for output in range(output_count):
                score, pivot = scores[output, feature], abs(matrices[output, feature, feature])
                is_in = is_active[output, feature]
                weight = score if is_in else score / pivot
                surplus = score * score / pivot - thresholds[output, feature]
                is_allowed = bounds[0, output, feature] <= weight <= bounds[1, output, feature]
                if is_in:
                    surplus = surplus if is_allowed else -np.inf
                    held += surplus
                    if least_output < 0 or surplus < surpluses[least_output, feature]:
                        least_output = output
                    if surplus < lowest_surplus:
                        weakest, weakest_output, lowest_surplus = feature, output, surplus
                elif is_allowed and not is_banned[output, feature] and surplus > 0:
                    surplus = surplus if matrices[output, feature, feature] > min_pivots[output, feature] else 0.0
                    offered += surplus
                    if most_output < 0 or surplus > surpluses[most_output, feature]:
                        most_output = output
                else:
                    surplus = 0.0
                surpluses[output, feature] = surplus
            if not is_used[feature] and (offered == 0 or blockers[feature]):
                continue
            own_lines, own_price, shared_lines = 0.0, 0.0, 0.0  # "Own" resources have no other user.
            for resource in resources[feature]:
                if resource >= 0:
                    others = users[resource] - is_used[feature]
                    shared_lines += resource_lines[resource] / (others + 1) ** 2
                    if others == 0:
                        own_lines += resource_lines[resource]
                        own_price += resource_thresholds[resource] * dispersions[feature]
                        own_price += resource_lines[resource] * line_price
            unit_cost = line_cost * shared_lines + rule_cost + 0.01
            if is_used[feature]:
                if held - own_price < lowest_surplus:
                    weakest, weakest_output, lowest_surplus = feature, -1, held - own_price
                ratio = (surpluses[least_output, feature] if counts_rules else held - own_price) / unit_cost
                if ratio < lowest_ratio:
                    cheapest, cheapest_output, lowest_ratio = feature, least_output if counts_rules else -1, ratio
                own_lines, own_price, unit_cost = 0.0, 0.0, rule_cost + 0.01
            if offered > 0 and cost + line_cost * own_lines + rule_cost <= max_cost:
                ratio = ((surpluses[most_output, feature] if counts_rules else offered) - own_price) / unit_cost
                if ratio > highest_ratio:
                    best, best_output, highest_ratio = feature, most_output if counts_rules else -1, ratio

        if weakest < 0 and cost > max_cost and cheapest >= 0:
            weakest, weakest_output, shadow_price = cheapest, cheapest_output, max(shadow_price, lowest_ratio)
        if weakest < 0 and best < 0:
            return cost, shadow_price
        feature, chosen_output = (weakest, weakest_output) if weakest >= 0 else (best, best_output)
        for output in range(output_count):
            is_in = is_active[output, feature]
            is_due = is_in if weakest >= 0 else not is_in and surpluses[output, feature] > 0
            if is_due and chosen_output in (-1, output):
                _sweep(matrices[output], scores[output], feature)
                is_active[output, feature] = not is_in
                is_banned[output, feature] |= is_in
