"""The `sgerd` and `opha_sgerd` learners.

`sgerd` (Mansoori et al. 2008) breeds rules from 14 fixed triangles, and selects them round-robin by class. `opha_sgerd`
(Ho et al. 2012) tunes the words for SGERD (OP-PARHA), then selects among its rules (HA-OFRB).
"""

from collections import deque
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from fuzzy_core.callbacks import SearchLog, TrainingCallback
from fuzzy_core.dataset.binning import Binning
from fuzzy_core.dataset.dataset import BinnedDataset, Dataset
from fuzzy_core.dataset.targets import rescale_weights
from fuzzy_core.estimators.classifier import RuleClassifier
from fuzzy_core.fuzzy_sets.partitions import (
    GENES_PER_COLUMN,
    GeneRanges,
    GenomeDecoder,
    Partition,
    Scaling,
    compute_uniform_corners,
    list_uniform_word_names,
)
from fuzzy_core.fuzzy_sets.vocabulary import Vocabulary
from fuzzy_core.learners.common.base import (
    Learned,
    NonNegativeInt,
    PositiveInt,
    get_default_generations,
    get_short_search_warnings,
)
from fuzzy_core.learners.common.extension_sums import RuleArrays
from fuzzy_core.learners.common.optimizers import (
    BinaryVariation,
    GaussianMutation,
    GeneticSearch,
    RandomResetting,
    VariationOperator,
    create_initial_population,
    run_search,
)
from fuzzy_core.learners.common.temperature_scaling import fit_temperature
from fuzzy_core.learners.common.winner_rule import MARGIN_UNIT, RulePoolShard, SubsetEvaluator
from fuzzy_core.learners.common.word_search import (
    MAX_INDIVIDUALS_PER_CALL,
    PopulationSize,
    SearchRows,
    draw_search_sample,
)
from fuzzy_core.learners.sgerd.breeding import (
    DEFAULT_THRESHOLD_BASE,
    BreedingEvaluator,
    BreedingParams,
    FitnessCriterion,
)
from fuzzy_core.model.rule_base import InferenceConfig, Rule, RuleBase
from fuzzy_core.model.rule_counts import add_case_counts

MAX_SGERD_COLUMNS = 64
IMBALANCE_THRESHOLD = 0.85  # Above this majority share, accuracy barely distinguishes good rules from none.
RulesPerClass = Annotated[int, Meta(ge=1, le=1_000)]  # Q

BREEDING_SAMPLE_ROWS = 100_000
PARTITION_SIZES = (2, 3, 4, 5)
MAX_SGERD_RULES_PER_CLASS = 20

PARAMETER_BOUNDS = (0.3, 0.7)  # For fm(c-), mu(L) and the threshold base a.
ZERO_RANGE = (0.0, 0.0)
OPHA_WORD_GENERATIONS = 20
OPHA_RULE_GENERATIONS = 100
OPHA_INITIAL_NOISE_STD = 0.2
OPHA_EMPTY_SLOT_FRACTION = 0.3
TARGET_POOL_SIZE = 1_000  # Keeps the cost of breeding from being quadratic in the class count.
MIN_OPHA_RULES_PER_CLASS, MAX_OPHA_RULES_PER_CLASS = 3, 20
PenaltyWeight = Annotated[float, Meta(ge=0, lt=0.5)]


@dataclass(kw_only=True, repr=False, eq=False)
class BreedingSettings:
    """The settings of both SGERD learners.

    Parameters
    ----------
    max_conditions : int, default=3
        The maximum number of conditions in a rule.
    scaling : {"blend", "minmax"}, default="blend"
        Where words lie. "minmax" spreads them over a column's range; "blend" clips its tails and moves them towards
        its rows.
    favour_rare_classes : bool, default=True
        Whether a rare class's rows count for more, so that it gets rules too.
    """

    scaling: Scaling = "blend"
    max_conditions: PositiveInt = 3
    favour_rare_classes: bool = True


class TrainingSet:
    """SGERD's training data, with the two corrections of `favour_rare_classes`.

    In a rule's class and fitness, a row is weighted by the inverse square root of its class's share. Above
    IMBALANCE_THRESHOLD the classes are instead rebalanced throughout, and the model restores the prior.
    """

    def __init__(self, data: Dataset, settings: BreedingSettings) -> None:
        self._original_data = data.select_features(MAX_SGERD_COLUMNS)
        self._settings = settings
        self._is_rebalanced = settings.favour_rare_classes and max(data.prior) > IMBALANCE_THRESHOLD
        self.data = self._original_data
        if self._is_rebalanced:
            shards = rescale_weights(data.shards, 1 / np.array(data.prior), data.row_count)
            self.data = replace(self._original_data, shards=shards)

    def create_params(self, fitness: FitnessCriterion, rules_per_class: int) -> BreedingParams:
        weight_sums = self.data.class_weight_sums
        settings = self._settings
        costs = np.sqrt(weight_sums.max() / weight_sums) if settings.favour_rare_classes else np.ones(len(weight_sums))
        min_peak = 0.5 if settings.scaling == "blend" else 0.0  # A narrow word may lie between two integers.
        return BreedingParams(fitness, rules_per_class, settings.max_conditions, costs, self.data.seed, min_peak)

    def build_rule_base(self, selected: RuleArrays, vocabulary: Vocabulary, corners: np.ndarray) -> RuleBase:
        """Build an unweighted single-winner rule base, with case counts from the whole table."""
        pairs = zip(selected.terms, selected.labels.tolist(), strict=True)
        rules = tuple(Rule(vocabulary.decode_premise(terms), label, 1.0) for terms, label in pairs)
        inference = InferenceConfig(combine="max", from_prior=self._is_rebalanced)
        base = RuleBase(rules, vocabulary.build_words(corners), vocabulary.curve, inference, self._original_data.prior)
        return fit_temperature(add_case_counts([base], self._original_data)[0], self._original_data).rule_base


@dataclass(kw_only=True, repr=False, eq=False)
class SGERDSettings(BreedingSettings):
    """The settings of `sgerd`.

    Parameters
    ----------
    max_rules : int, default=None
        By default there is no limit but the training accuracy.
    criterion : {"subspace", "product", "difference"}, default="subspace"
        A rule's fitness.
    rules_per_class : int, default=None
        The rules that each class breeds from. By default half of its share of the words, and at most 20.
    offer : {"helpful", "fittest"}, default="helpful"
        Which unused rule a class offers in its turn: the one that raises accuracy most, or the next by fitness.
    """

    criterion: FitnessCriterion = "subspace"
    rules_per_class: RulesPerClass | None = None
    max_rules: PositiveInt | None = None
    offer: Literal["helpful", "fittest"] = "helpful"


def fit_sgerd(data: Dataset, settings: SGERDSettings, callback: TrainingCallback) -> Learned:
    training = TrainingSet(data, settings)
    binned = training.data.sample_rows(BREEDING_SAMPLE_ROWS).bin_features()
    vocabulary, corners = create_fixed_triangles(binned.binning, settings.scaling)
    default_size = sum(PARTITION_SIZES) * len(training.data.features) // (2 * len(data.classes))
    rules_per_class = settings.rules_per_class or min(max(default_size, 1), MAX_SGERD_RULES_PER_CLASS)
    params = training.create_params(settings.criterion, rules_per_class)
    evaluator = BreedingEvaluator(binned, vocabulary, corners[None], np.array([DEFAULT_THRESHOLD_BASE]), params)
    (pool,) = evaluator.breeder.breed_rules()
    callback.report_progress("rules", 1, 2)
    table = vocabulary.build_membership_table(corners)
    selected = select_rules_round_robin(binned, table, vocabulary.term_columns, pool, settings)
    callback.report_progress("rules", 2, 2)
    return Learned(training.build_rule_base(pool.take(selected), vocabulary, corners))


def create_fixed_triangles(binning: Binning, scaling: Scaling) -> tuple[Vocabulary, np.ndarray]:
    """Return the vocabulary and corners of four uniform partitions, sorted by peak."""
    sets = [(name, i, count) for count in PARTITION_SIZES for i, name in enumerate(list_uniform_word_names(count))]
    order = np.argsort([i / (count - 1) for _, i, count in sets], kind="stable")
    names = [f"{name} ({i + 1} of {count})" for name, i, count in (sets[index] for index in order)]
    vocabulary = Vocabulary(binning, names, "linear")
    return vocabulary, compute_uniform_corners(binning, vocabulary.fuzzy_columns, PARTITION_SIZES, scaling)[:, order]


def select_rules_round_robin(
    data: BinnedDataset, table: np.ndarray, term_columns: np.ndarray, pool: RuleArrays, settings: SGERDSettings
) -> np.ndarray:
    """Select rules round-robin by class. After its first rule, a class stops when accuracy does not increase."""
    shards = data.shards.derive(RulePoolShard, table, term_columns, pool)
    max_candidates = 1 if settings.offer == "fittest" else None
    by_class = (np.flatnonzero(pool.labels == label) for label in np.argsort(-data.class_weight_sums, kind="stable"))
    queue = deque((candidates, True) for candidates in by_class if len(candidates))
    selected: list[int] = []
    best_correct = 0
    while queue and len(selected) != settings.max_rules:
        candidates, is_first = queue.popleft()
        subsets = np.array([[*selected, rule] for rule in candidates[:max_candidates]])
        correct = shards.total(RulePoolShard.count_hits, subsets).correct
        if is_first or correct.max() > best_correct:
            selected = [*selected, candidates[correct.argmax()]]
            best_correct = correct.max()
            if len(candidates) > 1:
                queue.append((np.delete(candidates, correct.argmax()), False))
    return np.sort(selected)


@dataclass(kw_only=True, repr=False, eq=False)
class OPHASGERDSettings(BreedingSettings):
    """The settings of `opha_sgerd`.

    Parameters
    ----------
    max_rules : int, default=None
        By default 6, and 3 more for each class.
    criterion : {"learned_subspace", "subspace", "product", "difference"}, default="learned_subspace"
        A rule's fitness.
    partition : {"k0", "k1"}, default="k0"
        "k0" gives "medium" a level of its own, so that "very low" lies inside "low".
    max_word_length : int, default=3
        "low" has length 1, "very low" 2 and "extremely low" 3.
    rules_per_class : int, default=None
        The rules that each class breeds from. By default 20, and fewer past 50 classes.
    coding : {"real", "binary"}, default="real"
        How both searches hold their genes. The paper's are binary.
    population : int, default=24
        The population size of the word search.
    generations : int, default=None
        The generations of the word search: by default 20, and fewer past 100 classes. 0 keeps the default words.
    word_score : {"graded", "accuracy"}, default="graded"
        What scores a set of words. "graded" also counts how clearly a row is won.
    search_rows : int, "auto" or "all", default="auto"
        The rows that both searches score on. "auto" is at most 10,000.
    selection_population : int, default=60
        The population size of the rule search.
    selection_generations : int, default=None
        The generations of the rule search: by default 100, and fewer past 100 classes.
    rule_penalty : float, default=0.001
        The penalty per rule, against accuracy in percent.
    length_penalty : float, default=0.009
        The penalty per condition.
    """

    criterion: Literal[FitnessCriterion, "learned_subspace"] = "learned_subspace"
    partition: Partition = "k0"
    max_word_length: Annotated[int, Meta(ge=1, le=3)] = 3
    rules_per_class: RulesPerClass | None = None
    max_rules: PositiveInt | None = None
    coding: Literal["real", "binary"] = "real"
    population: PopulationSize = 24
    generations: NonNegativeInt | None = None
    word_score: Literal["graded", "accuracy"] = "graded"
    search_rows: SearchRows = "auto"
    selection_population: PopulationSize = 60
    selection_generations: PositiveInt | None = None
    rule_penalty: PenaltyWeight = 0.001
    length_penalty: PenaltyWeight = 0.009


class WordObjective:
    """The objective of OP-PARHA. A genome is the algebra's genes, then a group whose first is the threshold base."""

    def __init__(self, training: TrainingSet, settings: OPHASGERDSettings) -> None:
        self.binned = draw_search_sample(training.data, settings.search_rows).bin_features()
        blend = settings.scaling == "blend"
        max_length = settings.max_word_length
        ranges = GeneRanges(
            ZERO_RANGE,
            ZERO_RANGE,
            ZERO_RANGE,
            PARAMETER_BOUNDS,
            ZERO_RANGE,
            PARAMETER_BOUNDS,
            (1, max_length + 1),
            (0.1, 0.9) if blend else ZERO_RANGE,
        )
        self.decoder = GenomeDecoder(self.binned.binning, ranges, max_length, settings.partition, "triangle", blend)
        self.default_genome = np.append(self.decoder.default_genome, np.full(GENES_PER_COLUMN, 0.5))
        criterion = settings.criterion
        self._threshold_bounds = PARAMETER_BOUNDS if criterion == "learned_subspace" else (DEFAULT_THRESHOLD_BASE,) * 2
        fitness = "subspace" if criterion == "learned_subspace" else criterion
        pool_share = TARGET_POOL_SIZE // len(training.data.classes)
        default_size = min(max(pool_share, MIN_OPHA_RULES_PER_CLASS), MAX_OPHA_RULES_PER_CLASS)
        self._params = training.create_params(fitness, settings.rules_per_class or default_size)
        self._is_graded = settings.word_score == "graded"

    def decode_corners(self, genomes: np.ndarray) -> np.ndarray:
        return self.decoder.decode_corners(genomes[:, :-GENES_PER_COLUMN])

    def create_evaluator(self, genomes: np.ndarray) -> BreedingEvaluator:
        threshold_bases = np.interp(genomes[:, -GENES_PER_COLUMN], (0, 1), self._threshold_bounds)
        corners = self.decode_corners(genomes)
        return BreedingEvaluator(self.binned, self.decoder.vocabulary, corners, threshold_bases, self._params)

    def score_genomes(self, genomes: np.ndarray) -> np.ndarray:
        batches = np.split(genomes, range(MAX_INDIVIDUALS_PER_CALL, len(genomes), MAX_INDIVIDUALS_PER_CALL))
        correct, graded = np.hstack([self.create_evaluator(batch).count_hits() for batch in batches])
        return (graded / MARGIN_UNIT if self._is_graded else correct) / self.binned.class_weight_sums.sum()


def fit_opha_sgerd(data: Dataset, settings: OPHASGERDSettings, callback: TrainingCallback) -> Learned:
    training = TrainingSet(data, settings)
    rng = np.random.default_rng(data.seed)
    objective = WordObjective(training, settings)
    class_count = len(data.classes)
    genome, logs = _tune_opha_words(objective, settings, rng, callback)
    (pool,) = objective.create_evaluator(genome).breeder.breed_rules()
    (corners,) = objective.decode_corners(genome)
    vocabulary = objective.decoder.vocabulary
    empty_share = 0 if settings.coding == "binary" else OPHA_EMPTY_SLOT_FRACTION
    table = vocabulary.build_membership_table(corners)
    evaluator = SubsetEvaluator(objective.binned, table, vocabulary.term_columns, pool, empty_share)
    selected, log = _select_rule_subset(evaluator, class_count, settings, rng, callback)
    warnings = get_short_search_warnings(class_count, settings.generations, settings.selection_generations)
    base = training.build_rule_base(pool.take(selected), vocabulary, corners)
    return Learned(base, searches=[*logs, log], notices=warnings)


def _tune_opha_words(
    objective: WordObjective, settings: OPHASGERDSettings, rng: np.random.Generator, callback: TrainingCallback
) -> tuple[np.ndarray, list[SearchLog]]:
    generations = settings.generations
    if generations is None:
        generations = get_default_generations(OPHA_WORD_GENERATIONS, len(objective.binned.class_weight_sums))
    if not generations:
        return objective.default_genome[None], []
    if settings.coding == "binary":
        genomes = rng.random((settings.population, len(objective.default_genome)))
        optimizer = GeneticSearch(genomes, BinaryVariation(), rng)
    else:
        genomes = create_initial_population(objective.default_genome, settings.population, OPHA_INITIAL_NOISE_STD, rng)
        optimizer = GeneticSearch(genomes, GaussianMutation(GENES_PER_COLUMN), rng)
    result = run_search(optimizer, objective.score_genomes, generations, "words", callback)
    return result.genomes, [result.log]


def _select_rule_subset(
    evaluator: SubsetEvaluator,
    class_count: int,
    settings: OPHASGERDSettings,
    rng: np.random.Generator,
    callback: TrainingCallback,
) -> tuple[np.ndarray, SearchLog]:
    """Run HA-OFRB, which maximizes accuracy in percent minus penalties per rule and per condition."""
    penalties = np.array([settings.rule_penalty, settings.length_penalty])

    def compute_objective(genomes: np.ndarray) -> np.ndarray:
        accuracy, rule_count, condition_count = evaluator.evaluate_genomes(genomes)
        return (1 - penalties.sum()) * 100 * accuracy - penalties[0] * rule_count - penalties[1] * condition_count

    initial_genomes = rng.random((settings.selection_population, settings.max_rules or 6 + 3 * class_count))
    variation: VariationOperator = BinaryVariation() if settings.coding == "binary" else RandomResetting()
    optimizer = GeneticSearch(initial_genomes, variation, rng)
    generations = settings.selection_generations or get_default_generations(OPHA_RULE_GENERATIONS, class_count, 1)
    result = run_search(optimizer, compute_objective, generations, "rules", callback)
    (subset,) = evaluator.decode_subsets(result.genomes)
    return subset[subset >= 0], result.log


@dataclass(kw_only=True, repr=False, eq=False)
class SGERDClassifier(SGERDSettings, RuleClassifier):
    """Mansoori et al. (2008): rules bred from 14 fixed triangles, with no weights; the strongest rule wins."""

    learner = "sgerd"

    def _learn(self, data: Dataset, callback: TrainingCallback) -> Learned:
        return fit_sgerd(data, self, callback)


@dataclass(kw_only=True, repr=False, eq=False)
class OPHASGERDClassifier(OPHASGERDSettings, RuleClassifier):
    """Ho et al. (2012): rules bred from tuned hedge-algebra words, with no weights; the strongest rule wins."""

    learner = "opha_sgerd"

    def _learn(self, data: Dataset, callback: TrainingCallback) -> Learned:
        return fit_opha_sgerd(data, self, callback)
