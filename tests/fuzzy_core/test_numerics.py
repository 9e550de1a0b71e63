import math
import pickle

import numpy as np
import pytest

from fuzzy_core.dataset.source import mix_bits_in_place
from fuzzy_core.numerics import compute_exact_sums, sums_to_floats


@pytest.mark.parametrize("max_exponent", [0, 20, 300])
def test_exact_sums_independent_of_partition(max_exponent):
    rng = np.random.default_rng(0)
    amounts = rng.normal(size=(2, 500)) * 10.0 ** rng.integers(-max_exponent, max_exponent + 1, (2, 500))
    amounts[0, :3] = 0.0, -0.0, 5e-324
    groups = rng.integers(3, size=500)
    parts = (compute_exact_sums(amounts[:, rows], groups[rows], 4) for rows in (slice(0), slice(7), slice(7, None)))
    expected = [[math.fsum(row[groups == group]) for row in amounts] for group in range(4)]
    assert sums_to_floats(sum(parts)).tolist() == expected


def test_sums_to_floats_overflow():
    assert sums_to_floats(compute_exact_sums(np.array([[1e308] * 3, [-1e308] * 3]))).tolist() == [[math.inf, -math.inf]]


def test_kernel_pickles_by_name():
    pickled = pickle.dumps(mix_bits_in_place)
    assert len(pickled) < 100
    assert pickle.loads(pickled) is mix_bits_in_place
