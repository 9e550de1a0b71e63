"""The `ifrg` learner (Du et al. 2020): tune the words for IFRG, then select a subset of a large rule pool."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from fuzzy_core.callbacks import SearchLog, TrainingCallback
from fuzzy_core.dataset.dataset import BinnedDataset, Dataset
from fuzzy_core.estimators.classifier import RuleClassifier
from fuzzy_core.fuzzy_sets.partitions import GENES_PER_COLUMN, GeneRanges, GenomeDecoder, MembershipShape, Partition
from fuzzy_core.learners.common.base import (
    FrontCandidate,
    Learned,
    NonNegativeInt,
    PositiveInt,
    get_default_generations,
    get_short_search_warnings,
)
from fuzzy_core.learners.common.extension_sums import RuleArrays
from fuzzy_core.learners.common.ifrg_generator import IFRGParams, RankingCriterion, compute_certainty_factors
from fuzzy_core.learners.common.optimizers import (
    GaussianMutation,
    RandomResetting,
    SearchResult,
    create_initial_population,
    find_pareto_front,
    run_search,
)
from fuzzy_core.learners.common.temperature_scaling import fit_temperatures
from fuzzy_core.learners.common.winner_rule import SubsetEvaluator
from fuzzy_core.learners.common.word_search import PopulationSize, WordSearchSettings, draw_search_sample
from fuzzy_core.learners.ifrg.evaluation import WordEvaluator
from fuzzy_core.model.rule_base import InferenceConfig, Rule, RuleBase
from fuzzy_core.model.rule_counts import add_case_counts, compute_class_firing_sums

MAX_IFRG_COLUMNS = 64
POOL_SAMPLE_ROWS = 10_000
WORD_GENERATIONS = 20
RULE_GENERATIONS = 300
EMPTY_SLOT_FRACTION = 0.3
INITIAL_NOISE_STD = {"graded": 0.05, "accuracy": 0.2}
GRADED_ACCURACY_WEIGHT = 0.7  # The weight of graded accuracy in the rule search's objective.
WORD_PENALTY = 2.0  # In rows, per unit of squared distance from the default genome.


@dataclass(kw_only=True, repr=False, eq=False)
class IFRGSettings(WordSearchSettings):
    """The settings of `ifrg`.

    Parameters
    ----------
    max_rules : int, default=None
        By default 10, and 4 more for each class.
    max_conditions : int, default=3
        The maximum number of conditions in a rule.
    condition_cost : float, default=0.25
        The rows that a condition must get right to be kept.
    shape : {"s", "trapezoid", "triangle"}, default="s"
        How a word fades.
    partition : {"k0", "k1"}, default="k0"
        "k0" gives "medium" a level of its own, so that "very low" lies inside "low".
    max_word_length : int, default=3
        "low" has length 1, "very low" 2 and "extremely low" 3.
    scaling : {"blend", "minmax"}, default="blend"
        Where words lie. "minmax" spreads them over a column's range; "blend" clips its tails and moves them towards
        its rows.
    criterion : {"product", "confidence", "support"}, default="product"
        What ranks a class's candidate rules.
    fitness : {"graded", "accuracy"}, default="graded"
        "graded" also scores each row's margin, and penalizes the words' distance from their defaults.
    generations : int, default=None
        The generations of the word search: by default 20, and fewer past 100 classes. 0 keeps the default words.
    pool_rules_per_class : int, default=300
        The candidates among which the second search chooses.
    selection_population : int, default=100
        The population size of the rule search.
    selection_generations : int, default=None
        The generations of the rule search: by default 300, and fewer past 100 classes.
    """

    generations: NonNegativeInt | None = None  # type: ignore[assignment]
    shape: MembershipShape = "s"
    partition: Partition = "k0"
    max_word_length: Annotated[int, Meta(ge=1, le=3)] = 3
    scaling: Literal["minmax", "blend"] = "blend"
    criterion: RankingCriterion = "product"
    fitness: Literal["graded", "accuracy"] = "graded"
    max_conditions: PositiveInt = 3
    max_rules: PositiveInt | None = None
    pool_rules_per_class: PositiveInt = 300
    selection_population: PopulationSize = 100
    selection_generations: PositiveInt | None = None
    condition_cost: Annotated[float, Meta(ge=0)] = 0.25


def fit_ifrg(data: Dataset, settings: IFRGSettings, callback: TrainingCallback) -> Learned:
    data, rng = data.select_features(MAX_IFRG_COLUMNS), np.random.default_rng(data.seed)
    binned = data.sample_rows(POOL_SAMPLE_ROWS).bin_features()
    blend = settings.scaling == "blend"
    ranges = GeneRanges(length=(1, settings.max_word_length + 1), rank_share=(0.1, 0.9) if blend else (0, 0))
    decoder = GenomeDecoder(binned.binning, ranges, settings.max_word_length, settings.partition, settings.shape, blend)
    genome, logs = _tune_words(data, decoder, settings, rng, callback)
    params = IFRGParams(settings.pool_rules_per_class, settings.max_conditions, settings.criterion)
    (pool,) = WordEvaluator(binned, decoder, params).generate_rules(genome)
    (corners,) = decoder.decode_corners(genome)
    vocabulary = decoder.vocabulary
    table = vocabulary.build_membership_table(corners)
    subsets, result = _select_rule_subsets(binned, table, vocabulary.term_columns, pool, settings, rng, callback)
    rules = tuple(Rule(vocabulary.decode_premise(t), int(label), 1.0) for t, label in zip(*pool[:2], strict=True))
    words = vocabulary.build_words(corners)
    pool_base = RuleBase(rules, words, vocabulary.curve, InferenceConfig(combine="max"), data.prior)
    bases = add_case_counts(_build_weighted_rule_bases(pool_base, subsets, data), data)
    candidates = [FrontCandidate(*point) for point in fit_temperatures(bases, data)]
    penalized_hits = [
        c.accuracy * binned.row_count - settings.condition_cost * c.predictor.n_conditions for c in candidates
    ]
    warnings = get_short_search_warnings(len(data.classes), settings.generations, settings.selection_generations)
    return Learned(candidates[int(np.argmax(penalized_hits))].predictor, candidates, [*logs, result.log], warnings)


def _tune_words(
    data: Dataset, decoder: GenomeDecoder, settings: IFRGSettings, rng: np.random.Generator, callback: TrainingCallback
) -> tuple[np.ndarray, list[SearchLog]]:
    generations = settings.generations
    if generations is None:
        generations = get_default_generations(WORD_GENERATIONS, len(data.classes))
    if not generations:
        return decoder.default_genome[None], []
    params = settings.get_ifrg_params(data, settings.criterion)
    sample = draw_search_sample(data, settings.search_rows).bin_features()
    evaluator = WordEvaluator(sample, decoder, params)

    def compute_fitness(genomes: np.ndarray) -> np.ndarray:
        if settings.fitness == "accuracy":
            return evaluator.score_genomes(genomes, is_graded=False)
        penalty = WORD_PENALTY * decoder.compute_distance_to_default(genomes) / sample.row_count
        return evaluator.score_genomes(genomes, is_graded=True) - penalty

    noise_std = INITIAL_NOISE_STD[settings.fitness]
    initial_genomes = create_initial_population(decoder.default_genome, settings.population, noise_std, rng)
    optimizer = settings.create_optimizer(initial_genomes, GaussianMutation(GENES_PER_COLUMN), rng)
    result = run_search(optimizer, compute_fitness, generations, "words", callback)
    return result.genomes, [result.log]


def _select_rule_subsets(
    data: BinnedDataset,
    table: np.ndarray,
    term_columns: np.ndarray,
    pool: RuleArrays,
    settings: IFRGSettings,
    rng: np.random.Generator,
    callback: TrainingCallback,
) -> tuple[list[np.ndarray], SearchResult]:
    """Optimize accuracy, rule count and condition count, and return the Pareto front's subsets and the result."""
    evaluator = SubsetEvaluator(data, table, term_columns, pool, EMPTY_SLOT_FRACTION)
    class_count = len(data.class_weight_sums)
    graded_share = GRADED_ACCURACY_WEIGHT * (settings.fitness == "graded")

    def compute_objectives(genomes: np.ndarray) -> np.ndarray:
        accuracy, rule_counts, condition_counts = evaluator.evaluate_genomes(genomes, graded_share)
        return np.column_stack([accuracy, -rule_counts, -condition_counts])

    genomes = rng.random((settings.selection_population, settings.max_rules or 10 + 4 * class_count))
    genomes[rng.random(genomes.shape) < np.linspace(0, 0.9, len(genomes))[:, None]] = 1  # Start with every size.
    generations = settings.selection_generations or get_default_generations(RULE_GENERATIONS, class_count, 1)
    optimizer = settings.create_optimizer(genomes, RandomResetting(), rng)
    result = run_search(optimizer, compute_objectives, generations, "rules", callback)
    front = find_pareto_front(result.scores[:, [0, 2]])
    subsets = [subset[subset >= 0] for subset in evaluator.decode_subsets(result.genomes[front])]
    return [subset for subset in subsets if len(subset)] or subsets, result


def _build_weighted_rule_bases(pool: RuleBase, subsets: list[np.ndarray], data: Dataset) -> list[RuleBase]:
    """Build each subset's rule base, with labels and certainty factors from the whole table."""
    used = np.unique(np.concatenate(subsets))
    sums, _ = compute_class_firing_sums(replace(pool, rules=tuple(pool.rules[index] for index in used)), data)
    rules = {
        index: Rule(pool.rules[index].conditions, int(label), round(float(weight), 3))
        for index, label, weight in zip(used, sums.argmax(axis=1), compute_certainty_factors(sums), strict=True)
    }
    return [replace(pool, rules=tuple(rules[index] for index in subset)) for subset in subsets]


@dataclass(kw_only=True, repr=False, eq=False)
class IFRGClassifier(IFRGSettings, RuleClassifier):
    """Du et al. (2020): hedge-algebra words tuned for IFRG, CF weights, and the strongest rule wins."""

    learner = "ifrg"

    def _learn(self, data: Dataset, callback: TrainingCallback) -> Learned:
        return fit_ifrg(data, self, callback)
