"""The SGERD rule generator (Mansoori et al. 2008, as stated by Ho et al. 2012), and its evaluation on the shards.

One run breeds a separate rule base for each individual of a word search. It uses only global sums, so an individual's
rules depend neither on the sharding nor on the other individuals.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from fuzzy_core.dataset.binning import BinnedRows
from fuzzy_core.dataset.dataset import BinnedDataset
from fuzzy_core.fuzzy_sets.vocabulary import FULL_MEMBERSHIP, Vocabulary
from fuzzy_core.learners.common.extension_sums import (
    FULL_FIRING,
    MAX_SUMS_PER_CALL,
    RuleArrays,
    compute_column_extension_sums,
)
from fuzzy_core.learners.common.winner_rule import HitCounts, count_winner_hits

# Equations 3.1 to 3.3 of Ho et al. (2012). Equation 3.4 is "subspace" with another base for the threshold.
FitnessCriterion = Literal["product", "difference", "subspace"]
DEFAULT_THRESHOLD_BASE = 0.5


class RuleExtensions(NamedTuple):
    """Parent rules, sorted by individual, each to be extended by every term of its column in `added_columns`."""

    individuals: np.ndarray
    parents: np.ndarray
    added_columns: np.ndarray


class RulePopulation(NamedTuple):
    """The rules of several individuals, by [rule]."""

    individuals: np.ndarray
    terms: np.ndarray  # [rule, condition], ascending and padded with -1.
    labels: np.ndarray
    fitness: np.ndarray

    def take(self, indices: np.ndarray) -> RulePopulation:
        return RulePopulation(*(field[indices] for field in self))


@dataclass(frozen=True)
class BreedingParams:
    fitness: FitnessCriterion
    rules_per_class: int  # Q
    max_conditions: int
    class_costs: np.ndarray  # [class]: a multiplier of the row weights.
    seed: int
    min_peak_membership: float = 0.0  # A word whose maximum membership is lower is excluded.


def compute_rule_fitness(
    sums: np.ndarray, thresholds: np.ndarray, params: BreedingParams
) -> tuple[np.ndarray, np.ndarray]:
    """Return each rule's class and fitness from `compute_column_extension_sums`; -inf if the rule never fires.

    P is the firing sum of the rule's class, N that of the others, and eta the weight of the class's rows whose firing
    exceeds the threshold tau. In Ho et al. (2012):

        product       P^2 / (P + N)               (3.1)
        difference    P - N                       (3.2)
        subspace      P - N + eta * (1 - tau)     (3.3, 3.4)
    """
    firing = sums[..., 0] * (params.class_costs / FULL_FIRING)
    rules = np.arange(len(sums))
    labels = firing.argmax(axis=1)
    total = firing.sum(axis=1)
    positive = firing[rules, labels]
    if params.fitness == "product":
        fitness = positive**2 / np.where(total > 0, total, 1)  # Equation 3.1.
    else:
        fitness = positive - (total - positive)  # Equation 3.2.
    if params.fitness == "subspace":  # Equation 3.3. Counting only the rule's class in eta gives the published rules.
        fitness += sums[rules, labels, 1] * params.class_costs[labels] * (1 - thresholds)
    return labels, np.where(total > 0, fitness, -np.inf)


class RuleBreeder:
    """SGERD for one individual per threshold base. `compute_sums` returns extension sums over the whole table."""

    def __init__(
        self,
        params: BreedingParams,
        term_columns: np.ndarray,
        threshold_bases: np.ndarray,
        compute_sums: Callable[[RuleExtensions], np.ndarray],
    ):
        self._params = params
        self._term_columns = term_columns
        self._threshold_bases = threshold_bases
        self._compute_sums = compute_sums
        self._column_starts = np.searchsorted(term_columns, np.arange(term_columns[-1] + 2))

    def breed_rules(self) -> list[RuleArrays]:
        """Return each individual's final main population, sorted by class and descending fitness."""
        main = self.evolve_population()
        offsets = np.searchsorted(main.individuals, np.arange(1, len(self._threshold_bases)))
        spans = np.split(np.arange(len(main.individuals)), offsets)
        return [RuleArrays(main.terms[span], main.labels[span], np.ones(len(span))) for span in spans]

    def evolve_population(self) -> RulePopulation:
        size = self._params.rules_per_class
        columns = len(self._column_starts) - 1
        individuals, added_columns = np.divmod(np.arange(len(self._threshold_bases) * columns), columns)
        empty_rules = np.full((len(individuals), min(self._params.max_conditions, columns)), -1)
        extensions = RuleExtensions(individuals, empty_rules, added_columns)
        singles = self._create_offspring(extensions, np.full(len(individuals), -np.inf))
        order, ranks = self._rank_rules(singles)
        main = singles.take(order[ranks < size])
        auxiliary = singles.take(order[ranks // size == 1])
        evolving = np.arange(len(self._threshold_bases))
        for generation in range(1, columns):
            parents, added_columns = self._select_mates(main, auxiliary, evolving, generation)
            if not len(parents):
                break
            extensions = RuleExtensions(main.individuals[parents], main.terms[parents], added_columns)
            children = self._create_offspring(extensions, main.fitness[parents])
            pool = _drop_duplicate_rules(_concatenate_populations([main, self._filter_offspring(children, main)]))
            order, ranks = self._rank_rules(pool)
            survivors = order[ranks < size]
            main, evolving = pool.take(survivors), pool.individuals[survivors[survivors >= len(main.individuals)]]
        return main

    def _get_group_ids(self, population: RulePopulation) -> np.ndarray:
        return population.individuals * len(self._params.class_costs) + population.labels

    def _rank_rules(self, population: RulePopulation) -> tuple[np.ndarray, np.ndarray]:
        """Return a stable order by individual, class and descending fitness, and the ranks within each class."""
        groups = self._get_group_ids(population)
        order = np.lexsort((-population.fitness, groups))
        return order, np.arange(len(order)) - np.searchsorted(groups[order], groups[order])

    def _filter_offspring(self, children: RulePopulation, main: RulePopulation) -> RulePopulation:
        """Drop the children that cannot enter the main population, so that they need not be sorted."""
        first, size = _find_group_ranges(self._get_group_ids(main), self._get_group_ids(children))
        is_fitter = children.fitness > main.fitness[first + size - 1]
        return children.take((size < self._params.rules_per_class) | is_fitter)

    def _select_mates(
        self, main: RulePopulation, auxiliary: RulePopulation, evolving: np.ndarray, generation: int
    ) -> tuple[np.ndarray, ...]:
        """Return the indices of the parents that draw a new column from their mate, and those columns."""
        groups = self._get_group_ids(main)
        indices = np.arange(len(main.individuals))
        first, size = _find_group_ranges(groups, groups)
        # All individuals share the random draws, so an individual's score depends only on its genes.
        shape = (3, len(self._params.class_costs), self._params.rules_per_class)
        draws = np.random.default_rng([self._params.seed, generation]).random(shape)[:, main.labels, indices - first]
        mates = first + (draws[0] * size).astype(int)
        auxiliary_start, auxiliary_size = _find_group_ranges(self._get_group_ids(auxiliary), groups)
        is_self = mates == indices
        auxiliary_mates = len(indices) + auxiliary_start + (draws[1] * auxiliary_size).astype(int)
        mates[is_self] = np.where(auxiliary_size > 0, auxiliary_mates, indices)[is_self]
        mate_terms = np.vstack([main.terms, auxiliary.terms])[mates]
        added_columns = self._term_columns[mate_terms[indices, (draws[2] * (mate_terms >= 0).sum(axis=1)).astype(int)]]
        is_new_column = ~((self._term_columns[main.terms] == added_columns[:, None]) & (main.terms >= 0)).any(axis=1)
        parents = np.flatnonzero(is_new_column & (main.terms[:, -1] < 0) & np.isin(main.individuals, evolving))
        return parents, added_columns[parents]

    def _create_offspring(self, extensions: RuleExtensions, parent_fitness: np.ndarray) -> RulePopulation:
        """Return the children that exceed `parent_fitness`, evaluated in batches of bounded size."""
        step = max(MAX_SUMS_PER_CALL // (np.diff(self._column_starts).max() * len(self._params.class_costs)), 1)
        spans = (slice(start, start + step) for start in range(0, len(parent_fitness), step))
        batches = ((RuleExtensions(*(field[span] for field in extensions)), parent_fitness[span]) for span in spans)
        return _concatenate_populations([self._create_offspring_batch(*batch) for batch in batches])

    def _create_offspring_batch(self, extensions: RuleExtensions, parent_fitness: np.ndarray) -> RulePopulation:
        parent = np.repeat(np.arange(len(parent_fitness)), np.diff(self._column_starts)[extensions.added_columns])
        first_term = self._column_starts[extensions.added_columns][parent]
        term = first_term + np.arange(len(parent)) - np.searchsorted(parent, parent)
        # tau = a^l for a child of l conditions, where a is 0.5 in equation 3.3 and is tuned in equation 3.4.
        thresholds = self._threshold_bases[extensions.individuals] ** ((extensions.parents >= 0).sum(axis=1) + 1)
        labels, fitness = compute_rule_fitness(self._compute_sums(extensions), thresholds[parent], self._params)
        fitter = np.flatnonzero(fitness > parent_fitness[parent])
        terms = np.column_stack([extensions.parents[parent[fitter], :-1], term[fitter]])
        terms.view(np.uint64).sort(axis=1)  # As an unsigned integer, the padding sorts last.
        return RulePopulation(extensions.individuals[parent[fitter]], terms, labels[fitter], fitness[fitter])


def _find_group_ranges(groups: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index and the count of each of `queries` in the sorted `groups`."""
    first = np.searchsorted(groups, queries)
    return first, np.searchsorted(groups, queries, side="right") - first


def _drop_duplicate_rules(population: RulePopulation) -> RulePopulation:
    """Keep the first occurrence of each rule within each individual."""
    keys = np.vstack([population.terms.T, population.individuals])
    order = np.lexsort(keys)
    return population.take(np.sort(order[np.diff(keys[:, order], prepend=-2).any(axis=0)]))


def _concatenate_populations(populations: list[RulePopulation]) -> RulePopulation:
    return RulePopulation(*map(np.concatenate, zip(*populations, strict=True)))


class BreedingShard:
    def __init__(
        self,
        rows: BinnedRows,
        vocabulary: Vocabulary,
        corners: np.ndarray,
        threshold_bases: np.ndarray,
        min_peak: float,
    ):
        self._rows = rows
        self._term_columns = vocabulary.term_columns
        self._threshold_bases = threshold_bases
        self._tables = [vocabulary.build_membership_table(word_corners) for word_corners in corners]
        for table in self._tables:
            table[table.max(axis=1) < min_peak * FULL_MEMBERSHIP] = 0

    def compute_sums(self, extensions: RuleExtensions) -> np.ndarray:
        offsets = np.searchsorted(extensions.individuals, np.arange(len(self._tables) + 1)).tolist()
        sums = []
        for table, base, (start, end) in zip(self._tables, self._threshold_bases, pairwise(offsets), strict=True):
            if start < end:
                parents = extensions.parents[start:end]
                added = extensions.added_columns[start:end]
                sums.append(compute_column_extension_sums(self._rows, table, self._term_columns, parents, added, base))
        return np.concatenate(sums)

    def count_hits(self, rules: Sequence[RuleArrays]) -> np.ndarray:
        pairs = zip(self._tables, rules, strict=True)
        return np.hstack([count_winner_hits(self._rows, table, self._term_columns, base) for table, base in pairs])


class BreedingEvaluator:
    """Breed and score rule bases on the shards. `corners` and `threshold_bases` are by individual."""

    def __init__(
        self,
        data: BinnedDataset,
        vocabulary: Vocabulary,
        corners: np.ndarray,
        threshold_bases: np.ndarray,
        params: BreedingParams,
    ):
        self._shards = data.shards.derive(
            BreedingShard, vocabulary, corners, threshold_bases, params.min_peak_membership
        )
        self.breeder = RuleBreeder(params, vocabulary.term_columns, threshold_bases, self._compute_sums)

    def _compute_sums(self, extensions: RuleExtensions) -> np.ndarray:
        return self._shards.total(BreedingShard.compute_sums, extensions)

    def count_hits(self) -> HitCounts:
        """Return the hits of each individual's final main population."""
        return HitCounts(*self._shards.total(BreedingShard.count_hits, self.breeder.breed_rules()))
