"""The rule base: rules, their words, and the inference settings."""

import math
from collections.abc import Sequence
from itertools import groupby, product
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Condition, Curve, Word

LossName = Literal["squared_error", "poisson", "gamma", "tweedie", "quantile"]
LOGARITHMIC_LOSSES = ("poisson", "gamma", "tweedie")
RuleKind = Literal["main_effect", "pair_table", "interaction"]
CATEGORIES_PER_LINE = 6
MAX_TABLE_COLUMNS = 8  # A wider pair table is printed in several parts.


class Grade(Struct, frozen=True, forbid_unknown_fields=True):
    """A Pythagorean fuzzy number (Liu et al.): the evidence for a rule's class, against it, and undecided."""

    membership: float
    non_membership: float
    hesitation: float


class Rule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """IF all `conditions` hold THEN vote for the class with index `label`, with `weight`.

    A tree's leaf distributes its vote over the classes by `shares`. `cases` counts the training rows on which every
    condition has a degree of at least 0.5, and `correct` those of them in the rule's class. `share` is the cases'
    weighted fraction of the table, and `rate` is the class's weighted fraction of the cases.

    In an additive model, `means` is the reference for contributions: the weighted training mean of the product of the
    degrees on each subset of the rule's columns, in the order of `coalitions.list_coalitions`.
    """

    conditions: tuple[Condition, ...]
    label: int
    weight: float
    shares: tuple[float, ...] = ()
    cases: int = 0
    correct: int = 0
    grade: Grade | None = None
    fixed: bool = False  # Whether an expert set the weight, so that fitting must leave it.
    pinned: bool = False  # Whether retraining must keep the rule.
    share: float | None = None
    rate: float | None = None
    means: tuple[float, ...] = ()
    kind: RuleKind = "interaction"  # In a scorecard, the part that it belongs to.
    error: float | None = None  # The standard error of `weight`, if that was estimated.

    @property
    def identity(self) -> tuple[frozenset[Condition], int]:
        return frozenset(self.conditions), self.label


class InferenceConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The operators that turn rules into predictions.

    A rule fires to the `conjunction` of its conditions' degrees. A class scores the `combine` of firing times vote.
    The link "softmax" takes the softmax of `sharpness` times the scores, plus the log of the prior if `from_prior`;
    "share" divides the scores by their sum. Where no rule fires, the probabilities are the prior, unless the rule base
    has a baseline. A numeric target has one score: the number itself ("identity"), or its logarithm ("log").
    """

    conjunction: Literal["product", "min"] = "product"
    combine: Literal["sum", "max"] = "sum"
    link: Literal["softmax", "share", "identity", "log"] = "softmax"
    sharpness: float = 1.0
    from_prior: bool = False


class RegressionTarget(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A regression model's target. Rules have label 0 and signed weights, and `prior` and `Rule.rate` are means."""

    loss: LossName
    quantile: float | None = None
    exposure: str | None = None  # The training column. Scores, `prior` and rates are then for one unit of it.
    unit: str = ""  # The target's unit symbol: "%" or a currency sign.
    unit_first: bool = False  # $5 rather than 5 $.
    power: float | None = None  # Of the Tweedie loss.
    offset: str | None = None  # The training column that is added to the score. `prior` and rates are for 0 of it.

    def __post_init__(self) -> None:
        if self.loss == "tweedie" and not 1 < (self.power or 0) < 2:
            raise ValueError(f"the Tweedie loss needs a power between 1 and 2, got {self.power}")

    @property
    def is_logarithmic(self) -> bool:
        return self.loss in LOGARITHMIC_LOSSES

    @property
    def variance_power(self) -> float:
        """The power of the mean to which the loss takes the target's variance to be proportional."""
        return {"poisson": 1.0, "gamma": 2.0, "tweedie": self.power or 0.0}.get(self.loss, 0.0)

    def apply_offsets(self, rates: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
        """Return `rates` with `offsets` added to their raw scores."""
        if offsets is None:
            return rates
        return rates * np.exp(offsets) if self.is_logarithmic else rates + offsets


class Line(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One word of a main effect, with the training rows on which it holds at least half.

    A value halfway between two words counts for the upper one. The line's effect is the weight of the rule of kind
    "main_effect" with its condition, or 0 if there is none.
    """

    condition: Condition | None  # None for the rows on which no other line holds, which is then the last line.
    cases: int = 0
    share: float = 0.0
    rates: tuple[float, ...] = ()  # Each class's share of the cases, or their mean target. Empty without cases.
    errors: tuple[float, ...] = ()  # By output: the standard error of an effect that was fitted to be 0.
    exposure: float | None = None  # The cases' total exposure, if the target has one.


class MainEffect(Struct, frozen=True, forbid_unknown_fields=True):
    """A column's words from low to high, or its groups of categories; then missing values and special codes."""

    column: str
    lines: tuple[Line, ...]
    reference: int  # The line that the others' effects are measured against.


class PairTable(Struct, frozen=True, forbid_unknown_fields=True):
    """A cell's effect is the weight of the rule of kind "pair_table" with its row's and its column's condition."""

    rows: tuple[Condition, ...]
    columns: tuple[Condition, ...]


class UnknownKinds(NamedTuple):
    """The kinds of value in one column that training never saw."""

    blank: bool
    category: bool  # Any unlisted category. In a pooled column, it is one of the rare ones that training saw.


class RuleBase(Struct, frozen=True, forbid_unknown_fields=True, tag="rules", tag_field="form"):
    rules: tuple[Rule, ...]
    words: dict[str, tuple[Word, ...]]  # By column, in their natural order.
    curve: Curve
    inference: InferenceConfig
    prior: tuple[float, ...]
    tree: bool = False  # Whether the rules are a tree's leaves, depth first, with conditions from the root down.
    baseline: tuple[float, ...] = ()  # Each class's fitted score where no rule fires. Every row is then covered.
    rows: int = 0  # The row count of the table on which `Rule.cases` was counted.
    weighted: bool = False  # Whether `prior` and the rules' shares and rates count rows by unequal weights.
    target: RegressionTarget | None = None  # None for classification.
    main_effects: tuple[MainEffect, ...] = ()  # Of a scorecard, the most important first.
    pair_tables: tuple[PairTable, ...] = ()
    neutral_unknowns: bool = False  # Whether a condition holds to its training mean on a value of an unknown kind.
    rarer_label: int | None = None  # Of two classes, the one with fewer training rows before `class_weight`.

    @property
    def is_additive(self) -> bool:
        """Whether each rule adds its weight times its firing to a raw score."""
        return self.target is not None or (self.inference.from_prior and self.inference.combine == "sum")

    @property
    def n_rules(self) -> int:
        return len(self.rules)

    @property
    def n_lines(self) -> int:
        """What a reader must read: words of main effects, rows of pair tables, and conditions of other rules."""

        def count_lines(condition: Condition | None) -> int:
            return count_word_lines(self.get_word(condition)) if condition and condition.word else 1

        premises = [rule.conditions for rule in self.rules if rule.kind == "interaction"]
        line_count = sum(count_lines(line.condition) for effect in self.main_effects for line in effect.lines)
        line_count += sum(count_table_lines(sum(map(count_lines, t.rows)), len(t.columns)) for t in self.pair_tables)
        return line_count + sum(count_lines(condition) for premise in set(premises) for condition in premise)

    @property
    def output_count(self) -> int:
        """Two classes have one output, the log-odds of the second, and so has a numeric target."""
        return len(self.prior) if len(self.prior) > 2 else 1

    def get_effect(self, rule: Rule) -> tuple[int, float]:
        """Return the output that an additive rule changes, and its signed effect on that output's raw score."""
        return (0, (2 * rule.label - 1) * rule.weight) if len(self.prior) == 2 else (rule.label, rule.weight)

    def set_effect(self, rule: Rule, output: int, effect: float) -> Rule:
        """Return `rule` with this effect. With two classes its weight is positive, and it votes for either class."""
        if len(self.prior) == 2:
            return replace(rule, label=int(effect > 0) if effect else rule.label, weight=abs(effect))
        return replace(rule, label=output, weight=effect)

    def get_baselines(self) -> list[float]:
        """Return each output's raw score where no rule fires."""
        scores = list(self.baseline or map(math.log, self.prior))
        return [scores[1] - scores[0]] if len(scores) == 2 else scores

    def set_baselines(self, scores: Sequence[float]) -> RuleBase:
        return replace(self, baseline=(0.0, *scores) if len(self.prior) == 2 else tuple(scores))

    def get_line_effects(self, effect: MainEffect) -> np.ndarray:
        """Return the effects of a column's lines, by [line, output]."""
        indices: dict[object, int] = {(line.condition,): index for index, line in enumerate(effect.lines)}
        effects = np.zeros((len(indices), self.output_count))
        for rule in self.rules:
            if rule.kind == "main_effect" and rule.conditions in indices:
                output, size = self.get_effect(rule)
                effects[indices[rule.conditions], output] += size
        return effects

    def get_line_errors(self, effect: MainEffect) -> np.ndarray:
        """Return the standard errors of a column's lines by [line, output], with NaN where none can be estimated."""
        indices: dict[object, int] = {(line.condition,): index for index, line in enumerate(effect.lines)}
        errors = np.array([line.errors or (0.0,) * self.output_count for line in effect.lines])
        for rule in self.rules:
            if rule.kind == "main_effect" and rule.conditions in indices:
                errors[indices[rule.conditions], self.get_effect(rule)[0]] = rule.error or 0.0
        is_estimable = np.array(
            [
                [bool(line.rates) and self.is_estimable(line.rates[output]) for output in range(self.output_count)]
                for line in effect.lines
            ]
        )
        errors[~(is_estimable & is_estimable[effect.reference]) & (self.get_line_effects(effect) != 0)] = np.nan
        return errors

    def is_estimable(self, rate: float) -> bool:
        """Check that rows with this `rate` bound an effect. Where all have one outcome, only the ridge does."""
        return (rate > 0 or not self.target.is_logarithmic) if self.target else 0 < rate < 1

    def drop_empty_tables(self) -> RuleBase:
        """Return the rule base without the main effects and pair tables that have no rule."""
        used = {(rule.kind, *(condition.column for condition in rule.conditions)) for rule in self.rules}
        main_effects = tuple(effect for effect in self.main_effects if ("main_effect", effect.column) in used)
        tables = tuple(t for t in self.pair_tables if ("pair_table", t.rows[0].column, t.columns[0].column) in used)
        return replace(self, main_effects=main_effects, pair_tables=tables)

    def validate_tables(self) -> None:
        """Raise ValueError unless the tables are well formed, and have a line or a cell for each rule of their kind."""
        premises: list[tuple[RuleKind, tuple[Condition | None, ...]]] = []
        for effect in self.main_effects:
            conditions = [line.condition for line in effect.lines]
            if effect.reference not in range(len(conditions)):
                raise ValueError(f"the main effect of {effect.column!r} has no reference line {effect.reference}")
            if None in conditions[:-1] or {c.column for c in conditions if c} != {effect.column}:
                raise ValueError(f"the main effect of {effect.column!r} has a line that is not about that column")
            for line in effect.lines:
                if len(line.rates) not in (0, len(self.prior)) or len(line.errors) not in (0, self.output_count):
                    raise ValueError(f"the main effect of {effect.column!r} has the wrong number of rates or errors")
            premises += [("main_effect", (condition,)) for condition in conditions if condition]
        for table in self.pair_tables:
            axes = [{condition.column for condition in axis} for axis in (table.rows, table.columns)]
            if any(len(names) != 1 for names in axes) or axes[0] == axes[1]:
                raise ValueError("a pair table needs one column for its rows and another for its columns")
            premises += [("pair_table", cell) for cell in product(table.rows, table.columns)]
        listed = set(premises)
        if len(listed) < len(premises) or len({e.column for e in self.main_effects}) < len(self.main_effects):
            raise ValueError("its tables repeat a column, a line or a cell")
        for number, rule in enumerate(self.rules, 1):
            if rule.kind != "interaction" and (rule.kind, rule.conditions) not in listed:
                raise ValueError(f"rule {number} has the kind {rule.kind!r}, but no table lists its conditions")
        words = {(column, word.name) for column, words in self.words.items() for word in words}
        for condition in self.list_conditions():
            if condition.word and (condition.column, condition.word) not in words:
                raise ValueError(f"the column {condition.column!r} has no word {condition.word!r}")

    def list_conditions(self) -> list[Condition]:
        """Return the distinct conditions of the rules and the tables, which include those without an effect."""
        lines = [line.condition for effect in self.main_effects for line in effect.lines if line.condition]
        axes = [condition for table in self.pair_tables for condition in (*table.rows, *table.columns)]
        return list(dict.fromkeys([*list_unique_conditions(self.rules), *lines, *axes]))

    @property
    def n_conditions(self) -> int:
        return sum(map(self.count_conditions, self.rules))

    def count_conditions(self, rule: Rule) -> int:
        """Count the conditions of `rule`. A set of k categories counts as k conditions."""
        words = (self.get_word(condition) if condition.word else Word("") for condition in rule.conditions)
        return sum(len(word.categories) + word.others or 1 for word in words)

    @property
    def used_columns(self) -> set[str]:
        return {condition.column for rule in self.rules for condition in rule.conditions}

    def get_word(self, condition: Condition) -> Word:
        return next(word for word in self.words[condition.column] if word.name == condition.word)

    def get_effective_word(self, condition: Condition) -> Word:
        """Return the condition's word, without the slope that "is at least" or "is at most" removes."""
        overrides = {"is at least": {"falls": None}, "is at most": {"rises": None}}.get(condition.relation, {})
        return replace(self.get_word(condition), **overrides)


def list_unique_conditions(rules: Sequence[Rule]) -> list[Condition]:
    return list(dict.fromkeys(condition for rule in rules for condition in rule.conditions))


def list_unknown_kinds(columns: Sequence[Column], conditions: Sequence[Condition]) -> list[UnknownKinds]:
    """Return each column's unknown kinds. A blank is known if one of `conditions`, such as a user's, tests for it."""
    tested = {condition.column for condition in conditions if not condition.word}
    return [UnknownKinds(not (c.blanks or c.name in tested), bool(c.categories) and not c.pooled) for c in columns]


def compute_mean_degrees(rules: Sequence[Rule]) -> dict[Condition, float]:
    """Return each condition's training mean, from `Rule.means`, which begins with one mean for each sorted column.

    Conditions that occur only together, on one column of a rule, get equal factors of their product's mean.
    """
    exact: dict[Condition, float] = {}
    factors: dict[Condition, float] = {}
    for rule in rules:
        groups = (list(group) for _, group in groupby(sorted(rule.conditions), lambda condition: condition.column))
        for group, mean in zip(groups, rule.means, strict=False):
            (exact if len(group) == 1 else factors).update(dict.fromkeys(group, mean ** (1 / len(group))))
    return factors | exact


def count_set_lines(category_count: int) -> int:
    return max(-(-category_count // CATEGORIES_PER_LINE), 1)


def count_word_lines(word: Word) -> int:
    """A set that takes in unlisted categories is printed as "any other value", on one line."""
    return 1 if word.others else count_set_lines(len(word.categories))


def count_table_lines(row_lines: int, column_count: int) -> int:
    return row_lines * -(-column_count // MAX_TABLE_COLUMNS)
