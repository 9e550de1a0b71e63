"""Lay out a tree as an indented outline, with each branch's row count and class distribution."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fuzzy_core.export.formatter import ModelFormatter, build_clause
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase
from fuzzy_core.plots.chart import (
    CHART_WIDTH,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    Annotation,
    Chart,
    ChartAxis,
    Line,
    Mark,
    Scatter,
    compute_row_centers,
    create_class_bar,
    create_class_legend,
    get_class_color,
    wrap_label,
)

MAX_TREE_LINES = 52  # One printed page.
TREE_LINE_HEIGHT, TREE_INDENT = 19, 18
PREDICTION_X, CLASS_BAR_X_RANGE, CASE_COUNT_X = 360, (500, 610), 690  # Pixels from the left.


class _Branch(NamedTuple):
    depth: int
    parent_line: int
    leaves: list[Rule]
    is_terminal: bool  # A leaf, or a collapsed subtree.


class TreeLine(NamedTuple):
    depth: int
    parent_line: int
    text: str
    definition: str  # The condition in its column's units.
    label: int | None  # The predicted class of a leaf.
    prediction_text: str  # Empty for an internal node.
    class_shares: np.ndarray
    cases_text: str


class TreeOutline(NamedTuple):
    title: str
    lines: list[TreeLine]


def build_tree_outline(model: Model) -> TreeOutline | None:
    """Return the outline, truncated at a depth that fits `MAX_TREE_LINES`, or None if the model is not a tree.

    A leaf that no training row reaches is omitted.
    """
    base = model.predictor
    if not (isinstance(base, RuleBase) and base.tree):
        return None
    leaf_rows = model.reference.leaf_rows if model.reference else ()
    leaves = [leaf for leaf, count in zip(base.rules, leaf_rows, strict=False) if count] or base.rules
    max_depth = depth = max(len(rule.conditions) for rule in leaves)
    while len(branches := list(_iter_branches(leaves, 0, 0, 0, depth))) > MAX_TREE_LINES and depth > 1:
        depth -= 1
    formatter = ModelFormatter(model)
    row_counts = _count_branch_rows(model, base, branches)
    lines = [_build_tree_line(branch, count, formatter) for branch, count in zip(branches, row_counts, strict=True)]
    title = formatter.format_message("The tree" if depth == max_depth else "tree levels", shown=depth, count=max_depth)
    return TreeOutline(title, lines)


def _count_branch_rows(model: Model, base: RuleBase, branches: Sequence[_Branch]) -> list[int | None]:
    """Return the number of training rows under each branch, or None where it is unknown.

    Without `leaf_rows`, the leaves' case counts are used, unless they overlap and count a row twice.
    """
    leaf_rows = model.reference.leaf_rows if model.reference else ()
    if len(leaf_rows) != base.n_rules:
        leaf_rows = tuple(leaf.cases for leaf in base.rules)
        if sum(leaf_rows) != base.rows:
            return [base.rows or None, *[None] * (len(branches) - 1)]
    rows_by_leaf = {leaf.conditions: count for leaf, count in zip(base.rules, leaf_rows, strict=True)}
    return [sum(rows_by_leaf[leaf.conditions] for leaf in branch.leaves) for branch in branches]


def build_tree_charts(model: Model) -> list[Chart]:
    outline = build_tree_outline(model)
    if outline is None:
        return []
    lines = list(map(_wrap_tree_line, outline.lines))
    tallest = [max(line.text, line.prediction_text, key=lambda text: text.count("\n")) for line in lines]
    centers, height = compute_row_centers(tallest, TREE_LINE_HEIGHT)
    marks: list[Mark] = []
    bottom = 0.0
    for line, center in zip(lines, centers, strict=True):
        bottom = 2 * center - bottom
        marks += _build_tree_marks(line, center, bottom, centers[line.parent_line])
    x = ChartAxis(-4, CASE_COUNT_X)
    y = ChartAxis(height, 0)
    legend = create_class_legend(ModelFormatter(model).class_names)
    return [Chart(outline.title, x, y, marks, height, 2 * CHART_WIDTH, legend)]


def _iter_branches(leaves: Sequence[Rule], depth: int, line: int, parent: int, max_depth: int) -> Iterator[_Branch]:
    is_terminal = depth == max_depth or len(leaves[0].conditions) == depth
    yield _Branch(depth, parent, list(leaves), is_terminal)
    next_line = line + 1
    for _, subtree in () if is_terminal else groupby(leaves, lambda leaf: leaf.conditions[depth]):
        for branch in _iter_branches(list(subtree), depth + 1, next_line, line, max_depth):
            next_line += 1
            yield branch


def _build_tree_line(branch: _Branch, row_count: int | None, formatter: ModelFormatter) -> TreeLine:
    depth, parent, leaves, is_terminal = branch
    translate, prediction = formatter.format_message, ""
    clause = build_clause(leaves[0].conditions[depth - 1], formatter) if depth else None
    text, definition = (formatter.format_clause(clause), clause.definition) if clause else (translate("All rows"), "")
    label = formatter.get_decided_label(leaves[0]) if is_terminal and len(leaves) == 1 else None
    if label is not None:
        prediction = "→ " + formatter.format_class(label)
    elif is_terminal:
        prediction = translate("leaves", count=formatter.format_number(len(leaves)))
    sizes = np.maximum([leaf.cases if leaf.share is None else leaf.share for leaf in leaves], 1e-9)
    classes = np.arange(len(formatter.model.classes))
    class_weights = sizes @ np.array([leaf.shares or classes == leaf.label for leaf in leaves], float)
    cases_text = (
        ""
        if row_count is None
        else translate("one row" if row_count == 1 else "row count", count=formatter.format_number(row_count))
    )
    return TreeLine(depth, parent, text, definition, label, prediction, class_weights / class_weights.sum(), cases_text)


def _wrap_tree_line(line: TreeLine) -> TreeLine:
    text = f"{line.text} ({line.definition})" if line.definition else line.text
    width = max((PREDICTION_X - TREE_INDENT * line.depth) // 7, 10)
    return line._replace(text=wrap_label(text, width), prediction_text=wrap_label(line.prediction_text, 20))


def _build_tree_marks(line: TreeLine, y: float, bottom: float, parent_y: float) -> Iterator[Mark]:
    x = TREE_INDENT * line.depth
    if line.prediction_text:
        yield Line([x, CASE_COUNT_X], [bottom, bottom], GRID_COLOR, 0.5)
        yield Annotation(PREDICTION_X, y, line.prediction_text, MUTED_COLOR if line.label is None else TEXT_COLOR)
    if line.depth:
        yield Line([x - TREE_INDENT, x - TREE_INDENT, x], [parent_y, y, y], MUTED_COLOR, 0.75)
    yield Annotation(x + 8, y, line.text)
    marker = (MUTED_COLOR, 2.5) if line.label is None else (get_class_color(line.label), 4)
    yield Scatter([x], [y], *marker)
    yield from create_class_bar(line.class_shares, *CLASS_BAR_X_RANGE, y, 12 if line.prediction_text else 4)
    yield Annotation(CASE_COUNT_X, y, line.cases_text, TEXT_COLOR if line.prediction_text else MUTED_COLOR, "right")
