"""The `rough_tree` and `pythagorean_tree` learners."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace as replace_struct

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.messages import WarningMessage, format_quoted_list
from fuzzy_core.dataset.source import Rows
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.estimators.classifier import RuleClassifier
from fuzzy_core.fuzzy_sets.membership import Word
from fuzzy_core.fuzzy_sets.partitions import MAX_UNIFORM_WORDS
from fuzzy_core.learners.common.base import Learned, PositiveInt, UnitFloat
from fuzzy_core.learners.trees.grower import Branches, GrowthLimits, SplitCriterion, TreeGrower, TreeNode, prune_tree
from fuzzy_core.learners.trees.hierarchy import Hierarchy, find_unlisted_categories, generalize_column, read_hierarchies
from fuzzy_core.learners.trees.split_criteria import PythagoreanEntropy, RoughDependency, compute_grades
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.rule_base import Grade, InferenceConfig, Rule, RuleBase
from fuzzy_core.model.rule_counts import add_case_counts

MAX_TREE_COLUMNS = 64
DEFAULT_MAX_LEAVES = 48
LEAVES_PER_CLASS = 6
# The weight of the parent's class distribution in a node's smoothed distribution, in rows.
PARENT_PRIOR_ROWS = 1.0
MAX_FREQUENCY_WEIGHT = 10**9
SHARE_DECIMALS = 4
INFERENCE_BY_NAME = {
    "sum": InferenceConfig("product", "sum", "share"),
    "strongest": InferenceConfig("min", "max", "share"),
}

# Takes a leaf's rule, the weight sums by [class, child] of its parent's split, and its child index.
LeafRuleTransform = Callable[[Rule, np.ndarray, int], Rule]

GRADE_DECIMALS = 4


@dataclass(kw_only=True, repr=False, eq=False)
class TreeSettings:
    """The settings of both trees.

    Parameters
    ----------
    terms : int, default=3
        Words for each numeric column, from 2 to 9. They peak at k-means centres.
    max_conditions : int, default=5
        The maximum depth.
    max_rules : int, default=None
        The maximum number of leaves. By default 48, or 6 for each class if that is more.
    leaf_cost : float, default=1.0
        The log-likelihood that a leaf must add to be kept.
    gain_share : float, default=0.8
        The criterion chooses among the columns with this share of the best information gain.
    inference : {"sum", "strongest"}, default="sum"
        Whether every leaf votes its mix of classes, or the strongest decides.
    """

    terms: Annotated[int, Meta(ge=2, le=MAX_UNIFORM_WORDS)] = 3
    max_conditions: PositiveInt = 5
    max_rules: PositiveInt | None = None
    leaf_cost: Annotated[float, Meta(ge=0)] = 1.0
    gain_share: UnitFloat = 0.8
    inference: Literal["sum", "strongest"] = "sum"


def fit_tree(
    data: Dataset,
    settings: TreeSettings,
    criterion: SplitCriterion[Any],
    callback: TrainingCallback,
    concepts: Mapping[str, tuple[Word, ...]],
    transform_rule: LeafRuleTransform | None = None,
) -> Learned:
    data = data.select_features(MAX_TREE_COLUMNS)
    binned = replace(data.bin_features(), row_count=_count_effective_rows(data))
    max_leaves = settings.max_rules or max(DEFAULT_MAX_LEAVES, LEAVES_PER_CLASS * len(data.classes))
    # A column with more categories than `max_leaves` can still be split on whether it is missing.
    high_cardinality = [
        c.name for c in data.features if c.blanks and len(c.categories) >= max_leaves and c.name not in concepts
    ]
    fixed_words = {**dict.fromkeys(high_cardinality, ()), **concepts}
    branches = Branches.from_binning(binned.binning, max(min(settings.terms, max_leaves), 2), fixed_words)
    limits = GrowthLimits(settings.max_conditions, max_leaves, settings.leaf_cost, settings.gain_share)
    root = TreeGrower(binned, branches, criterion, limits).grow_tree(callback)
    pruned_count = prune_tree(root, settings.leaf_cost, max_leaves)
    rules = []
    for leaf, shares, weight_sums, child in _iter_leaves(root, np.array(data.prior), root.weight_sums[:, None], 0):
        premise = tuple(branches.conditions[term] for term in leaf.path)
        rounded = np.maximum(shares.round(SHARE_DECIMALS), 10.0**-SHARE_DECIMALS).tolist()
        rule = Rule(premise, int(np.argmax(rounded)), 1.0, tuple(rounded) if settings.inference == "sum" else ())
        rules.append(transform_rule(rule, weight_sums, child) if transform_rule else rule)
    used = {condition.column for rule in rules for condition in rule.conditions}
    words = {column: column_words for column, column_words in branches.words.items() if column in used}
    base = RuleBase(tuple(rules), words, "linear", INFERENCE_BY_NAME[settings.inference], data.prior, tree=True)
    warnings = list(_iter_tree_warnings(base, branches, max_leaves, high_cardinality, pruned_count))
    return Learned(add_case_counts([base], data)[0], notices=warnings)


def _count_effective_rows(data: Dataset) -> int:
    """Return the sample size: the weight sum if all weights are integers (frequencies), otherwise the row count."""
    weight_sum, fractional_count = data.shards.total(_sum_frequency_weights)
    return data.row_count if fractional_count else weight_sum


def _sum_frequency_weights(rows: Rows) -> tuple[int, int]:
    if rows.row_weights is None:
        return len(rows), 0
    counts = np.minimum(rows.row_weights, MAX_FREQUENCY_WEIGHT).astype(np.int64)
    return int(counts.sum()), int(np.count_nonzero(counts != rows.row_weights))


def _iter_tree_warnings(
    base: RuleBase, branches: Branches, max_leaves: int, high_cardinality: list[str], pruned_count: int
) -> Iterator[str]:
    counts = zip(branches.words, np.diff(branches.starts), strict=True)
    if too_wide := [column for column, count in counts if count > max_leaves]:
        text = (
            f"No split can use {format_quoted_list(too_wide)}: it would make more than {max_leaves} leaves (max_rules)."
        )
        yield WarningMessage.from_text("wide_split", text, columns=too_wide, limit=max_leaves)
    if high_cardinality:
        names = format_quoted_list(high_cardinality)
        text = f"Splits on {names} only ask if it is filled, as a tree has at most {max_leaves} leaves (max_rules)."
        yield WarningMessage.from_text("presence", text, columns=high_cardinality)
    if pruned_count:
        text = (
            f"The tree reached its limit of {max_leaves} leaves (max_rules), "
            f"and lost {pruned_count:,} that paid their cost."
        )
        yield WarningMessage.from_text("rule_limit", text, limit=max_leaves)
    if base.n_rules == 1:
        text = "The tree has no split, so it gives every row the same class. A lower leaf_cost keeps weaker splits."
        yield WarningMessage.from_text("no_split", text)


def _iter_leaves(
    node: TreeNode, parent_shares: np.ndarray, split_weights: np.ndarray, child: int
) -> Iterator[tuple[TreeNode, np.ndarray, np.ndarray, int]]:
    """Yield each leaf with its smoothed class shares, the weight sums of its parent's split, and its child index."""
    class_rows = node.rows * node.weight_sums / max(node.weight_sums.sum(), 1)
    shares = (class_rows + PARENT_PRIOR_ROWS * parent_shares) / (node.rows + PARENT_PRIOR_ROWS)
    if not node.children:
        yield node, shares, split_weights, child
    weight_sums = np.array([subtree.weight_sums for subtree in node.children]).T
    for index, subtree in enumerate(node.children):
        yield from _iter_leaves(subtree, shares, weight_sums, index)


@dataclass(kw_only=True, repr=False, eq=False)
class RoughTreeSettings(TreeSettings):
    """The settings of `rough_tree`.

    Parameters
    ----------
    hierarchies : str or dict, default=None
        Concepts that group a column's values: a YAML file, or the mapping that it would hold.
    max_concepts : int, default=12
        A column that cannot be lifted to this many concepts is dropped.
    truth_level : float, default=0.99
        A node is a leaf once one class has this share of it.
    """

    hierarchies: str | dict[str, Any] | None = None
    max_concepts: Annotated[int, Meta(ge=2)] = 12
    truth_level: UnitFloat = 0.99


def fit_rough_tree(
    data: Dataset, settings: RoughTreeSettings, hierarchies: dict[str, Hierarchy], callback: TrainingCallback
) -> Learned:
    names = [column.name for column in data.summary.columns]
    for name in hierarchies:
        if name not in names:
            suggestion = format_suggestion(name, names)
            raise InputError(f"The hierarchies name {name!r}, which is not an input column.{suggestion}")
    max_concepts = settings.max_concepts
    hierarchical = [column for column in data.features if hierarchies.get(column.name)]
    concepts = {
        c.name: generalize_column(c, hierarchies[c.name], max_concepts, data.summary.hints) for c in hierarchical
    }
    high_cardinality = [column for column in data.features if _count_branches(column, concepts) > max_concepts]
    presence = [column.name for column in high_cardinality if column.blanks and not column.is_numeric]
    dropped = [column.name for column in high_cardinality if column.name not in presence]
    features = tuple(column for column in data.features if column.name not in dropped)
    concepts |= dict.fromkeys(presence, ())
    criterion = RoughDependency(settings.truth_level)
    learned = fit_tree(replace(data, features=features or data.features), settings, criterion, callback, concepts)
    warnings = [
        *_iter_unlisted_warnings(hierarchical, hierarchies, learned.predictor.used_columns),
        *_iter_concept_limit_warnings(dropped, presence, bool(features), max_concepts),
    ]
    return replace(learned, notices=[*warnings, *learned.notices])


def _count_branches(column: Column, concepts: Mapping[str, Sequence[Word]]) -> int:
    return len(concepts[column.name]) if column.name in concepts else len(column.categories) + column.pooled


def _iter_unlisted_warnings(
    columns: Sequence[Column], hierarchies: dict[str, Hierarchy], used: set[str]
) -> Iterator[str]:
    for column in columns:
        if unlisted := find_unlisted_categories(column, hierarchies[column.name]):
            values = format_quoted_list(unlisted) if column.name in used else f"{len(unlisted)} of its values"
            text = f"The hierarchy of {column.name!r} has no place for {values}."
            yield WarningMessage.from_text("unplaced", text, column=column.name, count=len(unlisted))


def _iter_concept_limit_warnings(
    dropped: list[str], presence: list[str], has_features: bool, max_concepts: int
) -> Iterator[str]:
    reason = (
        f"more than {max_concepts} values are left. Group them in a hierarchy (hierarchies), or raise max_concepts."
    )
    if not has_features:
        text = f"No column generalises to {max_concepts} concepts (max_concepts), so all are kept."
        yield WarningMessage.from_text("no_concepts", text, limit=max_concepts)
    elif dropped:
        text = f"Dropped {format_quoted_list(dropped)}: {reason}"
        yield WarningMessage.from_text("dropped", text, columns=dropped, limit=max_concepts)
    if presence:
        text = f"Splits on {format_quoted_list(presence)} only ask if it is filled: {reason}"
        yield WarningMessage.from_text("presence", text, columns=presence)


@dataclass(kw_only=True, repr=False, eq=False)
class PythagoreanTreeSettings(TreeSettings):
    """The settings of `pythagorean_tree`.

    Parameters
    ----------
    fuzziness_weight : float, default=0.5
        The entropy's weight on fuzziness; hesitation has the rest.
    leaf_membership : float, default=0.96
        A node is a leaf once its membership in a class passes this.
    leaf_labels : {"mass", "grades"}, default="mass"
        Whether a leaf's class is its commonest, or the one with the best grade.
    gain_share : float, default=0.0
        The criterion chooses among the columns with this share of the best information gain. The entropy does well
        among all.
    """

    gain_share: UnitFloat = 0.0
    fuzziness_weight: UnitFloat = 0.5
    leaf_membership: UnitFloat = 0.96
    leaf_labels: Literal["mass", "grades"] = "mass"


def fit_pythagorean_tree(data: Dataset, settings: PythagoreanTreeSettings, callback: TrainingCallback) -> Learned:
    def add_grade(rule: Rule, weight_sums: np.ndarray, child: int) -> Rule:
        by_class = compute_grades(weight_sums)[:, :, child].round(GRADE_DECIMALS)
        if settings.leaf_labels == "grades":
            margins = by_class[0] - by_class[1]
            label = rule.label if margins[rule.label] == margins.max() else int(margins.argmax())
            rule = replace_struct(rule, label=label, shares=())
        return replace_struct(rule, grade=Grade(*by_class[:, rule.label].tolist()))

    criterion = PythagoreanEntropy(settings.fuzziness_weight, settings.leaf_membership)
    return fit_tree(data, settings, criterion, callback, {}, add_grade)


@dataclass(kw_only=True, repr=False, eq=False)
class FuzzyRoughTreeClassifier(RoughTreeSettings, RuleClassifier):
    """Wu: a fuzzy tree over concept hierarchies and k-means terms, split by fuzzy-rough dependency."""

    learner = "rough_tree"

    def check_settings(self) -> dict[str, Any]:
        """Validate the settings, and replace a `hierarchies` path with its contents, so that no path is saved."""
        settings = super().check_settings()
        return settings | {"hierarchies": read_hierarchies(settings["hierarchies"]) or None}

    def _learn(self, data: Dataset, callback: TrainingCallback) -> Learned:
        return fit_rough_tree(data, self, self.check_settings()["hierarchies"] or {}, callback)


@dataclass(kw_only=True, repr=False, eq=False)
class PythagoreanTreeClassifier(PythagoreanTreeSettings, RuleClassifier):
    """Liu et al.: a fuzzy tree split by weighted Pythagorean fuzzy entropy."""

    learner = "pythagorean_tree"

    def _learn(self, data: Dataset, callback: TrainingCallback) -> Learned:
        return fit_pythagorean_tree(data, self, callback)

    def predict_grades(self, X: Any) -> np.ndarray:
        """Return each row's membership, non-membership and hesitation, from its predicted class's strongest rule."""
        values = self._encode_input(X)
        scorer = self.model_.scorer
        assert isinstance(scorer, RuleScorer)
        return scorer.compute_grades(values, self.model_.choose_labels(scorer(values)[0]))
