"""Compute exact Shapley values of an additive rule model.

By linearity, a model's values are the sum of its rules' values (see `fuzzy_core.model.coalitions`). Each is a
polynomial in the row's membership degrees, with precomputed coefficients.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.coalitions import (
    Player,
    build_term_matrix,
    compute_shapley_weights,
    get_coalition_conditions,
    get_players,
    list_coalitions,
)
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase
from fuzzy_core.numerics import kernel

SHAPLEY_BLOCK_ROWS = 1000  # Not a power of two, to avoid cache conflicts between an array's rows.


class ShapleyPolynomials(NamedTuple):
    """Sparse terms, sorted by product. Each adds a coefficient times a product of degrees to one player and output."""

    player_index: np.ndarray  # [entry]
    output_index: np.ndarray  # [entry]
    product_index: np.ndarray  # [entry]
    coefficient: np.ndarray  # [entry]


class ShapleyExplainer:
    """Shapley values with one output for regression or two classes (the log-odds of class 1), else one per class."""

    def __init__(self, model: Model) -> None:
        base, scorer = model.predictor, model.scorer
        if not isinstance(base, RuleBase) or not isinstance(scorer, RuleScorer) or not base.is_additive:
            raise InputError(
                f"Contributions and reasons need rules whose effects add up, and those of a {model.learner} model "
                "do not. Train the learner hedge, or explain single rows with `explain`."
            )
        self.model = model
        self.scorer = scorer
        index_of = {column.name: index for index, column in enumerate(scorer.columns)}
        distinct = {player for rule in base.rules for player in get_players(rule)}
        self.players = sorted(distinct, key=lambda player: (index_of[player[0].column], player))
        self.player_columns = np.array([index_of[player[0].column] for player in self.players], np.int64)
        self.mixing_matrix = _build_mixing_matrix(scorer.prior)
        votes = scorer.votes if len(scorer.prior) != 2 else np.diff(scorer.votes)
        intercepts = scorer.initial_scores if len(scorer.prior) != 2 else np.diff(scorer.initial_scores)
        mean_firing = np.array([(1.0, *_get_rule_means(rule))[-1] for rule in base.rules])
        # The mean training row's score, by class.
        self.expected_value = (intercepts + mean_firing @ votes) @ self.mixing_matrix
        products, self.polynomials = _expand_polynomials(base, votes, self.players)
        self.product_terms = build_term_matrix(products, scorer.conditions)

    @property
    def is_single_output(self) -> bool:
        return len(self.mixing_matrix) == 1

    def iter_blocks(self, values: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield cache-sized row slices, each with its values by [column, row] and degrees by [condition, row]."""
        for start in range(0, values.shape[1], SHAPLEY_BLOCK_ROWS):
            span = slice(start, start + SHAPLEY_BLOCK_ROWS)
            cells = np.ascontiguousarray(values[:, span], np.float64)
            yield span, cells, self.scorer.condition_arrays.compute_degrees(cells)

    def predict_labels(self, degrees: np.ndarray) -> np.ndarray:
        """Return each row's class index under the model's decision rule."""
        return self.model.choose_labels(self.scorer.apply_link(self.scorer.compute_class_scores(degrees))[0])

    def compute_player_values(self, degrees: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return Shapley values by [player, row] for each row's class in `labels`, which a single output ignores."""
        mixing = np.empty((0, 0)) if self.is_single_output else self.mixing_matrix.take(labels, axis=1)
        return _evaluate_polynomials(degrees, self.product_terms, *self.polynomials, mixing, len(self.players))

    def compute_contributions(self, values: np.ndarray, label: int | None) -> np.ndarray:
        """Return contributions by [column, row], then the expected value. `label=None` uses each row's prediction."""
        contributions = np.zeros((len(values) + 1, values.shape[1]))
        label = 0 if self.is_single_output else label
        for span, _, degrees in self.iter_blocks(values):
            labels = self.predict_labels(degrees) if label is None else np.full(degrees.shape[1], label)
            player_values = self.compute_player_values(degrees, labels)
            contributions[:-1, span] = sum_by_column(player_values, self.player_columns, len(values))
            contributions[-1, span] = self.expected_value[labels]
        return contributions


def _build_mixing_matrix(prior: np.ndarray) -> np.ndarray:
    """Build the [output, class] matrix that centers multiclass scores on their prior-weighted mean."""
    return np.ones((1, 1)) if len(prior) <= 2 else np.eye(len(prior)) - prior[:, None]


def _get_rule_means(rule: Rule) -> tuple[float, ...]:
    """Return the mean firing of each coalition. Without stored means, the reference row meets no condition."""
    return rule.means or (0.0,) * len(list_coalitions(len(get_players(rule))))


def _expand_polynomials(
    base: RuleBase, votes: np.ndarray, players: list[Player]
) -> tuple[list[tuple[Condition, ...]], ShapleyPolynomials]:
    """Return the distinct products of degrees, and each player's Shapley value as a linear combination of them."""
    index_of = {player: index for index, player in enumerate(players)}
    products: dict[tuple[Condition, ...], int] = {}
    coefficients: dict[tuple[int, int, int], float] = defaultdict(float)
    for rule, vote in zip(base.rules, votes, strict=True):
        rule_players = get_players(rule)
        output = int(np.abs(vote).argmax())
        coalition_means = {(): 1.0} | dict(zip(list_coalitions(len(rule_players)), _get_rule_means(rule), strict=True))
        for (player, coalition), weight in compute_shapley_weights(len(rule_players)).items():
            complement = tuple(other for other in range(len(rule_players)) if other not in coalition)
            product = products.setdefault(get_coalition_conditions(coalition, rule_players), len(products))
            coefficients[index_of[rule_players[player]], output, product] += (
                vote[output] * weight * coalition_means[complement]
            )
    entries = sorted((key for key, coefficient in coefficients.items() if coefficient), key=lambda key: key[::-1])
    player_index, output_index, product_index = np.array(entries, np.int64).reshape(-1, 3).T.copy()
    values = np.array([coefficients[key] for key in entries])
    return list(products), ShapleyPolynomials(player_index, output_index, product_index, values)


@kernel
def _multiply_degrees(degrees: np.ndarray, terms: np.ndarray, ones: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """Return the product of `degrees[terms]` by [row], without a copy if it has fewer than two factors."""
    if len(terms) == 1 or terms[1] < 0:
        return ones if terms[0] < 0 else degrees[terms[0]]
    first, second = degrees[terms[0]], degrees[terms[1]]
    for row in range(len(scratch)):
        scratch[row] = first[row] * second[row]
    for term in terms[2:]:
        if term >= 0:
            next_degree = degrees[term]
            for row in range(len(scratch)):
                scratch[row] *= next_degree[row]
    return scratch


@kernel
def _evaluate_polynomials(
    degrees: np.ndarray,
    terms: np.ndarray,
    player: np.ndarray,
    output: np.ndarray,
    product: np.ndarray,
    coefficient: np.ndarray,
    mixing: np.ndarray,
    player_count: int,
) -> np.ndarray:
    """Return values by [player, row]. `terms` is by [product, factor], and `mixing` by [output, row] or empty."""
    player_values = np.zeros((player_count, degrees.shape[1]))
    ones, scratch = np.ones(degrees.shape[1]), np.empty(degrees.shape[1])
    degree = ones
    for entry in range(len(player)):
        if entry == 0 or product[entry] != product[entry - 1]:
            degree = _multiply_degrees(degrees, terms[product[entry]], ones, scratch)
        player_value = player_values[player[entry]]
        factor = coefficient[entry]
        if len(mixing):
            mixing_weight = mixing[output[entry]]
            for row in range(len(player_value)):
                player_value[row] += factor * degree[row] * mixing_weight[row]
        else:
            for row in range(len(player_value)):
                player_value[row] += factor * degree[row]
    return player_values


@kernel
def sum_by_column(player_values: np.ndarray, player_columns: np.ndarray, column_count: int) -> np.ndarray:
    """Sum `player_values` [player, row] into [column, row], grouping by `player_columns` [player]."""
    sums = np.zeros((column_count, player_values.shape[1]))
    for player in range(len(player_values)):
        total = sums[player_columns[player]]
        player_value = player_values[player]
        for row in range(len(total)):
            total[row] += player_value[row]
    return sums
