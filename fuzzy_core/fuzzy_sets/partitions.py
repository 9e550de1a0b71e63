"""Fuzzy partitions: from the hedge algebra, uniform, or decoded from a genome.

A fuzzy set has four corners: the start of its support, both ends of its core, and the end of its support. A genome
holds each column's semantic parameters as genes in [0, 1].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from fuzzy_core.dataset.binning import Binning
from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.hedge_algebra import (
    CONSTANT_WORDS,
    WORD_NAMES,
    ColumnScaler,
    FuzzinessMeasures,
    Interval,
    WordLayout,
    compute_word_layout,
    list_words,
)
from fuzzy_core.fuzzy_sets.membership import Word
from fuzzy_core.fuzzy_sets.vocabulary import Vocabulary
from fuzzy_core.numerics import kernel

Partition = Literal["k0", "k1"]
MembershipShape = Literal["s", "trapezoid", "triangle"]

Scaling = Literal["minmax", "blend"]
HEDGES_BY_PRIORITY = ("", "V", "L", "VV")
MAX_UNIFORM_WORDS = 2 * len(HEDGES_BY_PRIORITY) + 1
BLENDED_RANK_SHARE = 0.5

GeneRange = tuple[float, float]


def list_level_words(length: int, partition: Partition) -> tuple[str, ...]:
    """List the words that form the partition at level `length`. k0 gives W a separate level, so that supports nest."""
    has_middle = length == (0 if partition == "k0" else 1)
    inner = list_words(length)[1:-1]
    return ("0", *(word for word in inner if (has_middle if word == "W" else len(word) == length)), "1")


def compute_partition_corners(cores: Sequence[Interval]) -> np.ndarray:
    """Return corners [..., set, 4]. Each set reaches 0 at its neighbours' `cores`, and the outer two are open."""
    starts, ends = (np.stack(side, axis=-1) for side in zip(*cores, strict=True))
    corners = np.empty((*starts.shape, 4))
    corners[..., 1:, 0], corners[..., 1], corners[..., 2] = ends[..., :-1], starts, ends
    corners[..., :-1, 3] = starts[..., 1:]
    corners[..., 0, :2], corners[..., -1, 2:] = -np.inf, np.inf
    return corners


def _compute_shape_cores(layout: WordLayout, shape: MembershipShape) -> dict[str, Interval]:
    """Return the interval on which each word's membership is 1. A triangle's is the middle of the word's core."""
    cores = layout.cores
    if shape != "triangle":
        return cores
    peaks = {word: (start + end) / 2 for word, (start, end) in cores.items()}
    return {word: (peak, peak) for word, peak in (peaks | {"0": cores["0"][0], "1": cores["1"][1]}).items()}


def compute_word_corners(
    layout: WordLayout, lengths: np.ndarray, max_length: int, partition: Partition, shape: MembershipShape
) -> np.ndarray:
    """Return corners [..., word, 4] for `list_words(max_length)`, with NaN for words beyond a column's `lengths`.

    Every level has its own 0 and 1, and a column uses those of its longest words.
    """
    cores = _compute_shape_cores(layout, shape)
    words = list_words(max_length)
    corners = np.full((*lengths.shape, len(words), 4), np.nan)
    for length in range(0 if partition == "k0" else 1, max_length + 1):
        members = list_level_words(length, partition)
        indices = [words.index(word) for word in members]
        sets = compute_partition_corners([cores[word] for word in members])
        corners[..., indices, :] = np.where((lengths >= length)[..., None, None], sets, corners[..., indices, :])
    return corners


def compute_cell_corners(layout: WordLayout, lengths: np.ndarray, max_length: int) -> np.ndarray:
    """Return the corners of IFRG's crisp cells: the interval of a longest word, and the core of a shorter one."""
    cells = []
    for word in list_words(max_length):
        size = 0 if word in CONSTANT_WORDS else len(word)
        interval = np.stack(layout.intervals[word], axis=-1)
        core = np.stack(layout.cores[word], axis=-1)
        cell = np.where((lengths == size)[..., None], interval, core)
        cells.append(np.where((lengths < size)[..., None], np.nan, cell))
    corners = np.stack(cells, axis=-2)[..., [0, 0, 1, 1]]
    corners[..., 0, :2], corners[..., -1, 2:] = -np.inf, np.inf
    return corners


def list_uniform_word_names(count: int) -> list[str]:
    """Name `count` sets, at most `MAX_UNIFORM_WORDS`, from left to right: for example low, medium, high."""
    selected = {hedges + primary for hedges in HEDGES_BY_PRIORITY[: count // 2] for primary in "-+"}
    return [WORD_NAMES[word] for word in list_words(3) if word in selected or (word == "W" and count % 2)]


def compute_triangle_corners(peaks: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the corners [set, 4] of a triangular partition with these `peaks`."""
    return compute_partition_corners([(peak, peak) for peak in np.asarray(peaks, float)])


def compute_uniform_corners(
    binning: Binning, columns: np.ndarray, counts: Sequence[int], scaling: Scaling
) -> np.ndarray:
    """Return corners [column, word, 4] in column units, concatenating one partition for each size in `counts`."""
    corners = np.vstack([compute_triangle_corners(np.linspace(0, 1, count)) for count in counts])
    blend = scaling == "blend"
    scaler = ColumnScaler.from_binning(binning, columns, clip_tails=blend)
    return scaler.to_column_units(np.tile(corners, (1, len(columns), 1, 1)), BLENDED_RANK_SHARE * blend)[0]


def create_value_words(column: Column, values: np.ndarray) -> tuple[Word, ...]:
    """Create a triangular word at each of `values`, named after that value."""
    names = [column.format_value(value) for value in values]
    sides = [None, *pairwise(values.tolist()), None]
    distinct = names if len(set(names)) == len(names) else list_uniform_word_names(len(names))
    return tuple(Word(name, *slopes) for name, slopes in zip(distinct, pairwise(sides), strict=True))


@dataclass(frozen=True)
class GeneRanges:
    """The range that each gene decodes to. A gene's default is 0.5."""

    zero: GeneRange = (0.0, 0.01)  # fm(0)
    one: GeneRange = (0.0, 0.01)  # fm(1)
    middle: GeneRange = (0.0, 0.2)  # fm(W)
    low: GeneRange = (0.22, 0.78)  # The share of c- in what the constants leave.
    core: GeneRange = (0.0, 0.4)  # mu(h0)
    little: GeneRange = (0.22, 0.78)  # The share of L in what h0 leaves.
    length: GeneRange = (1.0, 4.0)  # Rounded down.
    rank_share: GeneRange = (0.0, 0.0)


GENES_PER_COLUMN = len(vars(GeneRanges()))


class GenomeDecoder:
    """Decode genomes [individual, gene] to corners [individual, fuzzy column, word, 4].

    Every corner of a word or a cell is one of a column's few points. A genome is decoded to those points, and templates
    by [word length, word, 4] give each corner's index among them.
    """

    def __init__(
        self,
        binning: Binning,
        ranges: GeneRanges,
        max_length: int,
        partition: Partition,
        shape: MembershipShape,
        clip_tails: bool,
    ) -> None:
        self.max_word_length = max_length
        self.partition = partition
        self.shape = shape
        names = [WORD_NAMES[word] for word in list_words(max_length)]
        self.vocabulary = Vocabulary(binning, names, "s" if shape == "s" else "linear")
        self._scaler = ColumnScaler.from_binning(binning, self.vocabulary.fuzzy_columns, clip_tails)
        if not clip_tails and ranges.rank_share == (0, 0):
            self._scaler = self._scaler.drop_inner_knots()
        self._lower_bounds, self._upper_bounds = np.array(list(vars(ranges).values())).T
        self.default_genome = np.full(len(self.vocabulary.fuzzy_columns) * GENES_PER_COLUMN, 0.5)
        # In a layout whose measures are all positive, a corner's value identifies its point.
        layout = compute_word_layout(
            FuzzinessMeasures(*np.array([[0.2] * 5 + [1 / 3] * 3] * (max_length + 1)).T), max_length
        )
        points, lengths = self._stack_points(layout)[0], np.arange(max_length + 1)
        self._word_templates, self._cell_templates = (
            np.isclose(corners[..., None], points, equal_nan=True).argmax(axis=-1).astype(np.uint8)
            for corners in (
                compute_word_corners(layout, lengths, max_length, partition, shape),
                compute_cell_corners(layout, lengths, max_length),
            )
        )

    def decode_corners(self, genomes: np.ndarray) -> np.ndarray:
        return _gather_corners(*self._decode_points(genomes), self._word_templates)

    def decode_corners_and_cells(self, genomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners of the words, and those of IFRG's crisp cells."""
        points = self._decode_points(genomes)
        return _gather_corners(*points, self._word_templates), _gather_corners(*points, self._cell_templates)

    def compute_distance_to_default(self, genomes: np.ndarray) -> np.ndarray:
        """Return each genome's squared distance from `default_genome`."""
        return ((genomes - self.default_genome) ** 2).sum(axis=-1)

    def _stack_points(self, layout: WordLayout) -> np.ndarray:
        """Return by [..., point] the cores' ends, any triangles' peaks, and the values of open and unused corners."""
        words = list_words(self.max_word_length)
        finite = [end for word in words for end in layout.cores[word]]
        if self.shape == "triangle":
            finite += [peak for peak, _ in map(_compute_shape_cores(layout, self.shape).__getitem__, words)]
        points = np.empty((len(finite) + 3, *finite[0].shape))
        np.stack(finite, out=points[:-3])
        points[-3], points[-2], points[-1] = -np.inf, np.inf, np.nan
        return np.moveaxis(points, 0, -1)

    def _decode_points(self, genomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points [individual, fuzzy column, point] in column units, and each column's word length."""
        genes = genomes.reshape(len(genomes), len(self.vocabulary.fuzzy_columns), GENES_PER_COLUMN)
        decoded = np.moveaxis(genes, -1, 0).copy()
        decoded *= (self._upper_bounds - self._lower_bounds)[:, None, None]
        decoded += self._lower_bounds[:, None, None]
        zero, one, middle, low, core, little, length, rank_share = decoded
        primary = 1 - zero - one - middle
        hedges = 1 - core
        measures = FuzzinessMeasures(
            zero, primary * low, middle, primary * (1 - low), one, hedges * little, core, hedges * (1 - little)
        )
        points = self._stack_points(compute_word_layout(measures, self.max_word_length))
        return self._scaler.to_column_units(points, rank_share), np.minimum(length.astype(int), self.max_word_length)


@kernel
def _gather_corners(points: np.ndarray, lengths: np.ndarray, templates: np.ndarray) -> np.ndarray:
    """Return `points[individual, column, templates[lengths[individual, column]]]` by [individual, column, word, 4]."""
    corners = np.empty((points.shape[0], points.shape[1], templates.shape[1], 4))
    for individual in range(points.shape[0]):
        for column in range(points.shape[1]):
            length = lengths[individual, column]
            for word in range(templates.shape[1]):
                for corner in range(4):
                    corners[individual, column, word, corner] = points[
                        individual, column, templates[length, word, corner]
                    ]
    return corners
