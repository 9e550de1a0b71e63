"""The chi-squared that a feature must gain, so that few of a model's rules are due to chance.

A family's threshold starts at Bonferroni's and falls with each discovery, as in the forward selection of Benjamini and
Gavrilov (2009). So a table without signal gives an empty model, and a table full of it keeps its weak effects.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtr, chdtrc, chdtri

from fuzzy_core.dataset.statistical_tests import apply_benjamini_hochberg
from fuzzy_core.learners.hedge.binning import Grid
from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.task import Residuals, Task
from fuzzy_core.learners.hedge.terms import Feature, Kind, Term


class Thresholds(NamedTuple):
    """In units of chi-squared with one degree of freedom."""

    weight: float  # For any weight of a main effect, in each output.
    column: float  # For the first use of a column that is not related to the target on its own.
    word: float  # For a further one.
    pair: float  # For a rule of two conditions, or the first cell of a table.
    condition: float  # What each further condition adds to that.
    cell: float  # For a further cell.
    rule_weight: float  # The part of `pair` that each output's weight must gain.

    @classmethod
    def from_discoveries(cls, task: Task, features: Sequence[Feature]) -> Thresholds:
        grids, settings, output_count = task.space.grids, task.settings, task.loss.output_count
        main_columns = {feature.terms[0].column for feature in features if feature.kind == Kind.MAIN}
        known_count = len(main_columns | task.associated_columns)
        interaction_count = sum(feature.kind in (Kind.CELL, Kind.RULE) for feature in features)
        column_tests = sum(map(_count_column_tests, grids)) * task.screened_count / len(grids)
        discovery_count = len(main_columns) + 1 if known_count else TUNING.first_discovery_share
        pair_tests = max(known_count * (known_count - 1) / 2, 1) * TUNING.pair_tests

        def compute_threshold(tests_per_discovery: float, freedom: int = 1) -> float:
            level = settings.false_discovery_rate / max(tests_per_discovery, 1)
            return settings.condition_cost * float(chdtri(freedom, level))

        weight = settings.condition_cost * (TUNING.weight_penalty + math.log(output_count) / 2)
        column = compute_threshold(column_tests * output_count / discovery_count)
        if output_count > 1:  # Small gains of many classes add up, so their sum is also tested.
            total = compute_threshold(column_tests / discovery_count, output_count - 1)
            absorbed = (
                1.25 * output_count * (chdtr(3, weight) + weight * chdtrc(1, weight))
            )  # By `weight`, in the tail.
            column = max(column, total * output_count / (output_count - 1) - absorbed + weight)
        column = max(column, weight)
        word = max(settings.condition_cost * TUNING.word_penalty, weight)
        cell = compute_threshold(TUNING.cell_tests)
        rule_weight = settings.condition_cost * (TUNING.word_penalty + math.log(output_count))
        pair = max(compute_threshold(pair_tests / (interaction_count + 1)), cell, rule_weight)
        condition = settings.condition_cost * math.log(max(known_count, 2))
        return cls(weight, column, word, pair, condition, cell, rule_weight)


def compute_split_penalty(category_count: int, member_count: np.ndarray | int) -> np.ndarray:
    """Return the chi-squared that noise gains from a free choice of `member_count` of `category_count` categories.

    It is the smaller of a union bound over the subsets, and of a bound that is linear in the categories (Scheffé).
    """
    smaller = np.maximum(np.minimum(member_count, category_count - member_count), 1)
    subsets = 2 * smaller * np.log(max(category_count, 2) / 2 / smaller) + 2 * (smaller - 1)
    extra = max(category_count - 2, 0)
    return TUNING.category_penalty * np.minimum(subsets, extra + math.sqrt(extra))


def find_associated_columns(task: Task, residuals: Residuals, terms: Sequence[Term]) -> frozenset[int]:
    """Return the columns that are related to the target on their own, by the step-up rule of Benjamini and Hochberg.

    `residuals` are those of the intercept alone, and `terms` the best main effects on them.
    """
    p_values = np.ones(len(task.space.grids))
    for term in terms:
        grid, span, lookup = (
            task.space.grids[term.column],
            task.space.spans[term.column],
            task.space.get_main_lookup(term),
        )
        weights = task.space.bin_weights[span]
        lookup = lookup - lookup @ weights / weights.sum()
        expected = residuals.hessian[:, span] @ lookup**2 * residuals.dispersions + 1e-300
        variances = np.maximum(residuals.squares[:, span] @ lookup**2, expected)
        variances = np.sqrt(variances * expected) if task.loss.is_classification else variances
        statistic = (np.square(residuals.gradient[:, span] @ lookup) / variances).max()
        if not (grid.column.is_numeric or grid.column.levels):
            statistic -= compute_split_penalty(int(np.count_nonzero(weights)), len(term.members))
        p_value = (
            chdtrc(1, max(statistic, 0))
            * _count_column_tests(grid)
            * task.loss.output_count
            * task.screened_count
            / len(p_values)
        )
        p_values[term.column] = min(p_values[term.column], p_value)
    rate = task.settings.false_discovery_rate
    if not apply_benjamini_hochberg(p_values, rate * TUNING.first_discovery_share).any():
        return frozenset()
    return frozenset(np.flatnonzero(apply_benjamini_hochberg(p_values, rate)).tolist())


def _count_column_tests(grid: Grid) -> float:
    return min(max(len(grid.knots) - 1, len(grid.column.levels) - 1, 1), TUNING.column_tests)
