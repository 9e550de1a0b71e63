"""Compute reason codes: the columns that contribute most to each row's prediction.

A Shapley value also credits a condition whose rule is blocked by another condition, such as the duration of a car loan
in a rule about long business loans. Changing that value would not change the score, so only relevant players give
reasons. A player is relevant if it is in a firing rule that supports the decision, or is not fully met in a rule that
opposes it.

In a scorecard, a column with a main effect is described by the row's line. It is no reason if that line supports the
decision least, or less than the mean line, even where an interaction makes the column's contribution positive.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.columns import numpy_to_arrow
from fuzzy_core.errors import InputError
from fuzzy_core.explanation.reason_text import ReasonStatement, build_line_statements, build_statements
from fuzzy_core.explanation.shapley import ShapleyExplainer, sum_by_column
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.model.coalitions import Player, build_term_matrix, get_players, lacks_rule_means
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import PointsCard, has_points
from fuzzy_core.model.rule_base import MainEffect, RuleBase
from fuzzy_core.numerics import kernel

MAX_REASONS = 100
CONTRIBUTION_TOLERANCE = 1e-9  # Relative to the largest weight. Anything smaller may be rounding error.
MAX_MEAN_DEGREE = 1 - 1e-9


class RulePlayerPairs(NamedTuple):
    """Every (rule, player) pair. A rule supports its `label`, or every other class if `is_negative`."""

    rule_index: np.ndarray  # [pair], ascending.
    player_index: np.ndarray  # [pair]
    label: np.ndarray  # [pair]
    is_negative: np.ndarray  # [pair]

    @classmethod
    def from_rule_base(cls, base: RuleBase, players: Sequence[Player]) -> RulePlayerPairs:
        index_of = {player: index for index, player in enumerate(players)}
        pairs = [
            (index, index_of[player], rule.label, rule.weight < 0)
            for index, rule in enumerate(base.rules)
            for player in get_players(rule)
            if rule.weight
        ]
        return cls(*np.array(pairs, np.int64).reshape(-1, 4).T.copy())


@kernel
def find_relevant_players(
    degrees: np.ndarray,
    labels: np.ndarray,
    rule_terms: np.ndarray,
    player_terms: np.ndarray,
    rule: np.ndarray,
    player: np.ndarray,
    label: np.ndarray,
    is_negative: np.ndarray,
) -> np.ndarray:
    """Return a mask by [player, row], given the rows' int16 `labels`. It is uint8 so that the loops vectorize."""
    row_count = len(labels)
    is_positive, is_full = np.empty(degrees.shape, np.uint8), np.empty(degrees.shape, np.uint8)
    for condition in range(len(degrees)):
        degree, positive, full = degrees[condition], is_positive[condition], is_full[condition]
        for row in range(row_count):
            positive[row] = degree[row] > 0
            full[row] = degree[row] >= 1
    is_relevant = np.zeros((len(player_terms), row_count), np.uint8)
    fires, is_met = np.empty(row_count, np.uint8), np.empty(row_count, np.uint8)
    for pair in range(len(rule)):
        if pair == 0 or rule[pair] != rule[pair - 1]:
            _intersect_masks(is_positive, rule_terms[rule[pair]], fires)
        _intersect_masks(is_full, player_terms[player[pair]], is_met)
        rule_label, flip, out = np.int16(label[pair]), np.uint8(is_negative[pair]), is_relevant[player[pair]]
        for row in range(row_count):
            supports = np.uint8(labels[row] == rule_label) ^ flip
            out[row] |= (supports & fires[row]) | ((supports | is_met[row]) ^ np.uint8(1))
    return is_relevant


@kernel
def _intersect_masks(masks: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """Write the logical AND of `masks[terms]` to `out` [row], skipping padding."""
    for row in range(len(out)):
        out[row] = 1
    for term in terms:
        if term >= 0:
            mask = masks[term]
            for row in range(len(out)):
                out[row] &= mask[row]


def _get_reason_column_names(reason_count: int) -> list[str]:
    if (
        isinstance(reason_count, bool)
        or not isinstance(reason_count, int | np.integer)
        or not 0 <= reason_count <= MAX_REASONS
    ):
        raise InputError(f"reasons must be a whole number from 0 to {MAX_REASONS}, not {reason_count!r}.")
    return [f"reason_{rank}" for rank in range(1, reason_count + 1)]


class _StatementLookup(NamedTuple):
    """Statement lists as step functions of a value. List 2p is for player p when unmet, and 2p + 1 when met."""

    # [list, interval]: inclusive and ascending, padded with infinity to a power of two.
    upper_bounds: np.ndarray
    text_indices: np.ndarray  # [list, interval]: indices into `ReasonCoder.texts`. The last is for a missing value.


def _list_described_effects(base: RuleBase) -> list[MainEffect]:
    """Return the main effects that hold their column's entire effect, as no separate rule has only that column."""
    column_sets = [{c.column for c in rule.conditions} for rule in base.rules if rule.kind == "interaction"]
    return [effect for effect in base.main_effects if {effect.column} not in column_sets]


def _find_unsupportive_lines(base: RuleBase, effect: MainEffect, side_matrix: np.ndarray) -> np.ndarray:
    """Return by [side, line] whether a line supports that side less than the mean line, or least.

    "Least" is among all lines, or those for ordinary values. A last entry, for a value without a line, is true.
    `side_matrix` maps effects to support, by [output, side].
    """
    support = (base.get_line_effects(effect) @ side_matrix).T
    conditions = (line.condition for line in effect.lines)
    is_ordinary = np.array([c is None or bool(c.word and not base.get_word(c).codes) for c in conditions])
    is_least = np.isclose(support, support.min(axis=1, keepdims=True), rtol=1e-12, atol=0)
    if is_ordinary.sum() > 1:
        least = support[:, is_ordinary].min(axis=1, keepdims=True)
        is_least |= is_ordinary & np.isclose(support, least, rtol=1e-12, atol=0)
    shares = np.array([line.share for line in effect.lines])
    is_below_mean = support * shares.sum() < (support @ shares)[:, None]
    return np.pad(is_least | is_below_mean, ((0, 0), (0, 1)), constant_values=True)


class ReasonCoder:
    """Rank columns by contribution, and describe each by its relevant player with the largest Shapley value.

    A row's side is its predicted class. In regression it is 0 for a score of at least the mean, and otherwise 1.
    """

    def __init__(self, model: Model, reason_count: int, language: str | None = None) -> None:
        self.column_names = _get_reason_column_names(reason_count)
        self.explainer = explainer = ShapleyExplainer(model)
        formatter = ModelFormatter(model, language)
        base = formatter.rule_base
        if lacks_rule_means(model):
            raise InputError(
                "A reason compares a row with the average training row, which this model file does not hold: an "
                "earlier release wrote it. To add it and change no score, apply the model's own rules file with refit "
                "off, on the training table: `hedgerules edit`, or `edit_rules` in Python."
            )
        player_means = {p: mean for rule in base.rules for p, mean in zip(get_players(rule), rule.means, strict=False)}
        # A player is met if its degree exceeds its mean.
        self.mean_degrees = np.array([min(player_means[player], MAX_MEAN_DEGREE) for player in explainer.players])
        self.min_contribution = CONTRIBUTION_TOLERANCE * max((abs(rule.weight) for rule in base.rules), default=0.0)
        effects = _list_described_effects(base)
        described = {effect.column: build_line_statements(effect, formatter) for effect in effects}
        self.statements = [
            [[statement for statement, _ in described[player[0].column]]] * 2
            if player[0].column in described
            else [build_statements(player, met, formatter) for met in (False, True)]
            for player in explainer.players
        ]
        suffix_keys = ("which raises", "which lowers") if base.target is not None else ()
        self.suffixes = [formatter.format_message(key, target=model.target) for key in suffix_keys]
        lists = [statements for pair in self.statements for statements in pair]
        distinct = list(dict.fromkeys(statement.text for statements in lists for statement in statements))
        self.texts = [text + suffix for suffix in self.suffixes or [""] for text in distinct]
        self.player_terms = build_term_matrix(explainer.players, explainer.scorer.conditions)
        self.rule_player_pairs = RulePlayerPairs.from_rule_base(base, explainer.players)
        self._lookup = _build_statement_lookup(lists, distinct)
        self._statement_count = len(distinct)

        names = [column.name for column in explainer.scorer.columns]
        side_matrix = explainer.mixing_matrix
        if explainer.is_single_output:
            side_matrix = np.array([[1.0, -1.0] if self.suffixes else [-1.0, 1.0]])
        # By column index, and then by [side]: the statements that are no reason.
        self.excluded_texts: dict[int, list[list[str]]] = {}
        self._is_excluded = np.zeros((side_matrix.shape[1], len(distinct)), bool)
        for effect in effects:
            by_side = [
                [statement.text for statement, line in described[effect.column] if is_unsupportive[line]]
                for is_unsupportive in _find_unsupportive_lines(base, effect, side_matrix)
            ]
            self.excluded_texts[names.index(effect.column)] = by_side
            for is_excluded, texts in zip(self._is_excluded, by_side, strict=True):
                is_excluded[list(map(distinct.index, texts))] = True

        wordings = model.settings.get("reason_codes") or {}
        wordings = {index: wordings[name] for index, name in enumerate(names) if name in wordings}
        # The user's wording is for adverse outcomes, so it is used on this side only. None means on every side.
        self.coded_side = PointsCard(model).adverse_label if has_points(model) else 0 if self.suffixes else None
        self.coded_texts = {index: f"{entry['code']}: {entry['text']}" for index, entry in wordings.items()}
        codes = {index: str(entry["code"]) for index, entry in wordings.items()}
        # By [column]: the first column that has the same code.
        self.code_groups = np.arange(len(names))
        self._coded_indices = np.full(len(names), -1, np.int32)
        for index, code in codes.items():
            self.code_groups[index] = next(other for other in codes if codes[other] == code)
            self._coded_indices[index] = len(self.texts)
            self.texts.append(self.coded_texts[index])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return indices into `texts` by [rank, row], with -1 after a row's last reason."""
        result = np.empty((len(self.column_names), values.shape[1]), np.int32)
        for span, cells, degrees in self.explainer.iter_blocks(values):
            result[:, span] = self._compute_block_reasons(cells, degrees)
        return result

    def _compute_block_reasons(self, cells: np.ndarray, degrees: np.ndarray) -> np.ndarray:
        explainer, columns = self.explainer, self.explainer.player_columns
        labels = np.empty(0, np.intp) if self.suffixes else explainer.predict_labels(degrees)
        player_values = explainer.compute_player_values(degrees, labels)
        sums = sum_by_column(player_values, columns, len(cells))
        # The sign of a contribution that supports each row's prediction.
        if self.suffixes:
            signs = _compute_score_signs(sums)
        else:
            signs = 2.0 * labels - 1 if explainer.is_single_output else np.ones(len(labels))
        sides = (signs < 0 if self.suffixes else labels).astype(np.int16)  # Regression rules have label 0.
        is_relevant = find_relevant_players(
            degrees, sides, explainer.scorer.terms, self.player_terms, *self.rule_player_pairs
        )
        if self.excluded_texts:
            described = np.array(list(self.excluded_texts))
            first_players = np.repeat(np.searchsorted(columns, described)[:, None], len(signs), axis=1)
            sums[described] *= ~self._is_excluded[sides, self._select_texts(first_players, cells, degrees)]
        count = len(self.column_names)
        # Enough further ranks to replace each column whose code a stronger one has given.
        rank_count = count + len(self.code_groups) - len(np.unique(self.code_groups))
        players = _rank_top_players(player_values, is_relevant, sums, signs, columns, self.min_contribution, rank_count)
        is_coded = np.ones(len(signs), bool) if self.coded_side is None else sides == self.coded_side
        if rank_count > count:
            players = _drop_repeated_codes(players, self.code_groups[columns[players]], is_coded)[:count]
        texts = self._select_texts(players, cells, degrees)
        if self.suffixes:
            texts += self._statement_count * ((signs < 0) & (texts >= 0))
        if self.coded_texts:
            coded = self._coded_indices[columns[players]]
            texts = np.where(is_coded & (coded >= 0) & (players >= 0), coded, texts)
        return texts

    def _select_texts(self, players: np.ndarray, cells: np.ndarray, degrees: np.ndarray) -> np.ndarray:
        columns = self.explainer.player_columns
        return _select_reason_texts(
            players, degrees, self.player_terms, self.mean_degrees, cells, columns, *self._lookup
        )

    def compute_reason_columns(self, values: np.ndarray) -> list[pa.Array]:
        """Return one string array per rank, with nulls after a row's last reason."""
        texts = pa.array([None, *self.texts], pa.string())
        return [texts.take(numpy_to_arrow(indices + 1)) for indices in self(values)]


def _drop_repeated_codes(players: np.ndarray, groups: np.ndarray, is_coded: np.ndarray) -> np.ndarray:
    """Move up the `players` [rank, row] that follow one whose code's group has a higher rank in a coded row."""
    is_repeated = np.array([(groups[:rank] == groups[rank]).any(axis=0) for rank in range(len(groups))]) & is_coded
    return np.take_along_axis(np.where(is_repeated, -1, players), np.argsort(is_repeated, axis=0, kind="stable"), 0)


def _build_statement_lookup(lists: Sequence[Sequence[ReasonStatement]], texts: Sequence[str]) -> _StatementLookup:
    index_of = {text: index for index, text in enumerate(texts)}
    steps = [_build_step_function(statements) for statements in lists]
    width = 2 ** max(map(len, steps), default=0).bit_length()
    lookup = _StatementLookup(np.full((len(lists), width), np.inf), np.zeros((len(lists), width), np.int32))
    for bounds, indices, step, (missing, *_) in zip(*lookup, steps, lists, strict=True):
        bounds[: len(step)] = list(step)
        indices[: len(step)] = [index_of[text] for text in step.values()]
        indices[-1] = index_of[missing.text]
    return lookup


def _build_step_function(statements: Sequence[ReasonStatement]) -> dict[float, str]:
    """Map each interval's inclusive upper bound to its text."""
    exact = {predicate.value: text for predicate, text in statements if predicate.operator == "="}
    ranges = [statement for statement in statements if statement.predicate.operator != "="]
    values = [predicate.value for predicate, _ in statements]
    bounds = sorted({bound for value in values for bound in (math.nextafter(value, -math.inf), value, math.inf)})
    texts = [exact.get(bound) or next(text for p, text in ranges if p.is_satisfied_by(bound)) for bound in bounds]
    steps = zip(bounds, texts, [*texts[1:], None], strict=True)
    return {bound: text for bound, text, next_text in steps if text != next_text}


@kernel
def _compute_score_signs(sums: np.ndarray) -> np.ndarray:
    """Return 1 for each row whose score is at least the expected value, and -1 for the others."""
    totals = np.zeros(sums.shape[1])
    for column in range(len(sums)):
        for row in range(len(totals)):
            totals[row] += sums[column, row]
    return np.where(totals >= 0, 1.0, -1.0)


@kernel
def _rank_top_players(
    player_values: np.ndarray,
    is_relevant: np.ndarray,
    sums: np.ndarray,
    signs: np.ndarray,
    player_columns: np.ndarray,
    min_contribution: float,
    reason_count: int,
) -> np.ndarray:
    """Return the top player of each top column by [rank, row], or -1. Ties go to the lower index.

    This is a branchless insertion sort with rows in the inner loop, so that it vectorizes.
    """
    row_count = len(signs)
    ranked_players = np.full((reason_count, row_count), -1, np.int64)
    ranked_scores = np.full((reason_count, row_count), min_contribution)
    scores, top_players = np.empty(row_count), np.zeros(row_count, np.int64)
    player = len(player_values) - 1
    for column in range(len(sums) - 1, -1, -1):
        scores[:] = -np.inf
        while player >= 0 and player_columns[player] == column:
            _update_top_player(scores, top_players, player_values[player], is_relevant[player], signs, player)
            player -= 1
        total = sums[column]
        for row in range(row_count):
            score = signs[row] * total[row]
            scores[row] = score if min(score, scores[row]) > min_contribution else -np.inf
        for rank in range(min(reason_count, len(sums) - column)):
            _compare_and_swap(ranked_scores[rank], ranked_players[rank], scores, top_players)
    return ranked_players


@kernel
def _update_top_player(
    top_scores: np.ndarray,
    top_players: np.ndarray,
    player_value: np.ndarray,
    is_relevant: np.ndarray,
    signs: np.ndarray,
    player: int,
) -> None:
    """Record `player` in the rows where its signed value is at least `top_scores`. Every array is by [row]."""
    for row in range(len(top_scores)):
        score = signs[row] * player_value[row] * is_relevant[row]
        top_players[row] += (player - top_players[row]) & -np.int64(score >= top_scores[row])
        top_scores[row] = max(top_scores[row], score)


@kernel
def _compare_and_swap(
    ranked_scores: np.ndarray, ranked_players: np.ndarray, scores: np.ndarray, top_players: np.ndarray
) -> None:
    """Leave the larger score and its player at this rank, and carry the smaller to the next."""
    for row in range(len(ranked_scores)):
        ranked_score = ranked_scores[row]
        score = scores[row]
        swap = (ranked_players[row] ^ top_players[row]) & -np.int64(score >= ranked_score)
        ranked_players[row] ^= swap
        top_players[row] ^= swap
        ranked_scores[row] = max(ranked_score, score)
        scores[row] = min(ranked_score, score)


@kernel
def _select_reason_texts(
    top_players: np.ndarray,
    degrees: np.ndarray,
    terms: np.ndarray,
    mean_degrees: np.ndarray,
    values: np.ndarray,
    player_columns: np.ndarray,
    upper_bounds: np.ndarray,
    texts: np.ndarray,
) -> np.ndarray:
    """Return text indices by [rank, row], by a binary search of all rows at once. `terms` is by [player, factor]."""
    reason_count, row_count = top_players.shape
    width = np.uint64(upper_bounds.shape[1])
    flat_bounds, flat_texts = upper_bounds.ravel(), texts.ravel()
    result = np.full((reason_count, row_count), -1, np.int32)
    cells, positions = np.empty(row_count), np.empty(row_count, np.uint64)
    for rank in range(min(reason_count, len(values))):
        for row in range(row_count):
            player = np.uint64(max(top_players[rank, row], 0))
            cells[row] = values[np.uint64(player_columns[player]), row]
            degree = degrees[np.uint64(terms[player, 0]), row]
            for factor in range(1, terms.shape[1]):
                term = terms[player, factor]
                degree *= max(degrees[np.uint64(max(term, 0)), row], 1.0 * (term < 0))  # Padding counts as 1.
            positions[row] = (player + player + np.uint64(degree > mean_degrees[player])) * width
        step = width >> np.uint64(1)
        while step:
            for row in range(row_count):  # NaN fails every comparison, and so reaches the last interval.
                is_within = cells[row] <= flat_bounds[positions[row] + step - np.uint64(1)]
                positions[row] += step * np.uint64(not is_within)
            step >>= np.uint64(1)
        for row in range(row_count):
            result[rank, row] = flat_texts[positions[row]] | -np.int32(top_players[rank, row] < 0)
    return result
