"""Count the rows behind the rules and the main effects' lines of several rule bases, in one pass over raw values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.source import Rows
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.learners.hedge.target import Moments, NumericResponse, RateConverter, Response
from fuzzy_core.model.coalitions import DegreeProducts
from fuzzy_core.model.inference import MIN_CASE_DEGREE, RuleScorer
from fuzzy_core.model.rule_base import Line, MainEffect, Rule, RuleBase
from fuzzy_core.numerics import kernel

SHARE_DIGITS, MEAN_DIGITS = 6, 12  # Significant digits.
CHUNK_ROWS = 1_024
Conditions = tuple[Condition, ...]


class _Selection(NamedTuple):
    """The rows on which every one of `conditions` holds at least half, and none of `excluded` does."""

    conditions: Conditions
    excluded: Conditions = ()


class _Cases(NamedTuple):
    row_count: int
    class_counts: Sequence[int]
    share: float
    rates: tuple[float, ...]  # Each class's share of the cases, or the mean target. Empty without cases.
    exposure: float | None


class CaseCounts:
    """The counts for some rule bases. `fill_base` accepts these, and any that has only premises of theirs.

    A numeric target is counted with its true values, or if `is_clipped` with those that choose the structure.
    """

    def __init__(self, bases: Sequence[RuleBase], data: Dataset, response: Response, is_clipped: bool = False) -> None:
        self._aliases: dict[tuple[str, Word], str] = {}  # The bases' words differ, so each meaning gets its own name.
        rules = {self._rename(conditions, base) for base in bases for conditions in {r.conditions for r in base.rules}}
        lines = {part for base in bases for effect in base.main_effects for part in self._select_lines(effect, base)}
        selections = sorted({*map(_Selection, rules), *lines})
        words: dict[str, tuple[Word, ...]] = {}
        for (column, word), alias in self._aliases.items():
            words[column] = (*words.get(column, ()), replace(word, name=alias))
        conditions = sorted({c for selection in selections for part in selection for c in part})
        merged = replace(bases[0], rules=tuple(Rule((c,), 0, 0.0) for c in conditions), words=words)
        scorer = RuleScorer(merged, data.features)
        additive = sorted(rules) if merged.is_additive else []
        self._products = DegreeProducts([Rule(premise, 0, 0.0) for premise in additive], scorer.conditions)

        indices = {condition: index for index, condition in enumerate(scorer.conditions)}
        terms = np.full((len(selections) + 1, 2, max((len(part) for s in selections for part in s), default=1)), -1)
        for row, selection in zip(terms, selections, strict=False):  # The last selects every row.
            for out, part in zip(row, selection, strict=True):
                out[: len(part)] = [indices[condition] for condition in part]
        rates = self._moments = None
        if isinstance(response, NumericResponse):
            rates = response.rates if is_clipped else RateConverter(response.rates.limits, "none")
            self._moments = rates.compute_moments(data)
        mean_weight = data.class_weight_sums.sum() / data.row_count
        arguments = scorer, terms, self._products, response, mean_weight, rates, self._moments
        sums, self._product_sums, self._uneven_count = data.shards.total(_sum_cases, *arguments)
        self._row_count, self._total_weight = data.row_count, int(sums[-1, :, 1].sum())
        self._exposure_unit: float | None = None  # The exposure that 1 of its fixed-point sum stands for.
        target = merged.target
        if target and target.exposure and not target.offset and self._moments and rates and rates.weighs_exposure:
            total_exposure = self._moments.mean_weight / float(mean_weight) * data.row_count
            self._exposure_unit = total_exposure / int(sums[-1, 0, 2])
        self._cases = dict(zip(selections, map(self._summarize, sums.tolist()), strict=False))

    def _rename(self, conditions: Sequence[Condition], base: RuleBase) -> Conditions:
        def get_alias(condition: Condition) -> str:
            return self._aliases.setdefault((condition.column, base.get_word(condition)), f"#{len(self._aliases)}")

        return tuple(replace(c, word=get_alias(c)) if c.word else c for c in conditions)

    def _select_lines(self, effect: MainEffect, base: RuleBase) -> list[_Selection]:
        """A value halfway between two words of a partition belongs to the upper one, so each row has one line."""
        conditions = self._rename([line.condition for line in effect.lines if line.condition], base)
        words = [
            base.get_word(line.condition) if line.condition and line.condition.word else None for line in effect.lines
        ]
        selections = []
        for index, line in enumerate(effect.lines):
            word, following = words[index], words[index + 1] if words[index + 1 :] else None
            shares_slope = bool(word and following and word.falls and word.falls == following.rises)
            own = _Selection(conditions[index : index + 1], conditions[index + 1 : index + 1 + shares_slope])
            selections.append(own if line.condition else _Selection((), conditions))
        return selections

    def _summarize(self, sums: Sequence[Sequence[int]]) -> _Cases:
        counts, weights, *rest = zip(*sums, strict=True)
        rates: tuple[float, ...] = ()
        if self._moments and rest[0][0]:
            rates = (
                _round_digits(self._moments.mean + self._moments.deviation * rest[1][0] / rest[0][0], MEAN_DIGITS),
            )
        elif not self._moments and (total := sum(weights)):
            rates = tuple(_round_digits(weight / total) for weight in weights)
        exposure = self._exposure_unit and _round_digits(self._exposure_unit * rest[0][0])
        return _Cases(sum(counts), counts, _round_digits(sum(weights) / self._total_weight), rates, exposure)

    def fill_lines(self, base: RuleBase) -> RuleBase:
        def fill_effect(effect: MainEffect) -> MainEffect:
            cases = map(self._cases.__getitem__, self._select_lines(effect, base))
            lines = (
                Line(line.condition, c.row_count, c.share, c.rates, line.errors, c.exposure)
                for line, c in zip(effect.lines, cases, strict=True)
            )
            return replace(effect, lines=tuple(lines))

        return replace(base, main_effects=tuple(map(fill_effect, base.main_effects)))

    def fill_base(self, base: RuleBase) -> RuleBase:
        """Return `base` with its lines' and rules' figures. The rule of a main effect has those of its line."""
        lines: dict[object, _Selection] = {
            (line.condition,): selection
            for effect in base.main_effects
            for line, selection in zip(effect.lines, self._select_lines(effect, base), strict=True)
        }
        renamed = {
            conditions: self._rename(conditions, base) for conditions in {rule.conditions for rule in base.rules}
        }
        means = {
            conditions: self._products.compute_rule_means(Rule(premise, 0, 0.0), self._product_sums)
            for conditions, premise in renamed.items()
        }

        def fill_rule(rule: Rule) -> Rule:
            is_line = rule.kind == "main_effect" and rule.conditions in lines
            cases = self._cases[lines[rule.conditions] if is_line else _Selection(renamed[rule.conditions])]
            correct, rate = (
                0 if self._moments else cases.class_counts[rule.label],
                cases.rates and cases.rates[rule.label],
            )
            figures = {"share": cases.share, "rate": None if rate == () else rate, "means": means[rule.conditions]}
            return replace(rule, cases=cases.row_count, correct=correct, **figures)

        prior = (_round_digits(self._moments.mean, MEAN_DIGITS),) if self._moments else base.prior
        rules, is_weighted = tuple(map(fill_rule, base.rules)), bool(self._uneven_count)
        return replace(self.fill_lines(base), rules=rules, prior=prior, rows=self._row_count, weighted=is_weighted)


def _round_digits(value: float, digits: int = SHARE_DIGITS) -> float:
    return float(f"{value:.{digits}g}")


def _sum_cases(
    rows: Rows,
    scorer: RuleScorer,
    terms: np.ndarray,
    products: DegreeProducts,
    response: Response,
    mean_weight: float,
    rates: RateConverter | None,
    moments: Moments | None,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return sums by [selection, class, amount], those of `products`, and the count of rows with an uneven weight.

    The amounts are 1 and the row's weight. A numeric target has one class, and also the weight times the exposure and
    the standardized target times that.
    """
    sums = np.zeros((len(terms), 1, 4) if rates else (len(terms), len(rows.class_scale), 2), np.int64)
    product_sums, uneven_count = np.zeros(len(products.terms), np.int64), 0
    for block in rows.iter_blocks(scorer.columns):
        amounts = [np.ones_like(block.weights), block.weights]
        if rates and moments:
            values, weights = rates.convert_block(block)
            weights, standardized = weights / moments.mean_weight, (values - moments.mean) / moments.deviation
            amounts += map(response.to_fixed_point, (weights, weights * standardized))
        labels = np.zeros_like(block.labels) if rates else block.labels
        order = np.argsort(labels, kind="stable")
        values, labels, stacked = block.values.take(order, axis=1), labels[order], np.array(amounts).take(order, axis=1)
        uneven_count += int(np.count_nonzero(block.weights != mean_weight))
        for span, degrees in scorer.iter_degree_blocks(values, True, CHUNK_ROWS):
            chunk = np.ascontiguousarray(stacked[:, span])
            starts = np.searchsorted(labels[span], np.arange(sums.shape[1] + 1))
            _add_selected((degrees >= MIN_CASE_DEGREE).view(np.uint8), terms, starts, chunk, sums)
            product_sums += products.compute_sums(degrees, chunk[1])
    return sums, product_sums, uneven_count


@kernel
def _add_selected(
    holds: np.ndarray, terms: np.ndarray, starts: np.ndarray, amounts: np.ndarray, sums: np.ndarray
) -> None:
    """To `sums` [selection, class, amount], add `amounts` [amount, row]. Class c has the rows from `starts[c]` on.

    `terms` is by [selection, (required, excluded), condition], with rows of `holds` [condition, row] or -1.
    """
    is_selected = np.empty(amounts.shape[1], np.uint8)
    for selection in range(len(terms)):
        for row in range(len(is_selected)):
            is_selected[row] = 1
        for part in range(2):
            for term in terms[selection, part]:
                if term >= 0:
                    held, flip = holds[term], np.uint8(part)
                    for row in range(len(is_selected)):
                        is_selected[row] &= held[row] ^ flip
        for label in range(len(starts) - 1):
            mask = is_selected[starts[label] : starts[label + 1]]
            for amount in range(len(amounts) if len(mask) else 0):
                values, total = amounts[amount, starts[label] :], np.int64(0)
                for row in range(len(mask)):
                    total += values[row] & -np.int64(mask[row])
                sums[selection, label, amount] += total
