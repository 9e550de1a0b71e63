"""Build the fields and scoring data of the what-if form. page/what_if.js reimplements `Model.score` on that data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.profiling import Distribution
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.scorecard_blocks import create_effect_scale
from fuzzy_core.fuzzy_sets.membership import ConditionArrays
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import ROUNDING_OFFSET, PointsCard, has_points
from fuzzy_core.parsing import dates, numbers
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS, Notation
from fuzzy_core.parsing.text import PLACEHOLDER_PATTERN
from fuzzy_core.plots.effects import get_effect_sign
from fuzzy_core.plots.features import compute_quantiles
from fuzzy_core.rounding import count_decimals
from pipeline.report.phrases import PhraseFormatter, load_phrases


class FormField(NamedTuple):
    column: Column
    initial_value: str  # The median or the mode, so that the form never shows a training row.
    hint: str


def build_form_fields(model: Model, distributions: Mapping[str, Distribution]) -> list[FormField]:
    formatter = ModelFormatter(model)
    return [_build_form_field(column, distributions[column.name], formatter) for column in model.scorer.columns]


def _build_form_field(column: Column, distribution: Distribution, formatter: ModelFormatter) -> FormField:
    if column.low is None or column.high is None:
        shares = distribution.shares.sum(axis=0)  # The last is that of missing values.
        return FormField(column, "" if shares.argmax() == len(shares) - 1 else str(shares.argmax()), "")
    low, high = (formatter.format_quantity(column.name, end) for end in (column.low, column.high))
    hint = PhraseFormatter(formatter)("what_if.range", low=low, high=high)
    median = float(compute_quantiles(distribution, [0.5])[0])
    if column.kind != "number":
        return FormField(column, column.format_value(math.floor(median)), hint)
    digits = count_decimals(min(column.high - column.low, abs(median)) or 1, 3)
    text = column.format_value(column.to_display_unit(round(median, min(digits, 0) if column.whole else digits)))
    return FormField(column, column.attach_unit(formatter.localize_number(text)), hint)


def serialize_scoring_data(model: Model, scorer: RuleScorer) -> str:
    """Return JSON that is safe inside a script element. Infinite corners of open-ended words become null."""
    formatter = ModelFormatter(model)
    rules = [
        {
            "premise": formatter.format_premise(rule),
            "label": int(rule.weight < 0) if model.is_regression else formatter.get_decided_label(rule),
            "weight": rule.weight,
            "terms": terms[terms >= 0].tolist(),
            "votes": [(int(label), float(votes[label])) for label in np.flatnonzero(votes)],
        }
        for rule, terms, votes in zip(formatter.rule_base.rules, scorer.terms, scorer.votes, strict=True)
    ]
    data: dict[str, Any] = {
        "phrases": {key: text for key, text in load_phrases(formatter.language).items() if key.startswith("what_if.")},
        "separators": formatter.localize_number(",."),
        "syntax": _get_parser_patterns(),
        "classes": formatter.class_names,
        "columns": [
            _column_to_dict(column) | {"unknownMissing": bool(kinds.blank), "unknownCategory": bool(kinds.category)}
            for column, kinds in zip(scorer.columns, model.unknown_kinds, strict=True)
        ],
        "neutralUnknowns": model.has_neutral_unknowns,
        "scorecard": _scorecard_to_dict(formatter) if formatter.is_scorecard else None,
        "conditions": [condition_to_dict(scorer.condition_arrays, index) for index in range(len(scorer.conditions))],
        "isSCurve": scorer.condition_arrays.is_s_curve,
        "rules": rules,
        "inference": scorer.inference,
        "offsets": scorer.offsets.tolist(),
        "baseline": scorer.has_baseline,
        "prior": scorer.prior.tolist(),
        "decision": model.decision,
        "conformal": model.conformal,
        "regression": {
            "target": model.target,
            "exposure": model.exposure,
            "offset": model.offset,
            "intervals": model.intervals,
        }
        if model.is_regression
        else None,
    }
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")


def _scorecard_to_dict(formatter: ModelFormatter) -> dict[str, Any]:
    """Serialize the printed parts: each main effect, each pair table and each interaction rule."""
    base, scale = formatter.rule_base, create_effect_scale(formatter)
    card = PointsCard(formatter.model) if has_points(formatter.model) else None
    parts: dict[object, dict[str, Any]] = {}
    for index, rule in enumerate(base.rules):
        name = " \N{MULTIPLICATION SIGN} ".join(condition.column for condition in rule.conditions)
        key: object = rule.kind, name
        if rule.kind == "interaction":
            name, key = formatter.format_premise(rule), rule.conditions if base.output_count > 1 else index
        parts.setdefault(key, {"name": name, "kind": rule.kind, "rules": []})["rules"].append(index)
    return {
        "parts": list(parts.values()),
        "effects": [(output, float(size)) for output, size in map(base.get_effect, base.rules)],
        "starts": list(map(float, base.get_baselines())),
        "scale": scale.name,
        "sign": get_effect_sign(scale),
        "header": scale.header
        if formatter.target
        else PhraseFormatter(formatter)("what_if.odds", outcome=scale.subject),
        "unit": formatter.target_column.attach_unit("#") if formatter.target else "#",
        "unitFactor": float(formatter.target_column.to_display_unit(1.0)) if formatter.target else 1,
        "points": {"start": card.start_points, "rules": card.rule_points.tolist(), "rounding": ROUNDING_OFFSET}
        if card
        else None,
    }


def _column_to_dict(column: Column) -> dict[str, Any]:
    notation = column.notation or Notation()
    return {
        "kind": column.kind,
        "range": (column.low, column.high),
        "codes": column.codes,
        "otherCode": None if column.is_numeric else column.other_code,
        "markers": list(dict.fromkeys(("", *DEFAULT_MISSING_MARKERS, *notation.missing))),
        "missingValues": column.missing_values,
        "marks": {sign: column.infer_decimal_mark(sign) or "." for sign in (".", ",")},
        "order": notation.date_order,
        "utcOffsets": column.utc_offsets,
        "unit": column.unit,
        "template": column.attach_unit("#"),
    }


def condition_to_dict(arrays: ConditionArrays, index: int) -> dict[str, Any]:
    """Serialize a condition. If `corners` and `members` are both None, its word matches no ordinary value."""
    corners, crisp = arrays.corners[index], arrays.crisp_indices[index]
    return {
        "column": int(arrays.column_indices[index]),
        "corners": None if np.isnan(corners).any() else corners.tolist(),
        "members": np.flatnonzero(arrays.category_masks[crisp]).tolist() if crisp >= 0 else None,
        "negated": bool(arrays.is_negated[index]),
        "missingDegree": float(arrays.missing_degrees[index]),
        "codes": arrays.special_codes[index].tolist(),
        "codeDegrees": arrays.code_degrees[index].tolist(),
    }


def _get_parser_patterns() -> dict[str, Any]:
    """Return the cell parser's regular expressions in JavaScript syntax."""

    def convert_pattern(pattern: str) -> str:
        return pattern.replace("(?P<", "(?<").replace("\\x{", "\\u{").removeprefix("(?i)")

    return {
        "placeholder": convert_pattern(PLACEHOLDER_PATTERN),
        "formatted": convert_pattern(numbers.FORMATTED_NUMBER_PATTERN),
        "signs": convert_pattern(numbers.SIGN_PATTERN),
        "digits": {mark: numbers.build_digits_pattern(mark) for mark in ".,"},
        "time": convert_pattern(dates.TIME_PATTERN),
        "date": convert_pattern(dates.DATE_PATTERN),
        "notDate": dates.NON_DATE_PATTERN,
        "monthForms": [(form, first_day.replace("\\", "$")) for form, first_day in dates.MONTH_PATTERNS],
        "months": dates.MONTH_NUMBERS,
        "centuryPivot": dates.CENTURY_PIVOT,
    }
