"""The cost of one individual of the word search, and of scoring rows, beside ex-fuzzy's. One core, on waveform."""

import argparse
import time
from functools import partial

import numpy as np
import pyarrow as pa
from ex_fuzzy import BaseFuzzyRulesClassifier, FuzzyRulesClassifier
from threadpoolctl import threadpool_limits

from benchmarks.contenders import encode_inputs
from benchmarks.tables import make_waveform
from benchmarks.timing import measure_cpu_seconds
from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.callbacks import SearchLog, TrainingCallback
from fuzzy_core.dataset.dataset import prepare_dataset
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.fuzzy_sets.partitions import GENES_PER_COLUMN, GeneRanges, GenomeDecoder
from fuzzy_core.learners.common.ifrg_generator import IFRGParams
from fuzzy_core.learners.common.optimizers import GaussianMutation, GeneticSearch, run_search
from fuzzy_core.learners.ifrg.evaluation import WordEvaluator
from fuzzy_core.shards import LocalShards

PEER_POPULATION = 30
RANGES = GeneRanges(
    middle=(0, 0.1), core=(0, 0.2), little=(0.1, 0.7), low=(0.2, 0.8), length=(2, 2), rank_share=(0.2, 1)
)
MUTATION = GaussianMutation(GENES_PER_COLUMN, mean_mutated_groups=1.5, noise_std=0.15)


def measure_ifrg_nanoseconds(rows: int, conditions: int, population: int = 16, generations: int = 18) -> float:
    """Return the time of IFRG and scoring per individual and row. Repeated individuals are not counted."""
    for table in (make_waveform(3_000), make_waveform(rows)):  # The first search loads the kernels.
        log = search_words(table, IFRGParams(10, conditions), population, generations)
    return 1e9 * log.seconds / log.evaluations / rows


def search_words(table: pa.Table, params: IFRGParams, population: int, generations: int) -> SearchLog:
    """Run a genetic search over nine words a column, from the default words."""
    data = prepare_dataset(LocalShards([ArrowSource(table)]), ColumnRoles("class"), None, seed=0).bin_features()
    decoder = GenomeDecoder(data.binning, RANGES, 2, "k0", "trapezoid", clip_tails=True)
    evaluator = WordEvaluator(data, decoder, params)
    rng = np.random.default_rng(0)
    initial_population = np.tile(decoder.default_genome, (population, 1))
    initial_population[1:] = MUTATION(initial_population[1:], initial_population[1:], rng)
    optimiser = GeneticSearch(initial_population, MUTATION, rng)
    return run_search(
        optimiser, lambda genomes: evaluator.score_genomes(genomes, True), generations, "words", TrainingCallback()
    ).log


def measure_peer_nanoseconds(rows: int) -> float:
    """Return ex-fuzzy's time per individual and row, as the difference of two searches to exclude its setup."""
    table = make_waveform(rows)
    (X, _), measurements = encode_inputs(table, table[:0], "codes"), []
    for generations in (1, 2, 6):
        model, started = BaseFuzzyRulesClassifier(n_gen=generations, pop_size=PEER_POPULATION), time.perf_counter()
        model.fit(X, table["class"].to_numpy())
        measurements.append((time.perf_counter() - started, model.n_generations_run_ * PEER_POPULATION))
    extra_seconds, extra_individuals = np.subtract(measurements[2], measurements[1])
    return 1e9 * extra_seconds / extra_individuals / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--peer-rows", type=int, default=100_000)
    parser.add_argument("--training-rows", type=int, default=10_000, help="of the peer whose prediction is timed")
    options = parser.parse_args()
    with threadpool_limits(1):
        peer = measure_peer_nanoseconds(options.peer_rows)
        print("| One individual | ns a row | Times as fast |\n|---|--:|--:|")
        print(f"| ex-fuzzy `BaseFuzzyRulesClassifier` | {peer:.0f} | |")
        for conditions, budget in ((2, {}), (3, {"population": 4, "generations": 1})):
            ours = measure_ifrg_nanoseconds(options.rows, conditions, **budget)
            print(f"| IFRG, 30 rules of up to {conditions} conditions | {ours:.1f} | {peer / ours:.1f} |", flush=True)
        print("\n| Predicting 200,000 rows | Rules | ns a row |\n|---|--:|--:|")
        for model, rows in ((FuzzyRulesClassifier(), options.training_rows), (HedgeRuleClassifier(), options.rows)):
            train = make_waveform(rows)
            X_train, X_test = encode_inputs(train, make_waveform(200_000, seed=1), "codes")
            model.fit(X_train, train["class"].to_numpy())
            cost = 1e9 * measure_cpu_seconds(partial(model.predict, np.ascontiguousarray(X_test)), 7) / len(X_test)
            print(f"| `{type(model).__name__}` | {model.n_rules_} | {cost:.0f} |", flush=True)


if __name__ == "__main__":
    main()
