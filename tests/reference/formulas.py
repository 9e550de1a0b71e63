"""Reference implementations of the formulas in the hedge-algebra kernels."""

from itertools import combinations

import numpy as np
from scipy.special import softmax


def compute_s_membership(value, a, c, d, g):
    """Evaluate the S function of Du et al. (2020) piecewise, with its two misprints corrected."""
    b, e = a + (c - a) / 4, d + (g - d) / 4
    pieces = [
        (value <= a, 0),
        (value <= b, (value - a) ** 2 / ((b - a) * (c - a))),
        (value <= c, 1 - (value - c) ** 2 / ((c - b) * (c - a))),
        (value <= d, 1),
        (value <= e, 1 - (value - d) ** 2 / ((e - d) * (g - d))),
        (value <= g, (value - g) ** 2 / ((g - e) * (g - d))),
    ]
    return np.select(*zip(*pieces, strict=True), 0)


def compute_firing(degrees, terms):
    """Multiply `degrees` [term, row] over one rule's `terms`, which are padded with -1."""
    return degrees[[term for term in terms if term >= 0]].prod(axis=0)


def sum_by_class(fired, labels, weights, classes):
    return np.bincount(labels, fired * weights, classes)


def run_exhaustive_ifrg(degrees, in_cell, term_columns, labels, weights, rules_per_class, max_conditions, criterion):
    """Score every subset of every row's cells, and return (terms, class, CF) by class and descending score."""
    classes, candidates = labels.max() + 1, set()
    for cells in in_cell.T:
        for length in range(1, max_conditions + 1):
            subsets = combinations(np.flatnonzero(cells).tolist(), length)
            candidates |= {terms for terms in subsets if len(set(term_columns[list(terms)])) == length}
    scored = []
    for terms in candidates:
        sums = sum_by_class(compute_firing(degrees, terms), labels, weights, classes)
        if sums.sum():
            confidence, support = sums.max() / sums.sum(), sums.max()
            score = {"confidence": confidence, "support": support, "product": confidence * support}[criterion]
            scored.append((sums.argmax(), -score, len(terms), terms, (sums.max() - np.sort(sums)[-2]) / sums.sum()))
    by_class = [[rule for rule in sorted(scored) if rule[0] == label][:rules_per_class] for label in range(classes)]
    return [(terms, label, weight) for rules in by_class for label, _, _, terms, weight in rules]


def is_winner_correct(degrees, rules, labels):
    scores = np.zeros((labels.max() + 1, len(labels)))
    for terms, label, weight in zip(*rules, strict=True):
        scores[label] = np.maximum(scores[label], weight * compute_firing(degrees, terms))
    return (scores.argmax(axis=0) == labels) & (scores.max(axis=0) > 0)


def compute_additive_probabilities(degrees, rules, prior):
    scores = np.log(prior)[:, None] + np.zeros(degrees.shape[1])
    for terms, label, weight in zip(*rules, strict=True):
        scores[label] += weight * compute_firing(degrees, terms)
    return softmax(scores, axis=0)


def compute_additive_loss(degrees, rules, prior, labels, weights):
    return -weights @ np.log(compute_additive_probabilities(degrees, rules, prior)[labels, np.arange(len(labels))])
