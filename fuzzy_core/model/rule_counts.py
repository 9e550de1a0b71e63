"""Per-rule case counts and firing sums, computed from raw values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.source import Rows
from fuzzy_core.model.coalitions import DegreeProducts
from fuzzy_core.model.inference import MIN_CASE_DEGREE, RuleScorer
from fuzzy_core.model.rule_base import Rule, RuleBase
from fuzzy_core.numerics import kernel
from fuzzy_core.shards import Shards

SIGNIFICANT_DIGITS = 6


class _CaseCounts(NamedTuple):
    sums: np.ndarray  # See `compute_case_sums`.
    product_sums: np.ndarray  # See `DegreeProducts.compute_sums`.
    rows: int
    weight_sum: int
    weight_extremes: set[int]  # Includes the minimum and the maximum weight.


def compute_case_sums(scorer: RuleScorer, values: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return int64 sums [rule, (cases, correct cases, weight of cases, weight of correct cases)].

    A rule's cases are the rows on which all its conditions have a degree of at least 0.5.
    """
    return _compute_block_case_sums(scorer, DegreeProducts((), ()), values, labels, weights)[0]


def _compute_block_case_sums(
    scorer: RuleScorer, products: DegreeProducts, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    sums = np.zeros((len(scorer.labels), 4), np.int64)
    product_sums = np.zeros(len(products.terms), np.int64)
    labels = np.ascontiguousarray(labels, np.int16)
    weights = np.ascontiguousarray(weights, np.int64)
    for span, degrees in scorer.iter_degree_blocks(values, sparse=True):
        holds = (degrees >= MIN_CASE_DEGREE).view(np.uint8)
        _accumulate_cases(holds, scorer.terms, scorer.labels, labels[span], weights[span], sums)
        product_sums += products.compute_sums(degrees, weights[span])
    return sums, product_sums


def add_case_counts(bases: Sequence[RuleBase], data: Dataset) -> list[RuleBase]:
    """Fill in each rule's counts, share, rate and means in one pass over `data`. `bases` must share their words."""
    distinct = {(rule.conditions, rule.label): rule for base in bases for rule in base.rules}
    scorer = RuleScorer(replace(bases[0], rules=tuple(distinct.values())), data.features)
    products = DegreeProducts(list(distinct.values()) if bases[0].is_additive else (), scorer.conditions)
    totals = _count_cases(data.shards, scorer, products)
    sums = dict(zip(distinct, totals.sums.tolist(), strict=True))

    def add_counts(rule: Rule) -> Rule:
        cases, correct, weight_sum, correct_weight = sums[rule.conditions, rule.label]
        rate = _round_share(correct_weight / weight_sum) if weight_sum else None
        means = products.compute_rule_means(rule, totals.product_sums)
        share = _round_share(weight_sum / totals.weight_sum)
        return replace(rule, cases=cases, correct=correct, share=share, rate=rate, means=means)

    weighted = len(totals.weight_extremes) > 1
    return [
        replace(base, rules=tuple(map(add_counts, base.rules)), rows=totals.rows, weighted=weighted) for base in bases
    ]


def _round_share(share: float) -> float:
    return float(f"{share:.{SIGNIFICANT_DIGITS}g}")


def _count_cases(shards: Shards[Rows], scorer: RuleScorer, products: DegreeProducts) -> _CaseCounts:
    sums, product_sums, rows, weights, extremes = zip(*shards.map(_count_shard_cases, scorer, products), strict=True)
    return _CaseCounts(np.sum(sums, 0), np.sum(product_sums, 0), sum(rows), sum(weights), set().union(*extremes))


def _count_shard_cases(rows: Rows, scorer: RuleScorer, products: DegreeProducts) -> _CaseCounts:
    sums = np.zeros((len(scorer.labels), 4), np.int64)
    product_sums = np.zeros(len(products.terms), np.int64)
    weight_sum = 0
    extremes: set[int] = set()
    for block in rows.iter_blocks(scorer.columns):
        block_sums, block_products = _compute_block_case_sums(
            scorer, products, block.values, block.labels, block.weights
        )
        sums += block_sums
        product_sums += block_products
        weight_sum += int(block.weights.sum())
        extremes |= {int(block.weights.min()), int(block.weights.max())}
    return _CaseCounts(sums, product_sums, len(rows), weight_sum, extremes)


@kernel
def _accumulate_cases(
    holds: np.ndarray,
    terms: np.ndarray,
    rule_labels: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add to `sums`, as in `compute_case_sums`. The row loops are branch-free over bytes, so that they vectorise."""
    is_case = np.empty(len(labels), np.uint8)
    for rule in range(len(terms)):
        for row in range(len(labels)):
            is_case[row] = 1
        for term in terms[rule]:
            if term >= 0:
                term_holds = holds[term]
                for row in range(len(labels)):
                    is_case[row] &= term_holds[row]
        label = rule_labels[rule]
        cases = correct = weight_sum = correct_weight = np.int64(0)
        for row in range(len(labels)):
            case = np.int64(is_case[row])
            is_correct = case & np.int64(labels[row] == label)
            cases += case
            correct += is_correct
            weight_sum += weights[row] & -case
            correct_weight += weights[row] & -is_correct
        sums[rule, 0] += cases
        sums[rule, 1] += correct
        sums[rule, 2] += weight_sum
        sums[rule, 3] += correct_weight


def compute_class_firing_sums(base: RuleBase, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted firing sums, in units of 1 / `FIRING_SCALE`, and the case counts, both [rule, class]."""
    sums = data.shards.total(_compute_shard_firing_sums, RuleScorer(base, data.features))
    return sums[..., 0], sums[..., 1]


def _compute_shard_firing_sums(rows: Rows, scorer: RuleScorer) -> np.ndarray:
    sums = np.zeros((*scorer.votes.shape, 2), np.int64)
    for values, labels, weights, *_ in rows.iter_blocks(scorer.columns):
        for span, degrees in scorer.iter_degree_blocks(values, sparse=True):
            scorer.prefix_tree.accumulate_sums(degrees, labels[span], weights[span], sums)
    return sums
