"""What one fit is asked to do, and where a model stands on its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fuzzy_core.learners.hedge.constraints import UserConstraints
from fuzzy_core.learners.hedge.params import TUNING, HedgeSettings, get_default_max_lines
from fuzzy_core.learners.hedge.shard import Sampling, Scorer, Shard
from fuzzy_core.learners.hedge.table import BinnedTable
from fuzzy_core.learners.hedge.terms import Design, Individual, Premise, TermSpace
from fuzzy_core.losses import Loss
from fuzzy_core.shards import LocalShards, Shards, partition_across_shards

MIN_CASES = 3
MAX_CASE_SHARE = 0.49  # Bins only approximate a rule's cases, of which half of the rows is the exact limit.
SUFFICIENT_DEPARTURE = 0.5  # A rule whose cases depart by this much may have any weight.
MIN_DISPERSION = 1e-6
FULL_SAMPLE_OUTPUTS = 8  # With more outputs, each one's sample shrinks in proportion.
MAX_SIZE_FACTOR = 30
MIN_SAMPLE_ROWS = 1_000


class Residuals(NamedTuple):
    """A model's loss, with sums of its negative gradient g and its Hessian h by [output, bin]."""

    individual: Individual
    scorer: Scorer
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    squares: np.ndarray  # Of g.
    total_hessian: np.ndarray  # By [output].
    total_magnitude: np.ndarray  # Of g, by [output].
    dispersions: np.ndarray  # By [output]: the deviance that one unit of chi-squared is worth.

    def create_sampling(self, size: float, row_count: int, phase: float = 0.0) -> Sampling:
        """Draw about `size` of the table's `row_count` rows for each output."""
        factors = (size / 2 / np.array([self.total_hessian, self.total_magnitude])).astype(np.float32)
        return Sampling(factors[0], factors[1], size / row_count, phase)


@dataclass(frozen=True)
class Task:
    table: BinnedTable  # All rows, or a sample.
    case_table: BinnedTable  # The rows on which a rule is checked to read true.
    space: TermSpace
    constraints: UserConstraints
    settings: HedgeSettings
    max_lines: int
    screened_count: int  # The table's columns, among which those of `space` were chosen.
    associated_columns: frozenset[int] = frozenset()  # Those that are related to the target on their own.
    # By column: the covariance with the target of each large main effect, before interactions were added.
    main_covariances: dict[int, float] = field(default_factory=dict)
    proposal_rows: float = 0  # The least sample on which interactions are proposed.
    workers: Shards[Task] | None = None  # A copy of this task on each shard, without its rows.
    _cases: dict[Premise, np.ndarray] = field(default_factory=dict)
    _last_residuals: list[Residuals] = field(default_factory=list, init=False)

    @property
    def loss(self) -> Loss:
        return self.table.response.loss

    @property
    def row_count(self) -> int:
        return self.table.response.row_count

    @property
    def size_factor(self) -> float:
        """How many times longer than by default the model may be, from 1 to MAX_SIZE_FACTOR."""
        return min(max(self.max_lines / get_default_max_lines(self.loss.output_count), 1), MAX_SIZE_FACTOR)

    @cached_property
    def max_tables(self) -> int:
        """A cell has room for one effect, and a table has too many cells for a limit on rules."""
        return 0 if self.loss.output_count > 1 or self.settings.max_rules else self.max_lines // TUNING.lines_per_table

    def distribute(self) -> Task:
        """Return this task with `workers`. Its other fields must not change afterwards, but for the tables."""
        detached = self.table._replace(shards=LocalShards([]))
        copy = replace(self, table=detached, case_table=detached, _cases={})
        return replace(self, workers=self.table.shards.derive(_replace_state, copy))

    def map_items[Result](
        self, function: Callable[..., list[Result]], items: Sequence[Any], *args: Any
    ) -> list[Result]:
        """Spread `items` over the workers, and concatenate each one's `function(task, its_items, *args)`.

        Arrays must be contiguous, as they are after pickling, or else BLAS could round differently by engine.
        """
        workers = self.workers or LocalShards([self])
        parts = workers.map(_call_with_items, function, partition_across_shards(items, workers), *args)
        return [result for part in parts for result in part]

    def compute_residuals(self, individual: Individual) -> Residuals:
        scorer = Scorer.from_design(Design(self.space, individual.features), individual.weights)
        if self._last_residuals and self._last_residuals[0].scorer.digest == scorer.digest:
            return self._last_residuals[0]._replace(individual=individual)
        loss, sums, magnitudes = self.table.compute_total(Shard.sum_histograms, scorer)
        _, hessians, squares = sums[:, :, self.space.spans[0]].sum(axis=2) + 1e-12
        dispersions = np.maximum(squares / hessians, 1 if self.loss.is_classification else MIN_DISPERSION)
        totals = hessians, magnitudes + 1e-12, dispersions
        self._last_residuals[:] = [Residuals(individual, scorer, float(loss), sums[0], sums[1], sums[2], *totals)]
        return self._last_residuals[0]

    def plan_sampling(
        self, residuals: Residuals, scale: float = 1.0, phase: float = 0.0, min_rows: float = 0
    ) -> Sampling:
        """Sample `scale` times the usual number of rows for each output, or `min_rows`. A small table is used whole."""
        rows = self.settings.search_rows
        size = (
            TUNING.hessian_rows * self.settings.effort * self.size_factor**0.5
            if rows == "auto"
            else np.inf
            if rows == "all"
            else rows
        )
        size = max(max(size * scale, min_rows) * min(FULL_SAMPLE_OUTPUTS / self.loss.output_count, 1), MIN_SAMPLE_ROWS)
        if size >= self.table.stored_rows:
            if self.loss.output_count == 1:
                return Sampling(np.empty(0), np.empty(0), np.inf)
            size = 2 * self.table.stored_rows  # Still leaves out the rows that are certainly of another class.
        return residuals.create_sampling(size, self.row_count, phase)

    def compute_rule_bounds(self, premises: Sequence[Premise], is_strict: bool = True) -> np.ndarray:
        """Return the weights at which each premise reads true as a rule, by [(lower, upper), output, premise].

        Its cases must be a minority, whose mean lies on the side of the overall mean that the weight's sign says. If
        `is_strict`, they must lie clearly so, further for a larger weight, and no condition may work against the rule
        (Webb 2007).
        """
        output_count, response = self.loss.output_count, self.table.response
        self._count_cases(premises)
        sums = np.array([self._cases[terms] for terms in premises]).reshape(-1, 2 + 2 * output_count).T
        counts, weights, lifts, variances = sums[0], sums[1], sums[2 : 2 + output_count], sums[2 + output_count :]
        spreads = np.array([self.loss.compute_mean_derivative(mean) for mean in response.means])[:, None]
        mean_lifts = np.abs(lifts) / np.maximum(weights, 1e-300)
        is_valid = (counts >= MIN_CASES) & (counts <= MAX_CASE_SHARE * self.row_count) & (lifts != 0)
        limits = np.full(lifts.shape, np.inf)
        if is_strict:
            departures = mean_lifts / spreads
            is_valid &= departures >= TUNING.min_departure / (1 if self.loss.is_classification else 3)
            is_valid &= np.square(lifts) >= variances
            limits = np.where(departures < SUFFICIENT_DEPARTURE, departures / TUNING.departure_per_weight, np.inf)
            broader = [
                [terms[:index] + terms[index + 1 :] for index in range(len(terms) if is_open else 0)]
                for terms, is_open in zip(premises, is_valid.any(axis=0).tolist(), strict=True)
            ]
            self._count_cases([terms for group in broader for terms in group])
            owners = np.repeat(np.arange(len(premises)), [len(group) for group in broader])
            others = np.array([self._cases[terms] for group in broader for terms in group]).reshape(-1, len(sums)).T
            # A condition that excludes few rows must exclude rows that differ.
            ratios = np.where(weights[owners] > 0.8 * others[1], 1.001, TUNING.min_productivity)
            other_lifts = np.sign(lifts[:, owners]) * others[2 : 2 + output_count] / np.maximum(others[1], 1e-300)
            np.logical_and.at(is_valid.T, owners, (mean_lifts[:, owners] >= ratios * other_lifts).T)
        return np.array([np.where(is_valid & (lifts < 0), -limits, 0), np.where(is_valid & (lifts > 0), limits, 0)])

    def _count_cases(self, premises: Sequence[Premise]) -> None:
        if uncounted := [terms for terms in dict.fromkeys(premises) if terms not in self._cases]:
            (sums,) = self.case_table.compute_total(Shard.sum_cases, self.space.pack_premises(uncounted, is_crisp=True))
            self._cases.update(zip(uncounted, sums.T, strict=True))


def _replace_state(_: Shard, task: Task) -> Task:
    return task


def _call_with_items(task: Task, function: Callable[..., list[Any]], items: Sequence[Any], *args: Any) -> list[Any]:
    return function(task, items, *args) if items else []
