"""Rules as arrays, and the firing sums of every one-condition extension of a rule.

A term is one word of one column. A rule's firing is the product of its terms' memberships, and a row that fires fully
adds FULL_FIRING times its integer weight to a sum. All kernels on binned rows share these arguments:

    bins           uint8 [column, row]      bin indices, with rows sorted by class
    class_offsets  int [class + 1]          the index of each class's first row
    weights        int [row]                row weights
    table          uint8 [term, bin]        memberships, from 0 to FULL_MEMBERSHIP
    term_columns   int [term]               column indices, ascending
    terms          int64 [rule, condition]  term indices, ascending and padded with -1; `parents` likewise
"""

from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.binning import BinnedRows
from fuzzy_core.fuzzy_sets.vocabulary import FULL_MEMBERSHIP
from fuzzy_core.numerics import kernel

MAX_SUMS_PER_CALL = 1_000_000  # Bounds the memory of one call to the shards.

FULL_FIRING = FULL_MEMBERSHIP**3
EXTENSION_BLOCK_ROWS = 4096


class RuleArrays(NamedTuple):
    terms: np.ndarray  # int64 [rule, condition], padded with -1.
    labels: np.ndarray  # [rule]: the consequent class.
    weights: np.ndarray  # [rule]

    def take(self, indices: np.ndarray) -> RuleArrays:
        return RuleArrays(self.terms[indices], self.labels[indices], self.weights[indices])


def compute_extension_sums(
    rows: BinnedRows, table: np.ndarray, term_columns: np.ndarray, parents: np.ndarray, all_columns: bool = False
) -> np.ndarray:
    """Return firing sums by [parent, class, term], for columns after the parent's last or for `all_columns`."""
    return _extend_from_rows(rows.bins, rows.class_offsets, rows.weights, table, term_columns, parents, all_columns)


def compute_column_extension_sums(
    rows: BinnedRows,
    table: np.ndarray,
    term_columns: np.ndarray,
    parents: np.ndarray,
    added_columns: np.ndarray,
    threshold_base: float,
) -> np.ndarray:
    """Extend each parent by every term of its column in `added_columns`, and return sums by [child, class, 2].

    The last axis holds the firing sum, and the weight of the rows whose firing exceeds tau = `threshold_base`^l, for a
    child of l conditions.
    """
    thresholds = (FULL_FIRING * threshold_base ** ((parents >= 0).sum(axis=1) + 1.0)).astype(np.int64)
    classes = len(rows.class_offsets) - 1
    return _extend_by_column(
        rows.bins, rows.labels, classes, rows.weights, table, term_columns, parents, added_columns, thresholds
    )


def compute_pair_histograms(rows: BinnedRows) -> np.ndarray:
    return _accumulate_pair_histograms(rows.bins, rows.class_offsets, rows.weights, rows.binning.width)


@kernel
def _accumulate_pair_histograms(
    bins: np.ndarray, class_offsets: np.ndarray, weights: np.ndarray, width: int
) -> np.ndarray:
    """Sum weights by [column, bin, class, later column, bin]. `width` is the maximum bin count."""
    column_count = len(bins)
    class_count = len(class_offsets) - 1
    paired = np.zeros((column_count, width, class_count, column_count, width), np.int64)
    joint = np.zeros((width, width), np.int64)
    for label in range(class_count):
        span = slice(class_offsets[label], class_offsets[label + 1])
        for first in range(column_count):
            for second in range(first + 1, column_count):
                first_bins = bins[first, span]
                second_bins = bins[second, span]
                class_weights = weights[span]
                for row in range(len(class_weights)):
                    joint[first_bins[row], second_bins[row]] += class_weights[row]
                for i in range(width):
                    for j in range(width):
                        paired[first, i, label, second, j] = joint[i, j]
                        joint[i, j] = 0
    return paired


@kernel
def _project_histograms(
    histograms: np.ndarray, table: np.ndarray, term_columns: np.ndarray, last_column: np.int64, out: np.ndarray
) -> None:
    """Set out[term] to the dot product of table[term] and its column's histogram, for columns after `last_column`."""
    for term in range(len(table)):
        if term_columns[term] > last_column:
            histogram = histograms[term_columns[term]]
            degrees = table[term]
            weighted_sum = 0
            for bin_ in range(len(degrees)):
                weighted_sum += histogram[bin_] * np.int64(degrees[bin_])
            out[term] = weighted_sum


@kernel
def extend_from_pair_histograms(
    paired: np.ndarray, table: np.ndarray, term_columns: np.ndarray, parents: np.ndarray
) -> np.ndarray:
    """Return sums by [parent, class, term] for one-term parents, from `compute_pair_histograms`."""
    columns, width, classes = paired.shape[:3]
    sums = np.zeros((len(parents), classes, len(table)), np.int64)
    for parent in range(len(parents)):
        term = parents[parent, 0]
        for label in range(classes):
            histograms = np.zeros((columns, width), np.int64)
            for bin_ in range(width):
                firing = np.int64(table[term, bin_]) * FULL_MEMBERSHIP
                for next_column in range(term_columns[term] + 1, columns if firing else 0):
                    source = paired[term_columns[term], bin_, label, next_column]
                    target = histograms[next_column]
                    for other in range(width):
                        target[other] += firing * source[other]
            _project_histograms(histograms, table, term_columns, term_columns[term], sums[parent, label])
    return sums


@kernel
def select_fired_rows(
    bins: np.ndarray,
    table: np.ndarray,
    term_columns: np.ndarray,
    terms: np.ndarray,
    rows: np.ndarray,
    firing: np.ndarray,
    use_minimum: bool,
) -> int:
    """Compact `rows` and `firing` in place to the rows on which `terms` fire, and return their count.

    The conjunction is the product, or the minimum if `use_minimum`.
    """
    count = len(rows)
    for term in terms:
        column_bins = bins[term_columns[term]]
        degrees = table[term]
        fired_count = np.uint64(0)
        for index in range(count):
            row = rows[index]
            degree = np.int64(degrees[column_bins[row]])
            fired = min(firing[index], degree) if use_minimum else (firing[index] * degree) // FULL_MEMBERSHIP
            rows[fired_count], firing[fired_count] = row, fired
            fired_count += np.uint64(fired > 0)
        count = int(np.int64(fired_count))
    return count


@kernel
def _extend_from_rows(
    bins: np.ndarray,
    class_offsets: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    term_columns: np.ndarray,
    parents: np.ndarray,
    all_columns: bool,
) -> np.ndarray:
    """Return sums by [parent, class, term], by projecting each parent's firing histograms onto the terms."""
    sums = np.zeros((len(parents), len(class_offsets) - 1, len(table)), np.int64)
    histograms = np.zeros((len(bins), table.shape[1]), np.int64)
    rows = np.empty(EXTENSION_BLOCK_ROWS, np.uint64)
    firing = np.empty(EXTENSION_BLOCK_ROWS, np.int64)
    for parent in range(len(parents)):
        last_column = term_columns[parents[parent, -1]] if parents.shape[1] and not all_columns else np.int64(-1)
        for label in range(len(class_offsets) - 1):
            fired = 0
            for start in range(class_offsets[label], class_offsets[label + 1], EXTENSION_BLOCK_ROWS):
                size = min(EXTENSION_BLOCK_ROWS, class_offsets[label + 1] - start)
                for index in range(size):
                    rows[index], firing[index] = start + index, FULL_MEMBERSHIP * FULL_MEMBERSHIP
                count = select_fired_rows(bins, table, term_columns, parents[parent], rows[:size], firing, False)
                for index in range(count):
                    firing[index] *= weights[rows[index]]
                for next_column in range(last_column + 1, len(bins)):
                    column_bins = bins[next_column]
                    histogram = histograms[next_column]
                    for index in range(count):
                        histogram[column_bins[rows[index]]] += firing[index]
                fired += count
            if fired:
                _project_histograms(histograms, table, term_columns, last_column, sums[parent, label])
                for next_column in range(last_column + 1, len(bins)):
                    for bin_ in range(histograms.shape[1]):
                        histograms[next_column, bin_] = 0
    return sums


@kernel
def _list_active_terms(table: np.ndarray, active_counts: np.ndarray, active_terms: np.ndarray) -> None:
    """Write each bin's nonzero (term, degree) pairs to `active_terms` [bin, slot, 2], and their count."""
    for term in range(len(table)):
        for bin_ in range(table.shape[1]):
            if table[term, bin_]:
                slot = active_counts[bin_]
                active_terms[bin_, slot, 0], active_terms[bin_, slot, 1] = term, table[term, bin_]
                active_counts[bin_] += 1


@kernel
def _extend_by_column(
    bins: np.ndarray,
    labels: np.ndarray,
    classes: int,
    weights: np.ndarray,
    table: np.ndarray,
    term_columns: np.ndarray,
    parents: np.ndarray,
    added_columns: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Implement `compute_column_extension_sums`. `added_columns` and `thresholds` are by [parent]."""
    term_offsets = np.searchsorted(term_columns, np.arange(len(bins) + 1))
    counts = (term_offsets[1:] - term_offsets[:-1])[added_columns]
    ends = np.cumsum(counts)
    sums = np.zeros((counts.sum(), classes, 2), np.int64)
    rows = np.empty(EXTENSION_BLOCK_ROWS, np.uint64)
    firing = np.empty(EXTENSION_BLOCK_ROWS, np.int64)
    for column in np.unique(added_columns):
        column_bins = bins[column]
        active_counts = np.zeros(table.shape[1], np.int64)
        active_terms = np.zeros((table.shape[1], term_offsets[column + 1] - term_offsets[column], 2), np.uint8)
        _list_active_terms(table[term_offsets[column] : term_offsets[column + 1]], active_counts, active_terms)
        slot_count = active_counts.max()  # A fixed trip count avoids branch mispredictions.
        for parent in np.flatnonzero(added_columns == column):
            terms = parents[parent][parents[parent] >= 0]
            out = sums[ends[parent] - counts[parent] :]
            threshold = thresholds[parent]
            for start in range(0, len(labels), EXTENSION_BLOCK_ROWS):
                size = min(EXTENSION_BLOCK_ROWS, len(labels) - start)
                for index in range(size):
                    rows[index], firing[index] = start + index, FULL_MEMBERSHIP * FULL_MEMBERSHIP
                for index in range(select_fired_rows(bins, table, term_columns, terms, rows[:size], firing, False)):
                    row = rows[index]
                    parent_firing = firing[index]
                    bin_ = column_bins[row]
                    weight = weights[row]
                    label = np.uint64(labels[row])
                    for slot in range(slot_count):
                        term = active_terms[bin_, slot, 0]
                        fired = parent_firing * active_terms[bin_, slot, 1]
                        out[term, label, 0] += fired * weight
                        out[term, label, 1] += (fired > threshold) * weight
    return sums
