from itertools import pairwise

import numpy as np
import pytest

from fuzzy_core.fuzzy_sets.hedge_algebra import WORD_NAMES, FuzzinessMeasures, compute_word_layout, list_words
from fuzzy_core.fuzzy_sets.membership import ConditionArrays, compute_crossover_points, evaluate_s_curve
from fuzzy_core.fuzzy_sets.partitions import (
    compute_cell_corners,
    compute_partition_corners,
    compute_word_corners,
    list_level_words,
)
from tests.reference.formulas import compute_s_membership

EXAMPLE = FuzzinessMeasures(*np.array([0.02, 0.44, 0.08, 0.44, 0.02, 0.4, 0.2, 0.4]))
CHECK_VALUES = {  # Interval, core and support.
    "-": (0.02, 0.46, 0.196, 0.284, 0.02, 0.716),
    "+": (0.54, 0.98, 0.716, 0.804, 0.284, 0.98),
    "V-": (0.02, 0.196, 0.0904, 0.1256, 0.02, 0.3544),
    "L-": (0.284, 0.46, 0.3544, 0.3896, 0.1256, 0.6104),
    "L+": (0.54, 0.716, 0.6104, 0.6456, 0.3896, 0.8744),
    "V+": (0.804, 0.98, 0.8744, 0.9096, 0.6456, 0.98),
}


def make_random_layouts(count=500):
    rng = np.random.default_rng(1)
    return compute_word_layout(FuzzinessMeasures(*rng.dirichlet([1] * 5, count).T, *rng.dirichlet([1] * 3, count).T), 3)


def compute_memberships(corners, values, curved):
    count = len(corners)
    crisp = np.full(count, -1), np.zeros((0, 256), bool)
    plain = np.zeros(count), np.zeros(count, bool), np.empty((count, 0)), np.empty((count, 0))
    return ConditionArrays(np.zeros(count, int), corners, *crisp, *plain, curved).compute_degrees(values[None])


@pytest.mark.parametrize("word", CHECK_VALUES)
def test_word_layout_reference_values(word):
    layout = compute_word_layout(EXAMPLE, 2)
    start, top, edge, end = compute_word_corners(layout, np.array(2), 2, "k0", "s")[list_words(2).index(word)]
    assert (*layout.intervals[word], top, edge, start, end) == pytest.approx(CHECK_VALUES[word])


def test_list_level_words_order():
    assert list_level_words(2, "k0") == ("0", "V-", "L-", "L+", "V+", "1")
    assert list_level_words(3, "k1")[1:-1] == ("VV-", "LV-", "LL-", "VL-", "VL+", "LL+", "LV+", "VV+")
    assert (list_level_words(0, "k0"), list_level_words(1, "k0")) == (("0", "W", "1"), ("0", "-", "+", "1"))
    assert list_level_words(1, "k1") == ("0", "-", "W", "+", "1")
    assert list_words(3) == tuple(WORD_NAMES)


def test_cores_ordered_for_any_parameters():
    cores = make_random_layouts().cores
    for left, right in pairwise(list_words(3)):
        assert (cores[left][1] <= cores[right][0] + 1e-12).all()


@pytest.mark.parametrize(("partition", "always"), [("k0", True), ("k1", False)])
def test_supports_nest_only_in_k0(partition, always):
    corners, words = compute_word_corners(make_random_layouts(), np.full(500, 3), 3, partition, "s"), list_words(3)
    nested = np.ones(500, bool)
    for word in (word for word in words if len(word) > 1):
        child, parent = corners[:, words.index(word)], corners[:, words.index(word[1:])]
        nested &= (child[:, 0] >= parent[:, 0] - 1e-12) & (child[:, 3] <= parent[:, 3] + 1e-12)
    assert (nested == always).all()


@pytest.mark.parametrize("curved", [True, False])
@pytest.mark.parametrize(("length", "partition"), [(0, "k0"), (1, "k0"), (1, "k1"), (2, "k0"), (3, "k0")])
def test_partition_sums_to_one(length, partition, curved):
    cores = make_random_layouts(20).cores
    for corners in compute_partition_corners([cores[word] for word in list_level_words(length, partition)]):
        values = np.r_[np.linspace(-10, 10, 21), np.linspace(0, 1, 200), corners.ravel()]
        assert compute_memberships(corners, values, curved).sum(axis=0) == pytest.approx(1)


def test_s_curve_values():
    assert [evaluate_s_curve(t) for t in (0.25, 0.5, 0.75)] == pytest.approx([0.25, 0.6667, 0.9167], abs=5e-5)
    corners, values = np.array([[0.1, 0.3, 0.45, 0.9]]), np.linspace(0, 1, 401)
    assert compute_memberships(corners, values, True)[0] == pytest.approx(compute_s_membership(values, *corners[0]))
    assert compute_memberships(corners, np.array(compute_crossover_points(corners[0], "s")), True)[0] == pytest.approx(
        0.5
    )


def test_triangle_peaks_at_core_center():
    corners = compute_word_corners(compute_word_layout(EXAMPLE, 1), np.array(1), 1, "k1", "triangle")
    assert corners[1] == pytest.approx([0, 0.24, 0.24, 0.5])


def test_cells_tile_axis_per_word_length():
    lengths = np.arange(500) % 3 + 1
    for length, cells in zip(lengths, compute_cell_corners(make_random_layouts(), lengths, 3), strict=True):
        used = cells[~np.isnan(cells[:, 1])]
        assert len(used) == len(list_words(int(length)))
        assert used[1:, 1] == pytest.approx(used[:-1, 2])
