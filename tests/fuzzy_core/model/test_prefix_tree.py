import numpy as np
import pytest

from fuzzy_core.model.inference import FIRING_SCALE, PrefixTree

RNG = np.random.default_rng(0)
DEGREES = np.clip(RNG.uniform(-0.5, 1.3, (6, 200)), 0, 1)
# Short rules that begin longer ones, repeats and rules without a condition all occur.
TERMS = np.where(np.arange(3) < RNG.integers(0, 4, (80, 1)), RNG.integers(0, 6, (80, 3)), -1)
BY_CONDITION = np.vstack([DEGREES, np.ones(200)])[TERMS]


@pytest.mark.parametrize("use_min", [False, True])
@pytest.mark.parametrize("use_max", [False, True])
def test_class_scores_match_dense_firing(use_min, use_max):
    votes = np.random.default_rng(1).random((80, 3))
    firing = BY_CONDITION.min(axis=1) if use_min else BY_CONDITION.prod(axis=1)
    weighted_votes = votes[..., None] * firing[:, None]
    expected = weighted_votes.max(axis=0) if use_max else weighted_votes.sum(axis=0)
    assert np.allclose(PrefixTree.from_terms(TERMS, use_min).compute_class_scores(DEGREES, votes, use_max), expected)


def test_accumulate_sums_matches_dense_firing():
    labels, weights, sums = np.arange(200, dtype=np.int16) % 3, np.arange(200) % 7, np.zeros((80, 3, 2), np.int64)
    PrefixTree.from_terms(TERMS, False).accumulate_sums(DEGREES, labels, weights, sums)
    one_hot = labels[:, None] == np.arange(3)
    assert np.array_equal(sums[..., 0], np.rint(BY_CONDITION.prod(axis=1) * FIRING_SCALE) * weights @ one_hot)
    assert np.array_equal(sums[..., 1], (BY_CONDITION.min(axis=1) >= 0.5).astype(int) @ one_hot)


def test_from_terms_shares_prefixes():
    assert len(PrefixTree.from_terms(np.array([[0, 1, 2], [3, 1, 2], [0, 1, 4]]), False).nodes) == 7
