"""Genetic and particle swarm optimizers behind one ask-and-tell interface.

Genomes are by [individual, gene], with genes in [0, 1]. Scores are by [individual, objective], and are maximized.
"""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np
from scipy.spatial.distance import cdist

from fuzzy_core.callbacks import SearchLog, TrainingCallback
from fuzzy_core.numerics import kernel

VariationOperator = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]

NICHE_RADIUS = 0.1  # With each objective scaled to the leaders' range.


def dominates(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether `scores` Pareto-dominate `others`. Leading axes broadcast."""
    return _weakly_dominates(scores, others) & ~_weakly_dominates(others, scores)


def _weakly_dominates(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    is_no_worse = scores[..., 0] >= others[..., 0]
    for objective in range(1, scores.shape[-1]):
        is_no_worse &= scores[..., objective] >= others[..., objective]
    return is_no_worse


def find_pareto_front(scores: np.ndarray) -> np.ndarray:
    """Return the indices of the non-dominated individuals, keeping the first of any duplicates."""
    _, distinct = np.unique(scores, axis=0, return_index=True)
    return distinct[~dominates(scores[distinct, None], scores[distinct]).any(axis=0)]


class ParetoArchive:
    """The Pareto front of all individuals added so far, in the order of `find_pareto_front`."""

    def __init__(self) -> None:
        self.genomes = self.scores = np.empty((0, 0))

    def add_individuals(self, genomes: np.ndarray, scores: np.ndarray) -> bool:
        """Merge a generation into the front, and return whether the front changed."""
        if len(self.scores):
            is_new = ~_weakly_dominates(self.scores[:, None], np.asfortranarray(scores)).any(axis=0)
            if not is_new.any():
                return False
            genomes, scores = np.vstack([self.genomes, genomes[is_new]]), np.vstack([self.scores, scores[is_new]])
        front = find_pareto_front(scores)
        self.genomes, self.scores = genomes[front], scores[front]
        return True


def argsort_by_pareto_rank(scores: np.ndarray) -> np.ndarray:
    """Return a stable order by Pareto rank, then by crowding distance (Deb et al. 2002)."""
    if scores.shape[1] == 1:
        return np.argsort(-scores[:, 0], kind="stable")
    dominance = dominates(scores[:, None], scores)
    dominator_counts = dominance.sum(axis=0)
    order = []
    while len(layer := np.flatnonzero(dominator_counts == 0)):
        order.append(layer[np.argsort(-_compute_crowding_distances(scores[layer]), kind="stable")])
        dominator_counts -= dominance[layer].sum(axis=0)
        dominator_counts[layer] = -1
    return np.concatenate(order)


def _compute_crowding_distances(scores: np.ndarray) -> np.ndarray:
    distance = np.zeros(len(scores))
    for objective in scores.T:
        order = np.argsort(objective, kind="stable")
        values = objective[order]
        distance[order[1:-1]] += (values[2:] - values[:-2]) / (values[-1] - values[0] or 1)
        distance[order[[0, -1]]] = np.inf
    return distance


class Optimizer(Protocol):
    def ask(self) -> np.ndarray:
        """Return the next generation, by [individual, gene]."""

    def tell(self, scores: np.ndarray) -> None:
        """Record the scores of the last generation, by [individual, objective]."""


class SearchResult(NamedTuple):
    """The Pareto front of all evaluated individuals. With one objective, it holds only the best."""

    genomes: np.ndarray
    scores: np.ndarray
    log: SearchLog


def run_search(
    optimizer: Optimizer,
    evaluate: Callable[[np.ndarray], np.ndarray],
    generations: int,
    stage: str,
    callback: TrainingCallback,
) -> SearchResult:
    """Run `optimizer` with checkpoints. `evaluate` returns scores by [individual] or by [individual, objective]."""
    start_time = perf_counter()
    evaluations = 0
    fitness = []
    front = ParetoArchive()
    for generation in range(generations):
        genomes = optimizer.ask()
        key = f"{stage}/{generation}/{sha256(np.ascontiguousarray(genomes).data).hexdigest()[:16]}"
        scores = callback.load_checkpoint(key)
        if scores is None:
            scores, evaluation_count = _evaluate_unique_genomes(genomes, evaluate)
            evaluations += evaluation_count
            callback.save_checkpoint(key, scores)
        optimizer.tell(scores)
        front.add_individuals(genomes, scores)
        fitness.append(float(front.scores[:, 0].max()))
        callback.report_progress(stage, generation + 1, generations, fitness[-1])
    return SearchResult(
        front.genomes, front.scores, SearchLog(stage, fitness, evaluations, perf_counter() - start_time)
    )


def _evaluate_unique_genomes(
    genomes: np.ndarray, evaluate: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, int]:
    checksums = np.sort(np.einsum("ig->i", genomes))
    inverse: list[int] | slice = slice(None)
    if (checksums[1:] == checksums[:-1]).any():  # Otherwise there is no duplicate to look for.
        indices: dict[bytes, int] = {}
        inverse = [indices.setdefault(genome.tobytes(), len(indices)) for genome in genomes]
        genomes = genomes[np.unique(inverse, return_index=True)[1]]
    return np.asarray(evaluate(genomes), float).reshape(len(genomes), -1)[inverse], len(genomes)


class GeneticSearch:
    """A genetic algorithm with binary tournaments and (mu + lambda) selection; NSGA-II with several objectives."""

    def __init__(self, initial_genomes: np.ndarray, variation: VariationOperator, rng: np.random.Generator) -> None:
        self._offspring = initial_genomes
        self._variation = variation
        self._rng = rng
        self._genomes = initial_genomes[:0]
        self._scores = np.empty((0, 0))

    def ask(self) -> np.ndarray:
        if size := len(self._genomes):
            mothers, fathers = self._genomes[self._rng.integers(size, size=(2, 2, size)).min(axis=0)]
            self._offspring = self._variation(mothers, fathers, self._rng)
        return self._offspring

    def tell(self, scores: np.ndarray) -> None:
        genomes = np.vstack([self._genomes, self._offspring])
        scores = np.vstack([self._scores.reshape(-1, scores.shape[1]), scores])
        survivors = argsort_by_pareto_rank(scores)[: len(self._offspring)]
        self._genomes = genomes[survivors]
        self._scores = scores[survivors]


@dataclass(frozen=True)
class GaussianMutation:
    """Uniform crossover of groups of real-valued genes, then Gaussian noise on randomly chosen groups."""

    group_size: int
    mean_mutated_groups: float = 2.0
    noise_std: float = 0.2

    def __call__(self, mothers: np.ndarray, fathers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        groups = mothers.shape[1] // self.group_size
        from_mother, draws = np.repeat(rng.random((2, len(mothers), groups)), self.group_size, axis=2)
        children = np.where(from_mother < 0.5, mothers, fathers)
        noise = rng.normal(0, self.noise_std, children.shape) * (draws * groups < self.mean_mutated_groups)
        return np.clip(children + noise, 0, 1)


@dataclass(frozen=True)
class RandomResetting:
    """Uniform crossover of genes that encode indices, then uniform resampling of randomly chosen genes."""

    mean_mutated_genes: float = 1.5

    def __call__(self, mothers: np.ndarray, fathers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        from_mother, draws, random_genes = rng.random((3, *mothers.shape))
        children = np.where(from_mother < 0.5, mothers, fathers)
        return np.where(draws * mothers.shape[1] < self.mean_mutated_genes, random_genes, children)


@dataclass(frozen=True)
class BinaryVariation:
    """One-point crossover and bit-flip mutation of binary-coded genes, with the rates of Ho et al. (2012)."""

    bits_per_gene: int = 24
    crossover_rate: float = 0.85
    mutation_rate: float = 0.05

    def __call__(self, mothers: np.ndarray, fathers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = len(mothers)
        max_code = 2**self.bits_per_gene - 1
        shifts = np.arange(self.bits_per_gene)[::-1]
        codes = np.rint(np.stack([mothers, fathers]) * max_code).astype(np.int64)
        mother_bits, father_bits = (codes[..., None] >> shifts & 1).reshape(2, size, -1)
        bit_count = mother_bits.shape[1]
        cuts = np.where(rng.random(size) < self.crossover_rate, rng.integers(1, bit_count, size), bit_count)
        children = np.where(np.arange(bit_count) < cuts[:, None], mother_bits, father_bits)
        children ^= rng.random(children.shape) < self.mutation_rate
        return (children.reshape(size, -1, self.bits_per_gene) << shifts).sum(axis=2) / max_code


def create_initial_population(center: np.ndarray, size: int, noise_std: float, rng: np.random.Generator) -> np.ndarray:
    """Return `center` followed by `size - 1` copies with Gaussian noise."""
    return np.clip(np.vstack([center, center + rng.normal(0, noise_std, (size - 1, len(center)))]), 0, 1)


class SwarmCoefficients(NamedTuple):
    """The coefficients of Pham et al. (2019)."""

    inertia: float = 0.4
    cognitive: float = 0.2
    social: float = 0.2


class SwarmSearch:
    """A multi-objective particle swarm with fitness sharing (Salazar-Lechuga and Rowe 2005).

        v <- inertia * v + cognitive * r1 * (personal best - x) + social * r2 * (leader - x),    x <- x + v

    r1 and r2 are uniform in [0, 1]. A leader is a non-dominated position, drawn in inverse proportion to its niche
    count.
    """

    def __init__(self, initial_genomes: np.ndarray, coefficients: SwarmCoefficients, rng: np.random.Generator) -> None:
        self._positions = initial_genomes
        self._coefficients = coefficients
        self._rng = rng
        self._velocity = np.zeros_like(initial_genomes)
        self._personal_best = initial_genomes.copy()
        self._personal_best_scores = np.empty((0, 0))
        self._leaders = ParetoArchive()
        self._leader_cdf = np.empty(0)
        self._draws = np.empty((2, *initial_genomes.shape))

    def ask(self) -> np.ndarray:
        if len(self._leader_cdf):
            leader_indices = self._leader_cdf.searchsorted(self._rng.random(len(self._positions)), side="right")
            self._positions = _move_particles(
                self._positions,
                self._velocity,
                self._personal_best,
                self._leaders.genomes,
                leader_indices,
                self._rng.random(out=self._draws),
                *self._coefficients,
            )
        return self._positions

    def tell(self, scores: np.ndarray) -> None:
        if not len(self._leader_cdf):
            self._personal_best_scores = scores.copy()
        improved = np.flatnonzero(dominates(scores, self._personal_best_scores))
        self._personal_best[improved] = self._positions[improved]
        self._personal_best_scores[improved] = scores[improved]
        if self._leaders.add_individuals(self._positions, scores):
            cumulative_fitness = np.cumsum(1 / self._compute_niche_counts())
            self._leader_cdf = cumulative_fitness / cumulative_fitness[-1]

    def _compute_niche_counts(self) -> np.ndarray:
        """Return each leader's sum over all leaders of max(1 - (distance / NICHE_RADIUS)^2, 0)."""
        ranges = np.ptp(self._leaders.scores, axis=0)
        scaled = self._leaders.scores / np.where(ranges > 0, ranges, 1)
        return np.maximum(1 - (cdist(scaled, scaled) / NICHE_RADIUS) ** 2, 0).sum(axis=1)


@kernel
def _move_particles(
    positions: np.ndarray,
    velocity: np.ndarray,
    personal_best: np.ndarray,
    leaders: np.ndarray,
    leader_indices: np.ndarray,
    draws: np.ndarray,
    inertia: float,
    cognitive: float,
    social: float,
) -> np.ndarray:
    """Update `velocity` in place, and return the new positions. `draws` is by [(r1, r2), particle, gene]."""
    moved = np.empty(positions.shape)
    for particle in range(len(positions)):
        leader = leader_indices[particle]
        for gene in range(positions.shape[1]):
            position = positions[particle, gene]
            step = (
                inertia * velocity[particle, gene]
                + cognitive * draws[0, particle, gene] * (personal_best[particle, gene] - position)
                + social * draws[1, particle, gene] * (leaders[leader, gene] - position)
            )
            velocity[particle, gene] = step
            position = position + step if position + step > 0 else 0.0
            moved[particle, gene] = position if position < 1 else 1.0
    return moved
