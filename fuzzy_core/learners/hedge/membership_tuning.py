"""Score any placement of a column's words from sums by bin, which the shards return once a generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.shard import Shard
from fuzzy_core.learners.hedge.task import Residuals, Task
from fuzzy_core.learners.hedge.terms import Feature, Individual, Kind, Premise, Term, collect_terms, list_knots
from fuzzy_core.numerics import kernel

SLOPE_SAMPLE_SCALE = 8
MAX_MOVE = 4  # Knots by which a word is shifted in one step.
MAX_SWEEPS = 3


class ColumnSums(NamedTuple):
    """The quadratic model of the loss in one column's words. Arrays by bin have the ordinary bins only."""

    values: np.ndarray  # By [bin].
    knots: np.ndarray  # The values of the grid's knots.
    words: np.ndarray  # The knots that are words now.
    is_bend: np.ndarray  # By [output, word]: whether the main effect bends there.
    effects: np.ndarray  # The main effect by [output, bin].
    gradient: np.ndarray  # By [output, bin].
    hessian: np.ndarray
    slopes: np.ndarray  # The slopes that interactions use, each as the index of its lower word.
    slope_sums: np.ndarray  # From `Shard.sum_slope_statistics`.


class Placement(NamedTuple):
    words: np.ndarray  # Knots.
    gain: float  # The fall in deviance, less the penalty for each word that moves.
    effects: np.ndarray  # The refitted main effect by [output, bin].


@dataclass
class ColumnTuner:
    """Scores placements of one column's words. It needs no rows, and so may run on any worker."""

    sums: ColumnSums
    penalty: float  # For each word that moves.

    @cached_property
    def _base_gain(self) -> float:
        return _score_words(self.sums.words, *self.sums)[0]

    def score_placement(self, words: np.ndarray) -> Placement:
        if (words[1:] <= words[:-1]).any():
            return Placement(words, -np.inf, self.sums.effects)
        gain, effects = _score_words(words, *self.sums)
        return Placement(
            words, gain - self._base_gain - self.penalty * np.count_nonzero(words != self.sums.words), effects
        )

    def refine_placement(self, words: np.ndarray) -> Placement:
        """Shift one word at a time from `words`, for as long as that gains."""
        return self.score_placement(_shift_words(words.copy(), self.penalty, *self.sums))


class WordTuner:
    """The movable words of one model. Interactions keep their weights, and the column's main effect is refitted."""

    def __init__(self, task: Task, residuals: Residuals, rng: np.random.Generator) -> None:
        self._space, self._individual = task.space, residuals.individual
        self._penalty = TUNING.move_penalty * float(residuals.dispersions.mean())
        features, weights = residuals.individual
        words = {
            column: knots for column, terms in sorted(collect_terms(features).items()) if (knots := list_knots(terms))
        }
        is_bend = {column: np.zeros((len(weights), len(knots)), bool) for column, knots in words.items()}
        cofactors: dict[tuple[int, int], list[tuple[Premise, np.ndarray]]] = {}
        for (kind, terms), weight in zip(features, weights.T, strict=True):
            for term in (term for term in terms if term.is_ramp):
                ends = [words[term.column].index(knot) for knot in (term.start, term.end)]
                if kind == Kind.MAIN:
                    is_bend[term.column][:, ends] |= weight[:, None] != 0
                else:
                    cofactor = tuple(other for other in terms if other != term), weight * (ends[1] - ends[0])
                    cofactors.setdefault((term.column, min(ends)), []).append(cofactor)
        slopes = {column: sorted(lower for owner, lower in cofactors if owner == column) for column in words}
        slope_sums = self._sum_slopes(task, residuals, dict(sorted(cofactors.items())), rng)
        self.columns: dict[int, ColumnTuner] = {}
        for column, knots in words.items():
            grid, start = task.space.grids[column], task.space.offsets[column]
            tables = residuals.scorer.tables, residuals.gradient, residuals.hessian + self._penalty / grid.missing_bin
            effects, gradient, hessian = (
                np.ascontiguousarray(table[:, start : start + grid.missing_bin], float) for table in tables
            )
            sums = slope_sums.get(column, np.zeros((len(weights), grid.missing_bin, 0, 2)))
            layout = grid.values, grid.knots, np.array(knots), is_bend[column]
            column_sums = ColumnSums(*layout, effects, gradient, hessian, np.array(slopes[column], np.int64), sums)
            self.columns[column] = ColumnTuner(column_sums, self._penalty)

    def _sum_slopes(
        self,
        task: Task,
        residuals: Residuals,
        cofactors: Mapping[tuple[int, int], Sequence[tuple[Premise, np.ndarray]]],
        rng: np.random.Generator,
    ) -> dict[int, np.ndarray]:
        if not cofactors:
            return {}
        premises = {
            terms: i for i, terms in enumerate(dict.fromkeys(t for part in cofactors.values() for t, _ in part))
        }
        coefficients = np.zeros((task.loss.output_count, len(cofactors), len(premises)), np.float32)
        for slope, part in enumerate(cofactors.values()):
            for terms, weight in part:
                coefficients[:, slope, premises[terms]] += weight
        columns, starts, counts = np.unique([column for column, _ in cofactors], return_index=True, return_counts=True)
        spans = list(zip(columns.tolist(), starts.tolist(), (starts + counts).tolist(), strict=True))
        sampling = task.plan_sampling(residuals, SLOPE_SAMPLE_SCALE, rng.random())
        arguments = residuals.scorer, sampling, task.space.pack_premises(list(premises)), coefficients, spans
        return dict(
            zip(columns.tolist(), task.table.compute_total(Shard.sum_slope_statistics, *arguments), strict=True)
        )

    def apply_placements(self, placements: Mapping[int, Placement]) -> Individual:
        space, moves = self._space, {}
        for column, placement in placements.items():
            moves[column] = dict(zip(self.columns[column].sums.words.tolist(), placement.words.tolist(), strict=True))

        def move_term(term: Term) -> Term:
            knots = moves.get(term.column) if term.is_ramp else None
            return Term(term.column, knots[term.start], knots[term.end]) if knots else term

        features = [Feature(kind, tuple(map(move_term, terms))) for kind, terms in self._individual.features]
        weights = self._individual.weights.copy()
        for column, placement in placements.items():
            indices = np.flatnonzero(
                [f.kind == Kind.MAIN and f.columns == (column,) and f.terms[0].is_ramp for f in features]
            )
            bin_count = space.grids[column].missing_bin
            lookups = np.array(
                [np.ones(bin_count), *(space.get_main_lookup(features[i].terms[0])[:bin_count] for i in indices)]
            )
            for row, effect in zip(weights, placement.effects, strict=True):
                is_used = row[indices] != 0
                solved = np.linalg.lstsq(lookups[np.append(True, is_used)].T, effect)[0]
                row[0] += solved[0]
                row[indices[is_used]] = solved[1:]
        return Individual.from_columns(dict(zip(features, weights.T, strict=True)))


@kernel
def _evaluate_slope(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)


@kernel
def _score_words(
    trial: np.ndarray,
    values: np.ndarray,
    knots: np.ndarray,
    words: np.ndarray,
    is_bend: np.ndarray,
    effects: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    slopes: np.ndarray,
    slope_sums: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Return the fall in deviance with the words at the knots `trial`, and the refitted main effect by [output, bin].

    The other arguments are the fields of `ColumnSums`. The main effect's normal equations are tridiagonal.
    """
    bin_count, slope_count = len(values), len(slopes)
    changes = np.empty((bin_count, slope_count))
    for index in range(bin_count):
        for slope in range(slope_count):
            lower = slopes[slope]
            changes[index, slope] = _evaluate_slope(values[index], knots[trial[lower]], knots[trial[lower + 1]])
            changes[index, slope] -= _evaluate_slope(values[index], knots[words[lower]], knots[words[lower + 1]])
    gain, fitted = 0.0, np.zeros(effects.shape)
    bends, segments, degrees = np.zeros(len(words) + 1), np.empty(bin_count, np.int64), np.empty(bin_count)
    for output in range(len(effects)):
        bend_count = 0
        for word in range(len(words)):
            if is_bend[output, word]:
                bends[bend_count] = knots[trial[word]]
                bend_count += 1
        system = np.zeros((3, len(words) + 1))  # The diagonal, the off-diagonal and the right-hand side.
        segment = 0
        for index in range(bin_count):
            score, weight, old = gradient[output, index], hessian[output, index], effects[output, index]
            for slope in range(slope_count):
                change = changes[index, slope]
                if change != 0:
                    score -= change * slope_sums[output, index, slope, slope_count]
                    gain += 2 * change * slope_sums[output, index, slope, slope_count + 1]
                    for other in range(slope_count):
                        gain -= change * changes[index, other] * slope_sums[output, index, slope, other]
            gain -= old * (2 * score + weight * old)
            while segment + 2 < bend_count and values[index] > bends[segment + 1]:
                segment += 1
            upper = _evaluate_slope(values[index], bends[segment], bends[segment + 1]) if bend_count > 0 else 0.0
            segments[index], degrees[index] = segment, upper
            system[0, segment] += weight * (1 - upper) * (1 - upper)
            system[0, segment + 1] += weight * upper * upper
            system[1, segment] += weight * upper * (1 - upper)
            system[2, segment] += (score + weight * old) * (1 - upper)
            system[2, segment + 1] += (score + weight * old) * upper
        size = max(bend_count, 1)
        for row in range(size):
            system[0, row] += 1e-9
            factor = system[1, row] / system[0, row]
            system[0, row + 1] -= factor * system[1, row]
            system[2, row + 1] -= factor * system[2, row]
            gain += system[2, row] * system[2, row] / system[0, row]
        system[2, size] = 0
        for row in range(size - 1, -1, -1):
            system[2, row] = (system[2, row] - system[1, row] * system[2, row + 1]) / system[0, row]
        for index in range(bin_count):
            lower_effect, upper_effect = system[2, segments[index]], system[2, segments[index] + 1]
            fitted[output, index] = lower_effect + degrees[index] * (upper_effect - lower_effect)
    return gain, fitted


@kernel
def _shift_words(
    trial: np.ndarray,
    penalty: float,
    values: np.ndarray,
    knots: np.ndarray,
    words: np.ndarray,
    is_bend: np.ndarray,
    effects: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    slopes: np.ndarray,
    slope_sums: np.ndarray,
) -> np.ndarray:
    """Improve `trial` by coordinate descent. Each word that is not at its knot in `words` costs `penalty`."""
    sums = values, knots, words, is_bend, effects, gradient, hessian, slopes, slope_sums
    best_gain = _score_words(trial, *sums)[0]
    for _ in range(MAX_SWEEPS):
        has_moved = False
        for word in range(len(trial)):
            start = best = trial[word]
            low = max(trial[word - 1] + 1 if word else 0, start - MAX_MOVE)
            high = min(trial[word + 1] if word + 1 < len(trial) else len(knots), start + MAX_MOVE + 1)
            for knot in range(low, high):
                trial[word] = knot
                gain = _score_words(trial, *sums)[0] if knot != start else -np.inf
                if gain - penalty * (knot != words[word]) > best_gain - penalty * (best != words[word]):
                    best, best_gain, has_moved = knot, gain, True
            trial[word] = best
        if not has_moved:
            break
    return trial
