import numpy as np
import pytest

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.learners.common.optimizers import (
    BinaryVariation,
    GaussianMutation,
    GeneticSearch,
    ParetoArchive,
    RandomResetting,
    SwarmCoefficients,
    SwarmSearch,
    argsort_by_pareto_rank,
    dominates,
    find_pareto_front,
    run_search,
)

OPTIMIZERS = {
    "gaussian": lambda first, rng: GeneticSearch(first, GaussianMutation(1), rng),
    "resetting": lambda first, rng: GeneticSearch(first, RandomResetting(), rng),
    "swarm": lambda first, rng: SwarmSearch(first, SwarmCoefficients(), rng),
}


def run_optimizer(name, evaluate, callback=None):
    rng = np.random.default_rng(0)
    return run_search(OPTIMIZERS[name](rng.random((30, 6)), rng), evaluate, 30, "test", callback or TrainingCallback())


def compute_fitness(genomes, centre=0.4):
    return -((genomes - centre) ** 2).sum(axis=1)


def test_pareto_front_and_rank_with_duplicates():
    scores = np.array([[1, 1], [3, 1], [2, 2], [1, 3], [2, 2], [0, 0]])
    assert sorted(find_pareto_front(scores)) == [1, 2, 3]
    order = argsort_by_pareto_rank(scores).tolist()
    assert set(order[:2]) == {1, 3} and order[-2:] == [0, 5]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_run_search_beats_random_search(name):
    generations = []
    result = run_optimizer(name, lambda genomes: generations.append(compute_fitness(genomes)) or generations[-1])
    scores = np.concatenate(generations)
    assert result.log.fitness[-1] == compute_fitness(result.genomes)[0] == scores.max()
    assert np.median(generations[-1]) > np.median(generations[0]) / 3
    at_random = compute_fitness(np.random.default_rng(1).random((len(scores), 6)))
    assert scores.max() > at_random.max() / 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_run_search_two_objectives(name):
    scores = run_optimizer(
        name, lambda genomes: np.column_stack([compute_fitness(genomes, 0.2), compute_fitness(genomes, 0.8)])
    ).scores
    assert len(scores) > 10 and np.ptp(scores[:, 0]) > 0.5
    assert not dominates(scores[:, None], scores).any()


def test_run_search_resumes_from_checkpoints():
    class MemoryCheckpoints(TrainingCallback):
        def __init__(self):
            self.checkpoints = {}
            self.save_checkpoint, self.load_checkpoint = self.checkpoints.__setitem__, self.checkpoints.get

    callback, scored = MemoryCheckpoints(), []
    first = run_optimizer("gaussian", lambda genomes: scored.extend(genomes) or compute_fitness(genomes), callback)
    resumed = run_optimizer("gaussian", None, callback)
    assert (first.log.evaluations, resumed.log.evaluations) == (len(scored), 0)
    assert (first.genomes == resumed.genomes).all()


ZEROS, ONES = np.zeros((2_000, 3)), np.ones((2_000, 3))


def unpack_bits(genomes):
    return np.unpackbits(np.rint(genomes * 255).astype(np.uint8), axis=1).astype(int)


def test_binary_variation_one_point_crossover():
    children = unpack_bits(BinaryVariation(bits_per_gene=8, mutation_rate=0)(ZEROS, ONES, np.random.default_rng(0)))
    assert (np.diff(children) >= 0).all()
    assert set(children.sum(axis=1)) == set(range(24))
    assert children.any(axis=1).mean() == pytest.approx(0.85, abs=0.03)


def test_binary_variation_mutation_rate():
    children = unpack_bits(BinaryVariation(bits_per_gene=8)(ONES, ONES, np.random.default_rng(0)))
    assert 1 - children.mean(axis=0) == pytest.approx(np.full(24, 0.05), abs=0.02)


def test_pareto_archive_matches_front_of_all():
    scores = np.random.default_rng(0).integers(12, size=(300, 3)).astype(float)
    scores[:, 2] -= scores[:, :2].sum(axis=1)
    genomes, archive = np.arange(300.0)[:, None], ParetoArchive()
    for batch in np.split(np.arange(300), 30):
        archive.add_individuals(genomes[batch], scores[batch])
    assert archive.genomes[:, 0].tolist() == find_pareto_front(scores).tolist()
    assert not archive.add_individuals(genomes, scores)
