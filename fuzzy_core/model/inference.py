"""Inference: from encoded values, through rule firing, to probabilities or regression scores."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import ConditionArrays, compile_conditions
from fuzzy_core.model.rule_base import RuleBase, compute_mean_degrees, list_unique_conditions, list_unknown_kinds
from fuzzy_core.numerics import kernel

FIRING_SCALE = 2**20
MIN_CASE_DEGREE = 0.5 - 1e-9  # A midpoint such as 34.15 is a case, whichever way floating-point error falls.

SCORING_BLOCK_CELLS = 2**16
PREFIX_TREE_MIN_RULES = 200  # From this rule count on, a tree traversal is faster than firing every rule.
UNDECIDED_GRADE = (0.0, 0.0, 1.0)


class PrefixTree(NamedTuple):
    """A trie of rule premises. `nodes` is in depth-first order, with rows (term, depth, end of subtree, rule).

    Each rule ends at a separate node, whose term is -1 if no condition is left to test. An inner node's rule is -1.
    """

    nodes: np.ndarray
    uses_minimum: bool  # Whether the conjunction is the minimum rather than the product.

    @classmethod
    def from_terms(cls, terms: np.ndarray, use_min: bool) -> PrefixTree:
        """Build the tree from `terms` [rule, condition], padded with -1."""
        nodes: list[list[int]] = []
        path: list[list[int]] = []
        for premise, rule in sorted((row[row >= 0].tolist() or [-1], rule) for rule, row in enumerate(terms)):
            shared = 0
            while shared < min(len(path), len(premise)) and path[shared][0] == premise[shared]:
                shared += 1
            new_nodes = [[term, shared + extra, 0, -1] for extra, term in enumerate(premise[shared:] or [-1])]
            new_nodes[-1][3] = rule
            nodes += new_nodes
            path[shared:] = new_nodes
            for node in path:
                node[2] = len(nodes)
        return cls(np.array(nodes, np.int64).reshape(-1, 4), use_min)

    def compute_class_scores(self, degrees: np.ndarray, votes: np.ndarray, use_max: bool) -> np.ndarray:
        """Return the sum, or with `use_max` the maximum, of firing times vote [class, row]."""
        return _compute_tree_scores(self.nodes, self.uses_minimum, degrees, votes, use_max)

    def accumulate_sums(self, degrees: np.ndarray, labels: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
        """Add the weighted firing, in units of 1 / `FIRING_SCALE`, and the case counts to `sums` [rule, class, 2]."""
        _accumulate_tree_sums(self.nodes, self.uses_minimum, degrees, labels, weights, sums)


@kernel
def _traverse_tree(
    nodes: np.ndarray, use_min: bool, degrees: np.ndarray, stack: np.ndarray, rules: np.ndarray, firing: np.ndarray
) -> int:
    """Write one row's fired rules to `rules` and their (firing, minimum degree) to `firing`. Return their count."""
    node, count = 0, 0
    while node < len(nodes):
        term, depth = nodes[node, 0], nodes[node, 1]
        degree = degrees[term] if term >= 0 else 1.0
        if degree > 0:
            min_degree = min(stack[depth, 1], degree)
            fired = min_degree if use_min else stack[depth, 0] * degree
            stack[depth + 1, 0], stack[depth + 1, 1] = fired, min_degree
            if nodes[node, 3] >= 0:
                rules[count], firing[count, 0], firing[count, 1] = nodes[node, 3], fired, min_degree
                count += 1
            node += 1
        else:
            node = nodes[node, 2]
    return count


@kernel
def _compute_tree_scores(
    nodes: np.ndarray, use_min: bool, degrees: np.ndarray, votes: np.ndarray, use_max: bool
) -> np.ndarray:
    """Return scores [class, row], given `degrees` [condition, row] and `votes` [rule, class]."""
    scores = np.zeros((votes.shape[1], degrees.shape[1]))
    stack = np.ones((len(nodes) + 1, 2))
    rules = np.empty(len(votes), np.int64)
    firing = np.empty((len(votes), 2))
    totals = np.empty(votes.shape[1])
    for row in range(degrees.shape[1]):
        totals[:] = 0
        for index in range(_traverse_tree(nodes, use_min, degrees[:, row], stack, rules, firing)):
            rule = np.uint64(rules[index])
            fired = firing[index, 0]
            for label in range(len(totals)):  # Innermost, so that it vectorises over many classes.
                vote = votes[rule, label] * fired
                totals[label] = (vote if vote > totals[label] else totals[label]) if use_max else totals[label] + vote
        for label in range(len(totals)):
            scores[label, row] = totals[label]
    return scores


@kernel
def _accumulate_tree_sums(
    nodes: np.ndarray, use_min: bool, degrees: np.ndarray, labels: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    """Add to `sums` [rule, class, (weighted firing, cases)], from `degrees` by [condition, row]."""
    stack = np.ones((len(nodes) + 1, 2))
    rules = np.empty(len(sums), np.int64)
    firing = np.empty((len(sums), 2))
    for row in range(len(labels)):
        for index in range(_traverse_tree(nodes, use_min, degrees[:, row], stack, rules, firing)):
            sums[rules[index], labels[row], 0] += np.int64(np.rint(firing[index, 0] * FIRING_SCALE)) * weights[row]
            sums[rules[index], labels[row], 1] += firing[index, 1] >= MIN_CASE_DEGREE


class RuleScorer:
    """A rule base compiled to arrays. It takes float64 values [column, row] in the order of its `columns`."""

    def __init__(self, base: RuleBase, columns: Sequence[Column]) -> None:
        used = base.used_columns
        self.columns = [column for column in columns if column.name in used]
        self.inference = base.inference
        self.conditions = list_unique_conditions(base.rules)
        self.condition_arrays = compile_conditions(self.conditions, self.columns, base.words, base.curve)
        self.neutral_degrees = compute_mean_degrees(base.rules) if base.neutral_unknowns else {}
        if self.neutral_degrees:
            self.condition_arrays = self._add_neutral_degrees(self.condition_arrays)
        self.prior = np.array(base.prior)
        self.offsets = np.log(self.prior) if base.inference.from_prior else np.zeros(len(self.prior))
        self.has_baseline = bool(base.baseline)
        if self.has_baseline:
            self.offsets = np.reshape(base.baseline, self.prior.shape)
        self.initial_scores = self.offsets / base.inference.sharpness
        index_of = {condition: index for index, condition in enumerate(self.conditions)}
        self.terms = np.full((len(base.rules), max((len(r.conditions) for r in base.rules), default=1)), -1)
        self.labels = np.array([rule.label for rule in base.rules], np.int64)
        self.votes = np.zeros((len(base.rules), len(self.prior)))
        for terms, votes, rule in zip(self.terms, self.votes, base.rules, strict=True):
            terms[: len(rule.conditions)] = [index_of[condition] for condition in rule.conditions]
            votes[:] = rule.shares or np.arange(len(votes)) == rule.label
            votes *= rule.weight
        self.rule_grades = np.array([astuple(rule.grade) if rule.grade else UNDECIDED_GRADE for rule in base.rules])

    def _add_neutral_degrees(self, arrays: ConditionArrays) -> ConditionArrays:
        """Give a value of an unknown kind each condition's training mean. An unseen category becomes a special code."""
        kinds = list_unknown_kinds(self.columns, self.conditions)
        padding = (0, 0), (0, int(any(kind.category for kind in kinds) and not arrays.special_codes.size))
        codes = np.pad(arrays.special_codes, padding, constant_values=np.nan)
        code_degrees, missing_degrees = np.pad(arrays.code_degrees, padding), arrays.missing_degrees.copy()
        for index, (condition, column) in enumerate(zip(self.conditions, arrays.column_indices, strict=True)):
            if (degree := self.neutral_degrees.get(condition)) is not None and condition.word:
                if kinds[column].blank:
                    missing_degrees[index] = degree
                if kinds[column].category:
                    codes[index, 0], code_degrees[index, 0] = self.columns[column].other_code, degree
        return arrays._replace(missing_degrees=missing_degrees, special_codes=codes, code_degrees=code_degrees)

    @cached_property
    def prefix_tree(self) -> PrefixTree:
        return PrefixTree.from_terms(self.terms, self.inference.conjunction == "min")

    def iter_degree_blocks(
        self, values: np.ndarray, sparse: bool = False, min_rows: int = 64
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield row slices that fit in the CPU cache, each with its degrees [condition, row].

        Set `sparse` if the caller never holds the firing of all rules at once, which allows larger blocks.
        """
        step = max(SCORING_BLOCK_CELLS // max(len(self.conditions) + (0 if sparse else len(self.terms)), 1), min_rows)
        for start in range(0, values.shape[1], step):
            rows = slice(start, start + step)
            yield rows, self.condition_arrays.compute_degrees(np.ascontiguousarray(values[:, rows], np.float64))

    def compute_firing(self, degrees: np.ndarray) -> np.ndarray:
        return fire_rules(degrees, self.terms, self.inference.conjunction == "min")

    def compute_case_mask(self, degrees: np.ndarray) -> np.ndarray:
        """Return a mask [rule, row] of where every condition has a degree of at least 0.5."""
        return fire_rules(degrees, self.terms, True) >= MIN_CASE_DEGREE

    def compute_class_scores(self, degrees: np.ndarray) -> np.ndarray:
        use_min, use_max = self.inference.conjunction == "min", self.inference.combine == "max"
        if len(self.terms) >= PREFIX_TREE_MIN_RULES:
            return self.prefix_tree.compute_class_scores(degrees, self.votes, use_max)
        return combine_votes(degrees, self.terms, use_min, self.votes, use_max)

    def apply_link(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert `scores` [class, row] to probabilities [row, class] and the mask of covered rows."""
        sharpness, share = self.inference.sharpness, self.inference.link == "share"
        return scores_to_probabilities(scores, self.offsets, self.prior, sharpness, share, self.has_baseline)

    def compute_grades(self, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the grade [row, 3] of the strongest rule of each row's class, or `UNDECIDED_GRADE` if none fires."""
        grades = np.empty((len(labels), len(UNDECIDED_GRADE)))
        for rows, degrees in self.iter_degree_blocks(values):
            firing = self.compute_firing(degrees) * (self.labels[:, None] == labels[rows])
            best_grades = self.rule_grades[firing.argmax(axis=0)]
            grades[rows] = np.where(firing.any(axis=0)[:, None], best_grades, UNDECIDED_GRADE)
        return grades

    def compute_raw_scores(self, values: np.ndarray) -> np.ndarray:
        """Return scores [class, row] that include `initial_scores`. A regression model has one class."""
        raw = np.empty((len(self.initial_scores), values.shape[1]))
        for rows, degrees in self.iter_degree_blocks(values, sparse=True):
            raw[:, rows] = self.compute_class_scores(degrees) + self.initial_scores[:, None]
        return raw

    def predict_rates(self, values: np.ndarray) -> np.ndarray:
        """Predict each row's regression target per unit of exposure."""
        (raw,) = self.compute_raw_scores(values)
        return np.exp(raw) if self.inference.link == "log" else raw

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities, covered = np.empty((values.shape[1], len(self.prior))), np.empty(values.shape[1], bool)
        for rows, degrees in self.iter_degree_blocks(values, sparse=True):
            probabilities[rows], covered[rows] = self.apply_link(self.compute_class_scores(degrees))
        return probabilities, covered


def fire_rules(degrees: np.ndarray, terms: np.ndarray, use_min: bool) -> np.ndarray:
    """Return the firing [rule, row]. `terms` holds indices into `degrees` [condition, row], padded with -1."""
    firing = np.empty((len(terms), degrees.shape[1]))
    _write_firing(degrees, terms, use_min, firing)
    return firing


@kernel
def _write_firing(degrees: np.ndarray, terms: np.ndarray, use_min: bool, firing: np.ndarray) -> None:
    for rule in range(len(terms)):
        _fire_rule(degrees, terms[rule], use_min, firing[rule])


@kernel
def _fire_rule(degrees: np.ndarray, terms: np.ndarray, use_min: bool, out: np.ndarray) -> None:
    """Write the product, or the minimum, of the `degrees` [condition, row] of `terms` to `out` [row]."""
    for row in range(len(out)):
        out[row] = 1.0
    for term in terms:
        if term >= 0:
            degree = degrees[term]
            for row in range(len(out)):
                out[row] = min(out[row], degree[row]) if use_min else out[row] * degree[row]


def combine_votes(
    degrees: np.ndarray, terms: np.ndarray, use_min: bool, votes: np.ndarray, use_max: bool
) -> np.ndarray:
    """Return the sum, or with `use_max` the maximum, of firing times vote [class, row]."""
    scores = np.zeros((votes.shape[1], degrees.shape[1]))
    _accumulate_votes(degrees, terms, use_min, votes, use_max, np.empty(degrees.shape[1]), scores)
    return scores


@kernel
def _accumulate_votes(
    degrees: np.ndarray,
    terms: np.ndarray,
    use_min: bool,
    votes: np.ndarray,
    use_max: bool,
    fired: np.ndarray,
    scores: np.ndarray,
) -> None:
    for rule in range(len(votes)):
        _fire_rule(degrees, terms[rule], use_min, fired)
        for label in range(votes.shape[1]):
            vote, out = votes[rule, label], scores[label]
            if vote != 0:
                for row in range(len(out)):
                    out[row] = max(out[row], vote * fired[row]) if use_max else out[row] + vote * fired[row]


def scores_to_probabilities(
    scores: np.ndarray, offsets: np.ndarray, prior: np.ndarray, sharpness: float, share: bool, all_covered: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Convert `scores` [class, row] to probabilities [row, class] and the mask of covered rows.

    They are softmax(offsets + sharpness * scores), or with `share` the scores over their sum. Unless `all_covered`, a
    row whose scores are all zero is not covered, and gets the prior.
    """
    class_count, row_count = scores.shape
    numerators, scratch = scores, np.empty(row_count)
    if not share:
        numerators = np.empty((class_count, row_count))
        _write_softmax_numerators(
            scores, offsets, float(sharpness), scratch, np.zeros(row_count, np.uint64), numerators
        )
    probabilities, covered = np.empty((row_count, class_count)), np.empty(row_count, bool)
    _normalize_numerators(numerators, scores, prior, all_covered, scratch, probabilities, covered)
    return probabilities, covered


@kernel
def _write_softmax_numerators(
    scores: np.ndarray,
    offsets: np.ndarray,
    sharpness: float,
    maximum: np.ndarray,
    best: np.ndarray,
    numerators: np.ndarray,
) -> None:
    """Write exp(logit - maximum logit) [class, row]. The call to exp is skipped for the maximum, where it is 1."""
    classes, rows = scores.shape
    for row in range(rows):
        maximum[row] = -np.inf
    for label in range(classes):
        for row in range(rows):
            numerators[label, row] = logit = offsets[label] + sharpness * scores[label, row]
            best[row] = np.uint64(label) if logit > maximum[row] else best[row]
            maximum[row] = max(maximum[row], logit)
    for other in range(classes - 1):
        for row in range(rows):
            index = np.uint64(other) + np.uint64(np.uint64(other) >= best[row])
            numerators[index, row] = math.exp(numerators[index, row] - maximum[row])
    for row in range(rows):
        numerators[best[row], row] = 1.0


@kernel
def _normalize_numerators(
    numerators: np.ndarray,
    scores: np.ndarray,
    prior: np.ndarray,
    all_covered: bool,
    totals: np.ndarray,
    probabilities: np.ndarray,
    covered: np.ndarray,
) -> None:
    classes, rows = scores.shape
    for row in range(rows):
        totals[row], covered[row] = 0.0, all_covered
    for label in range(classes):
        for row in range(rows):
            totals[row] += numerators[label, row]
            covered[row] |= scores[label, row] != 0
    for label in range(classes):
        for row in range(rows):
            probabilities[row, label] = numerators[label, row] / totals[row] if covered[row] else prior[label]


def argmax_rows(probabilities: np.ndarray) -> np.ndarray:
    """Return the index of each row's first maximum. NumPy's argmax is slow on short rows."""
    labels = np.empty(len(probabilities), np.intp)
    _write_argmax(probabilities, labels)
    return labels


@kernel
def _write_argmax(probabilities: np.ndarray, labels: np.ndarray) -> None:
    for row in range(len(probabilities)):
        best, maximum = 0, probabilities[row, 0]
        for label in range(1, probabilities.shape[1]):
            best += (label - best) * (probabilities[row, label] > maximum)
            maximum = max(maximum, probabilities[row, label])
        labels[row] = best
