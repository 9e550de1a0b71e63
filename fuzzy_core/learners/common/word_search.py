"""The settings and optimizers of the word search, shared by the hedge-algebra learners."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.learners.common.base import NonNegativeInt, PositiveInt
from fuzzy_core.learners.common.ifrg_generator import IFRGParams, RankingCriterion
from fuzzy_core.learners.common.optimizers import (
    GeneticSearch,
    Optimizer,
    SwarmCoefficients,
    SwarmSearch,
    VariationOperator,
)

SearchRows = Literal["auto", "all"] | PositiveInt
PopulationSize = Annotated[int, Meta(ge=2)]
AUTO_SEARCH_ROWS = 10_000
MAX_INDIVIDUALS_PER_CALL = 64  # Bounds the memory of one call to the shards.


def draw_search_sample(data: Dataset, search_rows: SearchRows) -> Dataset:
    row_counts = {"auto": AUTO_SEARCH_ROWS, "all": data.row_count}
    return data.sample_rows(row_counts[search_rows] if isinstance(search_rows, str) else search_rows)


@dataclass(kw_only=True, repr=False, eq=False)
class WordSearchSettings:
    """The search over words.

    Parameters
    ----------
    optimiser : {"genetic", "swarm"}, default="genetic"
        A genetic algorithm or a particle swarm.
    population : int, default=24
        The population size of the word search.
    generations : int, default=20
        The generations of the word search. 0 keeps the default words.
    search_rows : int, "auto" or "all", default="auto"
        The rows that score a set of words. "auto" is at most 10,000.
    search_rules : int, default=None
        The rules that are generated to score a set of words. By default one a column, and at least three a class.
    search_conditions : int, default=1
        The maximum number of conditions in those rules.
    """

    optimiser: Literal["genetic", "swarm"] = "genetic"
    population: PopulationSize = 24
    generations: NonNegativeInt = 20
    search_rows: SearchRows = "auto"
    search_rules: PositiveInt | None = None
    search_conditions: PositiveInt = 1

    def get_ifrg_params(self, data: Dataset, criterion: RankingCriterion = "product") -> IFRGParams:
        class_count = len(data.classes)
        rule_count = self.search_rules or max(len(data.features), 3 * class_count)
        return IFRGParams(-(-rule_count // class_count), self.search_conditions, criterion)

    def create_optimizer(
        self, initial_genomes: np.ndarray, variation: VariationOperator, rng: np.random.Generator
    ) -> Optimizer:
        if self.optimiser == "genetic":
            return GeneticSearch(initial_genomes, variation, rng)
        return SwarmSearch(initial_genomes, SwarmCoefficients(), rng)
