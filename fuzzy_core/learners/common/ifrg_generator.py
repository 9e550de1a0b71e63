"""Initial fuzzy rule generation (IFRG; Du et al. 2020): the best rules per class among those of occupied cells.

It uses only global sums, so the rules do not depend on the sharding.
"""

from typing import Literal, NamedTuple

import numpy as np

from fuzzy_core.learners.common.extension_sums import MAX_SUMS_PER_CALL, RuleArrays
from fuzzy_core.numerics import kernel

RankingCriterion = Literal["confidence", "support", "product"]
INITIAL_BATCH_SIZE = 16  # Parents. Small at first, because each batch raises the score thresholds for the next.
# A merge sorts all rules, so it is deferred until the candidates reach this fraction of the best rules.
MERGE_THRESHOLD_FRACTION = 0.1


class IFRGParams(NamedTuple):
    rules_per_class: int
    max_conditions: int
    criterion: RankingCriterion = "product"


def score_rules(sums: np.ndarray, criterion: RankingCriterion) -> tuple[np.ndarray, np.ndarray]:
    """Return each rule's class and score from firing `sums` by [rule, class]. A rule that never fires scores 0.

    Support is max(sums), and confidence is support / sum(sums). Support is not normalized, since the total weight is
    the same for all rules.
    """
    return _score_rules(np.require(sums, np.int64, ["C", "W"]), criterion != "confidence", criterion != "support")


@kernel
def _score_rules(sums: np.ndarray, uses_support: bool, uses_confidence: bool) -> tuple[np.ndarray, np.ndarray]:
    labels, scores = np.empty(len(sums), np.int64), np.empty(len(sums))
    for rule in range(len(sums)):
        best_label, support, total = 0, 0, 0
        for label in range(sums.shape[1]):
            best_label += (sums[rule, label] > support) * (label - best_label)
            support = max(support, sums[rule, label])
            total += sums[rule, label]
        labels[rule] = best_label
        scores[rule] = (support / max(total, 1) if uses_confidence else 1.0) * (support if uses_support else 1)
    return labels, scores


@kernel
def select_best_rules(labels: np.ndarray, scores: np.ndarray, class_count: int, rules_per_class: int) -> np.ndarray:
    """Return rule indices by [run, class, rank], padded with -1, from `labels` and `scores` by [run, rule].

    A score of 0 excludes a rule, and the lower index wins a tie.
    """
    best = np.empty((len(scores), class_count, rules_per_class), np.int64)
    best_scores = np.empty((class_count, rules_per_class))
    counts = np.empty(class_count, np.int64)
    for run in range(len(scores)):
        for label in range(class_count):
            counts[label] = 0
            for rank in range(rules_per_class):
                best[run, label, rank], best_scores[label, rank] = -1, 0.0
        for rule in range(scores.shape[1]):
            label, score = labels[run, rule], scores[run, rule]
            if score > best_scores[label, rules_per_class - 1]:
                rank = min(counts[label], rules_per_class - 1)
                counts[label] += 1
                while rank > 0 and best_scores[label, rank - 1] < score:
                    best[run, label, rank] = best[run, label, rank - 1]
                    best_scores[label, rank] = best_scores[label, rank - 1]
                    rank -= 1
                best[run, label, rank], best_scores[label, rank] = rule, score
    return best


def compute_certainty_factors(sums: np.ndarray) -> np.ndarray:
    """Return CF = highest confidence - second highest confidence, from firing `sums` by [rule, class]."""
    best = second = total = np.zeros_like(sums, shape=len(sums))
    for class_sums in sums.T:
        second = np.maximum(second, np.minimum(best, class_sums))
        best, total = np.maximum(best, class_sums), total + class_sums
    return (best - second) / np.maximum(total, 1)


class IFRGGenerator:
    """One run of IFRG. Until `is_done`, pass the extension sums of `parents` to `add_extension_sums`.

    Support never increases with rule length, and is an upper bound of every criterion but confidence. A rule whose
    support is below all `score_thresholds` is therefore pruned without changing the result. A class's threshold is the
    score of its worst selected rule, or 1 while it has fewer than `rules_per_class`.

    `levels` holds the terms and sums of the extendable rules of each length. A caller that prunes the last level itself
    calls `add_candidates` and then `finalize`.
    """

    def __init__(self, params: IFRGParams, class_count: int) -> None:
        self.params = params
        self._best_terms = np.empty((0, params.max_conditions), np.int64)
        self._best_sums = np.empty((0, class_count), np.int64)
        self._candidates: list[tuple[np.ndarray, np.ndarray]] = []
        self.score_thresholds = np.ones(class_count)
        self.parents = np.empty((1, 0), np.int64)
        self._pending_parents = self.parents[:0], np.empty((0, class_count), np.int64)
        self._next_level: list[tuple[np.ndarray, np.ndarray]] = []
        self.levels: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def is_done(self) -> bool:
        return not len(self.parents)

    @property
    def unextended_rules(self) -> np.ndarray:
        """`parents`, followed by the pending rules of the same length."""
        return np.vstack([self.parents, self._pending_parents[0]])

    def get_rules(self) -> RuleArrays:
        """Return the selected rules, sorted by class and descending score."""
        return RuleArrays(self._best_terms, self._best_sums.argmax(axis=1), compute_certainty_factors(self._best_sums))

    def add_extension_sums(self, sums: np.ndarray, occupied: np.ndarray) -> None:
        """Advance by one batch. `sums` is by [parent, class, term], and the cell mask `occupied` by [parent, term]."""
        parent, term = np.nonzero(occupied & (sums >= self.score_thresholds[:, None]).any(axis=1))
        children = np.column_stack([self.parents[parent], term])
        child_sums = sums[parent, :, term]
        self._queue_candidates(children, child_sums)
        if sum(len(terms) for terms, _ in self._candidates) >= MERGE_THRESHOLD_FRACTION * len(self._best_terms):
            self._merge_candidates()
        if children.shape[1] < self.params.max_conditions:
            self._next_level.append(self._filter_extendable(children, child_sums))
        self._select_parents(batch_size=max(MAX_SUMS_PER_CALL // max(sums[0].size, 1), 1))
        if self.is_done:
            self.finalize()

    def meets_threshold(self, sums: np.ndarray) -> np.ndarray:
        """Return whether each rule reaches its class's score threshold, from `sums` by [rule, class]."""
        labels, scores = score_rules(sums, self.params.criterion)
        return (scores > 0) & (scores >= np.where(self.score_thresholds > 1, self.score_thresholds, 0)[labels])

    def add_candidates(self, children: np.ndarray, sums: np.ndarray) -> None:
        """Merge `children`, whose cells must be occupied, into the best rules, and update the thresholds."""
        self._queue_candidates(children, sums)
        self._merge_candidates()

    def finalize(self) -> None:
        self.parents = self.parents[:0]
        if self._candidates:
            self._merge_candidates()

    def _queue_candidates(self, children: np.ndarray, sums: np.ndarray) -> None:
        qualifies = self.meets_threshold(sums)
        padded = np.full((np.count_nonzero(qualifies), self.params.max_conditions), -1)
        padded[:, : children.shape[1]] = children[qualifies]
        self._candidates.append((padded, sums[qualifies]))

    def _merge_candidates(self) -> None:
        terms, sums = map(np.vstack, zip((self._best_terms, self._best_sums), *self._candidates, strict=True))
        labels, scores = score_rules(sums, self.params.criterion)
        # Shorter rules win ties. Sorting by score too makes each insertion in `select_best_rules` constant-time.
        order = np.lexsort((*terms.T[::-1], (terms >= 0).sum(axis=1), -scores))
        (best,) = select_best_rules(
            labels[None, order], scores[None, order], sums.shape[1], self.params.rules_per_class
        )
        selected, last = order[best[best >= 0]], order[best[best[:, -1] >= 0, -1]]
        self._best_terms, self._best_sums = terms[selected], sums[selected]
        self._candidates = []
        if self.params.criterion != "confidence":
            self.score_thresholds[labels[last]] = np.maximum(scores[last], 1)
        self._pending_parents = self._filter_extendable(*self._pending_parents)

    def _filter_extendable(self, terms: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_extendable = (sums >= self.score_thresholds).any(axis=1)
        return terms[is_extendable], sums[is_extendable]

    def _select_parents(self, batch_size: int) -> None:
        terms, sums = self._pending_parents
        batch_size = min(batch_size, 2 * len(self.parents) + INITIAL_BATCH_SIZE)
        if not len(terms) and self._next_level:
            batch_size = min(batch_size, INITIAL_BATCH_SIZE)
            terms, sums = self._filter_extendable(*map(np.vstack, zip(*self._next_level, strict=True)))
            # Extend the best rules first, to raise the thresholds early.
            order = np.argsort(-score_rules(sums, "product")[1], kind="stable")
            terms = terms[order]
            sums = sums[order]
            self._next_level = []
            self.levels.append((terms, sums))
        self.parents = terms[:batch_size]
        self._pending_parents = (terms[batch_size:], sums[batch_size:])
