"""CHI-BD (Elkano et al. 2018): a weighted rule for each occupied cell of a grid of triangular fuzzy sets.

Rows are binned by their strongest word, and the grid is split one column at a time from global sums. Only occupied
cells are numbered, so the size of a cell's key does not depend on the number of columns.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from scipy.sparse import csr_array
from scipy.special import gammaln

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.binning import BinnedRows, Binning, bin_rows
from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.dataset import DEFAULT_MAX_BINS, BinnedDataset, Dataset
from fuzzy_core.dataset.messages import WarningMessage
from fuzzy_core.estimators.classifier import RuleClassifier
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.fuzzy_sets.partitions import (
    MAX_UNIFORM_WORDS,
    Scaling,
    compute_uniform_corners,
    create_value_words,
    list_uniform_word_names,
)
from fuzzy_core.fuzzy_sets.vocabulary import Vocabulary
from fuzzy_core.learners.common.base import Learned, PositiveInt
from fuzzy_core.learners.common.temperature_scaling import fit_temperature
from fuzzy_core.model.rule_base import InferenceConfig, Rule, RuleBase
from fuzzy_core.model.rule_counts import add_case_counts, compute_class_firing_sums

CELL_PRIOR_ROWS = 2.0  # The strength of a cell's Dirichlet prior, in rows.

MAX_CHI_COLUMNS = 64
COLUMN_SELECTION_ROWS = 20_000
WordsByColumn = Mapping[str, Sequence[Word]]


class SparseGrid(NamedTuple):
    """Occupied cells. `transitions[level][cell, word]` is the cell at the next level, or -1 if it was dropped."""

    columns: tuple[int, ...]
    transitions: tuple[np.ndarray, ...]
    words: np.ndarray  # [cell, level]
    weight_sums: csr_array  # [cell, class]

    @classmethod
    def create_root(cls, data: BinnedDataset) -> SparseGrid:
        return cls((), (), np.empty((1, 0), np.int64), csr_array(data.class_weight_sums[None]))

    def compute_split_weights(self, data: BinnedDataset, columns: Sequence[int]) -> list[csr_array]:
        """Return the weight sums by [(cell, word), class] after a split on each of `columns`."""
        return data.shards.total(_compute_shard_split_weights, self.columns, self.transitions, len(self.words), columns)

    def split_cells(self, data: BinnedDataset, column: int, weight_sums: csr_array, max_cells: int) -> SparseGrid:
        """Split on `column`, keeping the `max_cells` cells with the largest share of any class."""
        shares = (weight_sums / data.class_weight_sums).max(axis=1).toarray().ravel()
        selected = np.sort(np.argsort(-shares, kind="stable")[: min(max_cells, np.count_nonzero(shares))])
        cell, word = np.divmod(selected, data.binning.total_bin_counts[column])
        # The extra row maps the dropped cell, -1, to itself.
        transition = np.full((len(self.words) + 1, data.binning.total_bin_counts[column]), -1, np.int32)
        transition[cell, word] = np.arange(len(selected))
        words = np.column_stack([self.words[cell], word])
        return SparseGrid((*self.columns, column), (*self.transitions, transition), words, weight_sums[selected])


def build_sparse_grid(data: BinnedDataset, max_cells: int) -> SparseGrid:
    """Build the grid over all columns. It is exact unless more than `max_cells` cells are occupied."""
    grid = SparseGrid.create_root(data)
    for column in range(len(data.binning.columns)):
        grid = grid.split_cells(data, column, grid.compute_split_weights(data, [column])[0], max_cells)
    return grid


def select_columns(data: BinnedDataset, max_columns: int, max_cells: int) -> list[int]:
    """Run forward selection while the cells fit `max_cells`, and return the prefix with the highest evidence."""
    grid = SparseGrid.create_root(data)
    remaining = list(range(len(data.binning.columns)))
    log_evidences = []
    while remaining and len(grid.columns) < max_columns:
        splits = dict(zip(remaining, grid.compute_split_weights(data, remaining), strict=True))
        feasible = [column for column in remaining if np.count_nonzero(np.diff(splits[column].indptr)) <= max_cells]
        if not feasible and grid.columns:
            break
        scores = {column: compute_log_evidence(splits[column], data) for column in feasible or remaining}
        best = max(scores, key=scores.__getitem__)
        grid = grid.split_cells(data, best, splits[best], max_cells)
        remaining = [column for column in scores if column != best]
        log_evidences.append(scores[best])
    return sorted(grid.columns[: int(np.argmax(log_evidences)) + 1])


def compute_log_evidence(weight_sums: csr_array, data: BinnedDataset) -> float:
    """Return the log Dirichlet-multinomial marginal likelihood, from `weight_sums` by [cell, class].

    With n_k rows of class k in a cell, and the prior's a_k: the sum over cells of
    log G(sum a) - log G(sum a + sum n) + sum_k [log G(a_k + n_k) - log G(a_k)], where G is the gamma function.
    """
    unit = data.class_weight_sums.sum() / data.row_count
    prior = (CELL_PRIOR_ROWS * data.class_weight_sums / data.class_weight_sums.sum())[weight_sums.indices]
    by_class = gammaln(prior + weight_sums.data / unit) - gammaln(prior)
    by_cell = gammaln(CELL_PRIOR_ROWS) - gammaln(CELL_PRIOR_ROWS + weight_sums.sum(axis=1) / unit)
    return float(by_class.sum() + by_cell.sum())


def _compute_shard_split_weights(
    rows: BinnedRows,
    columns: Sequence[int],
    transitions: Sequence[np.ndarray],
    cell_count: int,
    candidates: Sequence[int],
) -> list[csr_array]:
    cell = np.zeros(len(rows), np.int32)
    for column, transition in zip(columns, transitions, strict=True):
        cell = transition[cell, rows.bins[column]]
    in_grid = np.flatnonzero(cell >= 0)
    cell = cell[in_grid]
    labels = rows.labels[in_grid]
    weights = rows.weights[in_grid]
    splits = []
    for column in candidates:
        width = rows.binning.total_bin_counts[column]
        indices = (cell * width + rows.bins[column, in_grid], labels)
        splits.append(csr_array((weights, indices), shape=(cell_count * width, len(rows.class_offsets) - 1)))
    return splits


@dataclass(kw_only=True, repr=False, eq=False)
class ChiSettings:
    """The settings of `chi`.

    Parameters
    ----------
    words : int, default=3
        Triangles for each numeric column, from 2 to 9.
    scaling : {"blend", "minmax"}, default="blend"
        Where words lie. "minmax" spreads them over a column's range; "blend" clips its tails and moves them towards
        its rows.
    columns : {"chosen", "all"}, default="chosen"
        "chosen" adds columns while their cells explain the classes better. "all" takes `max_conditions` of them,
        in descending order of univariate relevance.
    max_conditions : int, default=8
        The maximum number of columns. Every rule has a condition for each.
    max_rules : int, default=500
        The maximum number of cells in the grid.
    class_costs : bool, default=False
        Whether a row counts for the largest class's weight divided by its own class's.
    inference : {"additive", "winner"}, default="additive"
        Whether a class scores the sum of its rules, or its strongest.
    """

    words: Annotated[int, Meta(ge=2, le=MAX_UNIFORM_WORDS)] = 3
    scaling: Scaling = "blend"
    columns: Literal["chosen", "all"] = "chosen"
    max_conditions: Annotated[int, Meta(ge=1, le=MAX_CHI_COLUMNS)] = 8
    max_rules: Annotated[PositiveInt, Meta(le=100_000)] = 500
    class_costs: bool = False
    inference: Literal["additive", "winner"] = "additive"


def fit_chi(data: Dataset, settings: ChiSettings, callback: TrainingCallback) -> Learned:
    data = data.select_features(settings.max_conditions if settings.columns == "all" else MAX_CHI_COLUMNS)
    words = _create_partitions(data, settings)
    columns = data.features
    if settings.columns == "chosen":
        sample = _bin_by_strongest_word(data.sample_rows(COLUMN_SELECTION_ROWS, reweighted=False), columns, words)
        columns = tuple(columns[j] for j in select_columns(sample, settings.max_conditions, settings.max_rules))
    grid = build_sparse_grid(_bin_by_strongest_word(data, columns, words), settings.max_rules)
    callback.report_progress("rules", 1, 2)
    inference = InferenceConfig(combine="sum" if settings.inference == "additive" else "max")
    candidates = RuleBase(_create_candidate_rules(grid, columns, words), words, "linear", inference, data.prior)
    class_weights = data.class_weight_sums
    costs = class_weights.max() / class_weights if settings.class_costs else np.ones(len(data.classes))
    firing, cases = compute_class_firing_sums(candidates, data)
    callback.report_progress("rules", 2, 2)
    rules = _assign_rule_weights(candidates.rules, firing * costs, cases, grid.weight_sums.toarray() > 0)
    base = fit_temperature(add_case_counts([replace(candidates, rules=rules)], data)[0], data).rule_base
    return Learned(base, notices=list(_iter_chi_warnings(grid, base, data, settings.max_rules)))


def _iter_chi_warnings(grid: SparseGrid, base: RuleBase, data: Dataset, max_cells: int) -> Iterator[str]:
    if dropped_share := 1 - grid.weight_sums.sum() / data.class_weight_sums.sum():
        text = (
            f"The grid reached its limit of {max_cells:,} cells (max_rules). "
            f"Those left out hold {dropped_share:.1%} of the table."
        )
        yield WarningMessage.from_text("rule_limit", text, limit=max_cells)
    if not base.rules:
        text = "No cell has a class that outweighs the others, so there is no rule. More words make smaller cells."
        yield WarningMessage.from_text("no_cell", text)


def _create_partitions(data: Dataset, settings: ChiSettings) -> dict[str, tuple[Word, ...]]:
    """Create uniform triangles, or one word per value for a column with at most `settings.words` values."""
    binning = Binning.from_profiles(data.features, data.profiles, DEFAULT_MAX_BINS)
    column_bins = zip(binning.columns, binning.values, binning.value_bin_counts, strict=True)
    value_words = {
        c.name: create_value_words(c, values[:size])
        for c, values, size in column_bins
        if c.is_numeric and 2 < size <= settings.words
    }
    vocabulary = Vocabulary(binning, list_uniform_word_names(settings.words), "linear", fixed_words=value_words)
    corners = compute_uniform_corners(binning, vocabulary.fuzzy_columns, [settings.words], settings.scaling)
    return vocabulary.build_words(corners)


def _bin_by_strongest_word(data: Dataset, columns: Sequence[Column], words: WordsByColumn) -> BinnedDataset:
    """Bin each value by its strongest word; ties go to the upper word. Missing values and codes take the last bins."""
    fuzzy_words = [[word for word in words[column.name] if not word.codes] for column in columns]
    sizes = np.array([max(len(row), 1) for row in fuzzy_words])
    edges = np.full((len(columns), max(len(words[column.name]) for column in columns) + 2), np.inf)
    for row, column_words in zip(edges, fuzzy_words, strict=True):
        for index, word in enumerate(column_words[1:]):
            row[index] = np.nextafter(sum(word.rises) / 2, -np.inf) if word.rises else index + 0.5
    binning = Binning(tuple(columns), sizes, edges, np.full_like(edges, np.nan), np.zeros_like(edges))
    return BinnedDataset(data.shards.derive(bin_rows, binning), binning, data.class_weight_sums, data.row_count)


def _create_candidate_rules(grid: SparseGrid, columns: Sequence[Column], words: WordsByColumn) -> tuple[Rule, ...]:
    by_bin = []
    for name in (column.name for column in columns):
        fuzzy_words = [Condition(name, "is", word.name) for word in words[name] if not word.codes]
        codes = [Condition(name, "is", word.name) for word in words[name] if word.codes]
        by_bin.append([*(fuzzy_words or [Condition(name, "is present")]), Condition(name, "is missing"), *codes])
    premises = (tuple(conditions[bin_] for conditions, bin_ in zip(by_bin, cell, strict=True)) for cell in grid.words)
    return tuple(Rule(premise, 0, 1.0) for premise in premises)


def _assign_rule_weights(
    candidates: Sequence[Rule], firing: np.ndarray, cases: np.ndarray, is_present: np.ndarray
) -> tuple[Rule, ...]:
    """Give each rule the class in its cell with the highest penalized certainty factor, and drop it unless PCF > 0.

    PCF = (the class's firing - the other classes' firing) / all firing. The arrays are by [rule, class].
    """
    total_firing = np.maximum(firing.sum(axis=1, keepdims=True), 1)
    certainty = np.where(is_present, (2 * firing - total_firing) / total_firing, -1).round(3)
    labels = certainty.argmax(axis=1).tolist()
    rules = (
        Rule(rule.conditions, label, float(factors[label]), cases=int(counts.sum()), correct=int(counts[label]))
        for rule, label, factors, counts in zip(candidates, labels, certainty, cases, strict=True)
    )
    return tuple(sorted((rule for rule in rules if rule.weight > 0), key=lambda rule: (rule.label, -rule.cases)))


@dataclass(kw_only=True, repr=False, eq=False)
class ChiClassifier(ChiSettings, RuleClassifier):
    """CHI-BD (Elkano et al. 2018): a weighted rule for each cell of a grid of triangles that holds rows."""

    learner = "chi"

    def _learn(self, data: Dataset, callback: TrainingCallback) -> Learned:
        return fit_chi(data, self, callback)
