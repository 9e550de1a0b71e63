"""The settings of a fit, and the constants of the method."""

from dataclasses import dataclass
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from fuzzy_core.dataset.targets import Label
from fuzzy_core.fuzzy_sets.partitions import MembershipShape
from fuzzy_core.learners.common.base import NonNegativeInt, PositiveInt
from fuzzy_core.learners.common.word_search import PopulationSize, WordSearchSettings

Weight = Annotated[float, Meta(ge=0, le=1e300)]
ConditionCost = Annotated[float, Meta(ge=0, le=1e6)]
DiscoveryRate = Annotated[float, Meta(gt=0, le=1)]

# "lowers" gives one of many classes a negative weight. An edit writes "meaning": the words that the rule names.
PinnedRule = TypedDict(
    "PinnedRule",
    {
        "if": list[list[Any]],
        "then": Label,
        "weight": NotRequired[Weight],
        "lowers": NotRequired[bool],
        "meaning": NotRequired[dict[str, Any]],
    },
)
DeletedRule = TypedDict(
    "DeletedRule",
    {
        "if": list[list[Any]],
        "then": Label,
        "exact": NotRequired[bool],
        "lowers": NotRequired[bool],
        "meaning": NotRequired[dict[str, Any]],
    },
)

DEFAULT_MAX_LINES = 100
DEFAULT_MULTICLASS_MAX_LINES = 260
MAX_FEATURE_COLUMNS = 100
RETRAINING_FACTOR = 5.0  # Multiplies the threshold of a feature that the `start_from` model lacks.
MIN_PINNED_WEIGHT = 0.1  # On the raw scale of a standardized target.


def get_default_max_lines(output_count: int) -> int:
    return DEFAULT_MAX_LINES if output_count == 1 else DEFAULT_MULTICLASS_MAX_LINES


@dataclass(kw_only=True, repr=False, eq=False)
class HedgeSettings(WordSearchSettings):
    population: PopulationSize = 8
    generations: NonNegativeInt = 4
    search_conditions: PositiveInt = 3
    max_lines: PositiveInt | None = None
    max_rules: PositiveInt | None = None
    max_conditions: PositiveInt = 3
    false_discovery_rate: DiscoveryRate = 0.05
    condition_cost: ConditionCost = 1.0
    effort: Annotated[float, Meta(ge=0.25, le=16)] = 1.0
    shape: MembershipShape = "trapezoid"
    words: dict[str, dict[str, list[Any]]] | None = None
    monotone: dict[str, Label] | None = None
    additive_columns: list[str] | None = None
    pinned: list[PinnedRule] | None = None
    deleted: list[DeletedRule] | None = None
    n_jobs: int | None = None


@dataclass
class Tuning:
    """The constants of the method, the same for every table. `benchmarks.ablation` measures each one."""

    # Words
    grid_points: int = 48  # Candidate positions of a column's words, between its tails.
    min_grid_share: float = 0.003  # Of the rows, between two such positions.
    mu_little: float = 0.55  # The default mu(L): the share of a word's interval that the hedge "slightly" takes.
    free_words: bool = True  # Whether the genetic search may shift one word, and not only all by their measures.

    # Significance. A count of tests is what the search for one candidate amounts to, and a penalty is in chi-squared.
    column_tests: float = 3.0  # The first slope of a numeric column.
    first_discovery_share: float = 0.4  # Of the false discovery rate, for the test that a table has any signal.
    pair_tests: float = 8.0  # An interaction of two given columns.
    cell_tests: float = 4.0  # A further cell of a pair table.
    weight_penalty: float = 1.0  # Any weight of a main effect.
    word_penalty: float = 3.0  # A further word of a column that has an effect.
    category_penalty: float = 1.0  # Each category of a group that is split.
    min_reversal_z: float = 2.5  # The standard errors by which a main effect must change direction.
    move_penalty: float = 2.0  # Moving one word.

    # Size
    line_price: float = 1e-5  # The share of the null deviance that one line must explain.
    lines_per_table: int = 12  # `max_lines` over this is the limit on pair tables.

    # Main effects carry what they can
    min_main_effect_share: float = 0.3  # Of what a large one explained before there were interactions.
    interaction_penalty: float = 0.01  # On the variance of the sum of all interactions.

    # The conditions under which an interaction rule reads true
    min_departure: float = 0.12  # Of its cases' mean from the overall mean, on the raw scale. A third for a number.
    departure_per_weight: float = 0.2
    min_productivity: float = 0.9  # Its departure over that of the rule without any one condition.
    max_cosine_similarity: float = 0.96  # Between the firing of two rules.

    # Regularization
    ridge_factor: float = 2.0  # Multiplies the empirical Bayes estimate, since selected weights are overstated.
    min_precision: float = 0.25  # A floor under that estimate for log-odds, which separable rows would drive to 0.
    hessian_floor: float = 0.125  # For log-loss, a row's Hessian is at least this times its squared gradient.
    min_hessian_share: float = 0.01  # It is also at least this share of the baseline's Hessian.

    # The search
    main_effect_rounds: int = 2
    interaction_rounds: int = 3  # At most, for 100 lines.
    words_per_round: int = 3  # Candidate words of each column.
    parent_count: int = 40  # Premises that a round tries to extend, for 100 lines.
    interaction_count: int = 60  # Candidate interactions of a round, for 100 lines.
    min_round_gain: float = 0.02  # Of the loss, or of what is explained if less. Such a round is the last to grow.
    hessian_rows: int = 12_000  # The sample from which a pool's Hessian is estimated, for 100 lines.
    sample_rows: int = 25_000  # The first sample of a large table, for 100 lines.
    min_sample_gain: float = 3.0  # The chi-squared of the weakest line, below which the sample grows.
    overshoot: float = 1.2  # Forward selection goes this far past the size limit before backward elimination.


TUNING = Tuning()
