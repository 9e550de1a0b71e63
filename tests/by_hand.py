"""Models with explicitly specified rules, so that a test does not depend on what a learner selects."""

import math

from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Word
from fuzzy_core.fuzzy_sets.parser import parse_condition
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import InferenceConfig, RegressionTarget, Rule, RuleBase

LOAN_COLUMNS = (
    Column("late", "number", 0, 9, whole=True),
    Column("age", "number", 18, 90, whole=True, blanks=True),
    Column("score", "number", 300, 850, codes=(-8.0, -7.0)),
    Column("purpose", "category", categories=("business", "car", "study", "tv, radio"), pooled=True),
    Column("grade", "category", categories=("A", "B", "C", "D", "E"), levels=("A", "B", "C", "D", "E")),
)
AGE_WORDS = (
    Word("extremely low", falls=(19, 21)),
    Word("very low", falls=(22, 26)),
    Word("low", falls=(27, 35)),
    Word("slightly low", falls=(35, 40)),
    Word("medium", (30, 38), (44, 50)),
    Word("slightly high", rises=(42, 48)),
    Word("high", rises=(50, 58)),
    Word("very high", rises=(60, 70)),
    Word("extremely high", rises=(72, 80)),
)


def make_classification_model(
    *rules, prior=(0.08, 0.92), baseline=(0.03, 0.97), classes=("default", "repaid"), columns=LOAN_COLUMNS
):
    """Build a classifier. Each rule is (conditions, class index, odds factor), optionally followed by share, rate."""
    columns_by_name = {column.name: column for column in columns}
    words = {name: AGE_WORDS if name == "age" else () for name in columns_by_name}
    built_rules = []
    for condition_specs, label, factor, *statistics in rules:
        conditions = []
        for spec in condition_specs:
            condition, word = parse_condition(spec, columns_by_name[spec[0]], words[spec[0]])
            words[spec[0]] += (word,) if word else ()
            conditions.append(condition)
        share, rate = statistics or (0.1, 0.5)
        rule = Rule(tuple(conditions), label, math.log(factor), share=share, rate=rate)
        built_rules.append(replace(rule, cases=round(share * 1000), correct=round(share * rate * 1000)))
    scores = tuple(map(math.log, baseline))
    rule_base = RuleBase(
        tuple(built_rules), words, "linear", InferenceConfig(from_prior=True), prior, baseline=scores, rows=1000
    )
    return Model("hedge", {"pinned": None, "words": None, "language": "en"}, "status", classes, columns, rule_base)


def make_regression_model(*rules, loss="squared_error", baseline=200_000.0, mean=250_000.0, **target):
    """Build a regressor. Each rule is (conditions, weight, mean). A log link takes baseline and weights as logs."""
    model = make_classification_model(*((condition_specs, 0, 1) for condition_specs, _, _ in rules))
    built_rules = (
        replace(rule, weight=weight, rate=rate, correct=0)
        for rule, (_, weight, rate) in zip(model.predictor.rules, rules, strict=True)
    )
    regression_target = RegressionTarget(loss, **target)
    inference = InferenceConfig(link="log" if regression_target.is_logarithmic else "identity")
    rule_base = replace(
        model.predictor,
        rules=tuple(built_rules),
        prior=(mean,),
        baseline=(baseline,),
        inference=inference,
        target=regression_target,
    )
    return replace(model, learner="hedge_regressor", target="price", classes=(), predictor=rule_base)


def make_loan_model():
    return make_classification_model(
        ([["late", "is at least", 2]], 0, 6.1, 0.04, 0.41),
        ([["age", "is", "low"], ["purpose", "is", ["study", "business"]]], 0, 3.4, 0.09, 0.24),
        ([["grade", "is at most", "B"], ["score", "is not", -7]], 1, 2.2, 0.15, 0.97),
    )
