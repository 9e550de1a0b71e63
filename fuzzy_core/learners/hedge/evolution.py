"""The genetic search. Its genes are each column's fuzziness measures, which place the column's words.

In a generation the shards return sums that score every individual, column by column. The best genes of each column are
refined by shifting single words, and are recombined into whole models that the shards score on every row. The best of
those then gets a round of local search.
"""

from collections.abc import Sequence
from hashlib import sha256
from time import perf_counter

import msgspec
import numpy as np

from fuzzy_core.callbacks import SearchLog, TrainingCallback
from fuzzy_core.learners.common.optimizers import GaussianMutation
from fuzzy_core.learners.hedge.binning import compute_semantic_points, find_nearest_knots, get_default_measures
from fuzzy_core.learners.hedge.forward_selection import SearchState, run_round
from fuzzy_core.learners.hedge.membership_tuning import ColumnTuner, Placement, WordTuner
from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.schedule import SampleSchedule
from fuzzy_core.learners.hedge.shard import Scorer, Shard
from fuzzy_core.learners.hedge.task import Task
from fuzzy_core.learners.hedge.terms import Design, Feature, Individual

STAGE = "words"
MEASURE_RANGE = 0.25, 0.75  # Of fm(c-) and of mu(L).
GENE_SPREAD = 0.12
OFFSPRING_COUNT = 3  # Whole models that a generation scores on every row.
MAX_STALLED_GENERATIONS = 2


class _Checkpoint(msgspec.Struct):
    """The outcome of one generation."""

    features: list[Feature]
    weights: list[list[float]]
    figures: tuple[float, tuple[float, float], float, float, int]  # The other fields of `SearchState`.
    fitness: list[float]
    genes: list[list[float]]


def run_genetic_search(
    schedule: SampleSchedule, state: SearchState, seed: int, callback: TrainingCallback
) -> tuple[SearchState, SearchLog]:
    task = schedule.task
    settings, started = task.settings, perf_counter()
    generation_count = max(round(settings.generations * np.sqrt(settings.effort)), 1)
    rng = np.random.default_rng([seed, 1])
    genes = np.tile(np.interp(get_default_measures(), MEASURE_RANGE, (0, 1)), (len(task.space.grids), 1))
    first = np.clip(genes.ravel() + rng.normal(0, GENE_SPREAD, (settings.population, genes.size)), 0, 1)
    optimizer = settings.create_optimizer(first, GaussianMutation(2, len(genes), GENE_SPREAD), rng)
    history: list[float] = []
    evaluation_count = stall_count = 0
    for number in range(generation_count):
        genomes, is_last = optimizer.ask(), number + 1 == generation_count or stall_count >= MAX_STALLED_GENERATIONS
        task = schedule.get_task(state.sample_level, is_last)
        key = f"{STAGE}/{number}/{sha256(genomes.tobytes() + state.individual.weights.tobytes()).hexdigest()[:16]}"
        if (result := _load_checkpoint(callback, key)) is None:
            result = _run_generation(task, state, genes, genomes, np.random.default_rng([seed, 2, number]))
            evaluation_count += len(genomes) + OFFSPRING_COUNT
            callback.save_checkpoint(key, np.frombuffer(msgspec.msgpack.encode(result), np.uint8))
        optimizer.tell(np.array(result.fitness)[:, None])
        individual = Individual(tuple(result.features), np.array(result.weights))
        stall_count = stall_count + 1 if individual.features == state.individual.features else 0
        state, genes = SearchState(individual, *result.figures), np.array(result.genes)
        history.append(-state.loss / task.row_count)
        callback.report_progress(STAGE, number + 1, generation_count, history[-1])
        if task.table is schedule.task.table and (is_last or stall_count >= MAX_STALLED_GENERATIONS):
            break
    return state, SearchLog(STAGE, history, evaluation_count, perf_counter() - started)


def _load_checkpoint(callback: TrainingCallback, key: str) -> _Checkpoint | None:
    saved = callback.load_checkpoint(key)
    return None if saved is None else msgspec.msgpack.decode(saved.tobytes(), type=_Checkpoint)


def _run_generation(
    task: Task, state: SearchState, genes: np.ndarray, genomes: np.ndarray, rng: np.random.Generator
) -> _Checkpoint:
    """`genes` [column, measure] placed the present words, and `genomes` has the same for each individual."""
    fitness, genes = np.zeros(len(genomes)), genes.copy()
    if not task.constraints.previous:  # Retraining leaves the words where they are.
        residuals = task.compute_residuals(state.individual)
        tuner = WordTuner(task, residuals, rng)
        placements: dict[int, Placement] = {}
        trials = np.concatenate([genes[None], genomes.reshape(len(genomes), *genes.shape)])
        points = compute_semantic_points(*np.moveaxis(np.interp(trials, (0, 1), MEASURE_RANGE), -1, 0))
        items = [(column, column_tuner, points[:, column]) for column, column_tuner in tuner.columns.items()]
        for column, (gains, best) in zip(tuner.columns, task.map_items(_score_genes, items), strict=True):
            fitness += gains[1:]
            genes[column] = trials[gains.argmax(), column]
            placements |= {column: best} if best.gain > 0 else {}
        if placements:
            ranked = sorted(placements, key=lambda column: -placements[column].gain)
            sizes = sorted({-(-len(ranked) // 2**halvings) for halvings in range(OFFSPRING_COUNT)})
            offspring = [
                tuner.apply_placements({column: placements[column] for column in ranked[:size]}) for size in sizes
            ]
            scorers = [Scorer.from_design(Design(task.space, features), weights) for features, weights in offspring]
            (losses,) = task.table.compute_total(Shard.sum_losses, scorers)
            if losses.min() < residuals.loss:
                state = state._replace(individual=offspring[losses.argmin()], loss=float(losses.min()))
    state = run_round(task, state, task.settings.max_conditions, TUNING.free_words, rng)
    features, weights = state.individual
    return _Checkpoint(list(features), weights.tolist(), state[1:], fitness.tolist(), genes.tolist())


def _score_genes(
    task: Task, items: Sequence[tuple[int, ColumnTuner, np.ndarray]]
) -> list[tuple[np.ndarray, Placement]]:
    """Return for each column the gain of every individual's genes, and the best placement of its words.

    An item has the column, its tuner, and its semantic points by [individual, word], first those of the present genes.
    """
    results = []
    for column, tuner, points in items:
        grid, words = task.space.grids[column], tuner.sums.words
        old, *others = np.pad(points, ((0, 0), (1, 1)), constant_values=(0, 1))
        options = [find_nearest_knots(grid, np.interp(grid.ranks[words], old, new)) for new in others]
        scored = [tuner.score_placement(option) for option in (words, *options)]
        gains = np.maximum([placement.gain for placement in scored], 0)
        best = scored[gains.argmax()]
        results.append((gains, tuner.refine_placement(best.words) if TUNING.free_words else best))
    return results
