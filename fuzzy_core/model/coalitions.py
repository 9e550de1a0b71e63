"""Rules as cooperative games whose players are columns, and each coalition's training mean.

For a row x, a coalition S is worth the rule's mean firing over the training rows with x's cells put into the columns
of S (the interventional value of Lundberg and Lee 2017). A rule is a product, so that is

    v(S) = (product of x's degrees in S) * (training mean of the product of the degrees outside S).

A rule of k columns therefore needs only 2^k - 1 means, and no training row.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from math import comb

import numpy as np

from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.inference import FIRING_SCALE
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase
from fuzzy_core.numerics import kernel

MAX_EXACT_PLAYERS = 6

Player = tuple[Condition, ...]  # All of a rule's conditions on one column.
Coalition = tuple[int, ...]  # Indices into a rule's players, ascending.

MEAN_DECIMALS = 9


def get_players(rule: Rule) -> list[Player]:
    """Group the conditions of `rule` by column, sorted so that their order in the rule is irrelevant."""
    conditions = sorted(rule.conditions)
    columns = dict.fromkeys(condition.column for condition in conditions)
    return [tuple(condition for condition in conditions if condition.column == column) for column in columns]


@cache
def compute_shapley_weights(count: int) -> dict[tuple[int, Coalition], float]:
    """Map (player, S) to the weight of v(S) in that player's Shapley value, for `count` players.

    Above `MAX_EXACT_PLAYERS`, the mean over all permutations is estimated from one permutation and its reverse
    (antithetic sampling). The values still sum to v(all) - v(none).
    """
    weights: dict[tuple[int, Coalition], float] = defaultdict(float)
    for player in range(count):
        others = tuple(other for other in range(count) if other != player)
        if count <= MAX_EXACT_PLAYERS:
            predecessors = [
                (s, 1 / (count * comb(count - 1, n))) for n in range(count) for s in combinations(others, n)
            ]
        else:
            predecessors = [(others[:player], 0.5), (others[player:], 0.5)]
        for coalition, probability in predecessors:
            weights[player, tuple(sorted((*coalition, player)))] += probability
            weights[player, coalition] -= probability
    return dict(weights)


@cache
def list_coalitions(count: int) -> list[Coalition]:
    """List the coalitions of `count` players in the order of `Rule.means`: by size, then lexicographically."""
    required = {coalition for _, coalition in compute_shapley_weights(count) if coalition}
    return sorted(required | {(player,) for player in range(count)}, key=lambda members: (len(members), members))


def get_coalition_conditions(coalition: Coalition, players: Sequence[Player]) -> tuple[Condition, ...]:
    return tuple(condition for index in coalition for condition in players[index])


def build_term_matrix(products: Iterable[Sequence[Condition]], conditions: Sequence[Condition]) -> np.ndarray:
    """Return indices into `conditions` with shape [product, factor], padded with -1, as `fire_rules` takes them."""
    index_of = {condition: index for index, condition in enumerate(conditions)}
    index_lists = [[index_of[condition] for condition in product] for product in products]
    terms = np.full((len(index_lists), max([1, *map(len, index_lists)])), -1)
    for row, indices in zip(terms, index_lists, strict=True):
        row[: len(indices)] = indices
    return terms


class DegreeProducts:
    """The distinct products of degrees whose means `rules` store. The first is empty, and so sums the weights."""

    def __init__(self, rules: Sequence[Rule], conditions: Sequence[Condition]) -> None:
        products = [product for rule in rules for product in _list_rule_products(rule)]
        distinct = dict.fromkeys([(), *products] if rules else [])
        self.product_indices = {product: index for index, product in enumerate(distinct)}
        self.terms = build_term_matrix(distinct, conditions)

    def compute_sums(self, degrees: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return each product's weighted sum over rows, as int64 in units of 1 / `FIRING_SCALE`."""
        sums, weights = np.empty(len(self.terms), np.int64), np.ascontiguousarray(weights, np.int64)
        _compute_product_sums(degrees, self.terms, weights, float(FIRING_SCALE), np.empty(len(weights)), sums)
        return sums

    def compute_rule_means(self, rule: Rule, sums: np.ndarray) -> tuple[float, ...]:
        """Compute `Rule.means` from the `sums` over the entire table."""
        if not self.product_indices:
            return ()
        indices = (self.product_indices[product] for product in _list_rule_products(rule))
        return tuple(round(int(sums[index]) / int(sums[0]), MEAN_DECIMALS) for index in indices)


def lacks_rule_means(model: Model) -> bool:
    """Check whether an additive model has a rule whose `means` were never computed."""
    base = model.predictor
    return isinstance(base, RuleBase) and base.is_additive and any(r.conditions and not r.means for r in base.rules)


def _list_rule_products(rule: Rule) -> list[tuple[Condition, ...]]:
    players = get_players(rule)
    return [get_coalition_conditions(coalition, players) for coalition in list_coalitions(len(players))]


@kernel
def _compute_product_sums(
    degrees: np.ndarray, terms: np.ndarray, weights: np.ndarray, scale: float, product: np.ndarray, sums: np.ndarray
) -> None:
    """Write to `sums`, for each row of `terms`, the weighted sum of the product of its `degrees` times `scale`.

    `degrees` is by [term, row], and `product` [row] is scratch space.
    """
    for index in range(len(terms)):
        for row in range(len(weights)):
            product[row] = scale
        for term in terms[index]:
            if term >= 0:
                degree = degrees[term]
                for row in range(len(weights)):
                    product[row] *= degree[row]
        total = np.int64(0)
        for row in range(len(weights)):
            total += np.int64(np.int32(product[row] + 0.5)) * weights[row]
        sums[index] = total
