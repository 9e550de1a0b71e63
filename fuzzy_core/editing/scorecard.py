"""Keep a scorecard's main effects and pair tables consistent with its edited rules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.learners.hedge.constraints import list_custom_lines
from fuzzy_core.model.rule_base import Line, MainEffect, Rule, RuleBase, RuleKind

TableKey = tuple[RuleKind, tuple[str, ...]]  # The kind and the columns of a main effect or a pair table.
TablePremises = dict[frozenset[Condition], tuple[RuleKind, tuple[Condition, ...]]]


def get_table_key(rule: Rule) -> TableKey:
    return rule.kind, tuple(condition.column for condition in rule.conditions)


def index_table_premises(base: RuleBase) -> TablePremises:
    """Map each line and cell that can have a rule to its kind and its ordered conditions. A reference line cannot."""
    premises: TablePremises = {}
    for effect in base.main_effects:
        for index, line in enumerate(effect.lines):
            if line.condition and index != effect.reference:
                premises[frozenset([line.condition])] = "main_effect", (line.condition,)
    for table in base.pair_tables:
        premises |= {frozenset(cell): ("pair_table", cell) for cell in product(table.rows, table.columns)}
    return premises


def find_edited_tables(original: RuleBase, edited: RuleBase) -> frozenset[TableKey]:
    """Return the tables in which a rule was added, deleted or given a weight."""
    before, after = (
        {(get_table_key(rule), rule.identity, rule.weight) for rule in base.rules if rule.kind != "interaction"}
        for base in (original, edited)
    )
    return frozenset(key for key, *_ in before ^ after)


def clear_deleted_errors(original: RuleBase, edited: RuleBase) -> RuleBase:
    """Remove the standard errors of the lines whose rule was deleted, since their effect of 0 is not an estimate."""
    before, after = ({r.conditions for r in base.rules if r.kind == "main_effect"} for base in (original, edited))
    deleted: set[object] = set(before - after)

    def clear_lines(effect: MainEffect) -> MainEffect:
        lines = (replace(line, errors=()) if (line.condition,) in deleted else line for line in effect.lines)
        return replace(effect, lines=tuple(lines))

    return replace(edited, main_effects=tuple(map(clear_lines, edited.main_effects)))


def replace_main_effect(base: RuleBase, column: Column, custom_words: Sequence[Word]) -> RuleBase:
    """Give the main effect of `column` one unweighted line for each of `custom_words`, in place of the learned lines.

    A pinned line that is not among them stays as a separate rule.
    """
    if all(effect.column != column.name for effect in base.main_effects):
        return base
    lines, reference = list_custom_lines(column, custom_words)
    conditions: list[Condition | None] = [condition for condition, _ in lines]
    conditions += [None] * (reference == len(lines))
    effect = MainEffect(column.name, tuple(map(Line, conditions)), reference)
    premises = [(condition,) for index, (condition, _) in enumerate(lines) if index != reference]
    line_rules = {
        (premise, output): base.set_effect(Rule(premise, 0, 0.0, kind="main_effect"), output, 0.0)
        for premise, output in product(premises, range(base.output_count))
    }
    others = []
    for rule in base.rules:
        if rule.conditions in premises and rule.pinned:
            line_rules[rule.conditions, base.get_effect(rule)[0]] = replace(rule, kind="main_effect", error=None)
        elif get_table_key(rule) == ("main_effect", (column.name,)):
            others += [replace(rule, kind="interaction")] * rule.pinned
        elif rule.conditions not in premises:
            others.append(rule)
    words = {word.name: word for word in (*base.words[column.name], *(word for _, word in lines if word.name))}
    return replace(
        base,
        rules=(*line_rules.values(), *others),
        words=base.words | {column.name: tuple(words.values())},
        main_effects=tuple(effect if old.column == column.name else old for old in base.main_effects),
    )


def group_fitted_rules(base: RuleBase) -> dict[tuple[TableKey, int], list[int]]:
    """Return the indices of the rules whose weights a fit estimated, by table and output."""
    groups = defaultdict(list)
    for index, rule in enumerate(base.rules):
        if rule.kind != "interaction" and rule.weight and rule.error is not None and not rule.fixed:
            groups[get_table_key(rule), base.get_effect(rule)[0]].append(index)
    return groups


def build_proportional_ties(base: RuleBase, groups: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the contrasts by [tie, rule] that keep the effects within each of `groups` in their present ratios.

    A table has more rules than the search found evidence for: equal words, straight slopes and blocks of cells.
    Refitting only its scale preserves those, where free weights would add noise.
    """
    effects = np.array([base.get_effect(rule)[1] for rule in base.rules])
    ties = []
    for group in groups:
        largest = max(group, key=lambda index: abs(effects[index]))
        for index in sorted(set(group) - {largest}):
            ties.append(np.zeros(base.n_rules))
            ties[-1][[index, largest]] = 1, -effects[index] / effects[largest]
    return np.array(ties).reshape(len(ties), base.n_rules)


def is_partition(effect: MainEffect) -> bool:
    """Check that every ordinary value has a line, so that neighboring lines determine the direction of the effect."""
    return effect.lines[-1].condition is not None


def check_monotone_tables(base: RuleBase, monotone: Mapping[str, int], tables: frozenset[TableKey]) -> None:
    """Raise InputError if one of `tables` runs against the direction (1 or -1) that `monotone` has for a column."""
    effects = {(rule.kind, rule.conditions): base.get_effect(rule)[1] for rule in base.rules}

    def check_axis(kind: RuleKind, premises: Sequence[tuple[Condition, ...]], axis: int) -> None:
        name = premises[0][axis].column
        if name not in monotone or (kind, tuple(condition.column for condition in premises[0])) not in tables:
            return
        words = [base.get_word(premise[axis]) if premise[axis].word else Word("") for premise in premises]
        ordered = [p for p, word in zip(premises, words, strict=True) if word.rises or word.falls or word.categories]
        steps = monotone[name] * np.diff([effects.get((kind, premise), 0.0) for premise in ordered])
        for index in np.flatnonzero(steps < 0)[:1]:
            first, second = (" and ".join(map(Condition.to_text, p)) for p in ordered[index : index + 2])
            raise InputError(
                f"The step from {first!r} to {second!r} breaks the guarantee that the model is monotone in {name!r}. "
                "Change a `weight:`, or restore the deleted rule."
            )

    for effect in filter(is_partition, base.main_effects):
        check_axis("main_effect", [(line.condition,) for line in effect.lines if line.condition], 0)
    for table in base.pair_tables:
        for column in table.columns:
            check_axis("pair_table", [(row, column) for row in table.rows], 0)
        for row in table.rows:
            check_axis("pair_table", [(row, column) for column in table.columns], 1)
