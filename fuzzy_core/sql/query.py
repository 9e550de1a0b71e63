"""Export of a rule base as one SQL query. It repeats the scorer's arithmetic in order, so ties resolve identically."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from fuzzy_core.dataset.columns import create_auxiliary_column
from fuzzy_core.dataset.targets import MAX_LOG_OFFSET, format_label
from fuzzy_core.errors import InputError
from fuzzy_core.explanation.reason_codes import ReasonCoder
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.markup import escape_controls
from fuzzy_core.fuzzy_sets.membership import Curve
from fuzzy_core.model.decision import CostDecision, ThresholdDecision
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import ROUNDING_OFFSET, PointsCard
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.sql.dialects import (
    DIALECTS,
    Dialect,
    DialectName,
    SelectList,
    build_function_call,
    format_literal,
    forward_columns,
    join_operands,
    quote_identifier,
)
from fuzzy_core.sql.parsing import build_column_expressions
from fuzzy_core.sql.reasons import add_reason_steps

MAX_SQL_COLUMNS = 1_600  # PostgreSQL's limit is 1,664 and SQLite's 2,000.
MIN_EXPONENT = -700.0  # PostgreSQL raises an error where EXP would give zero.


def export_sql(
    model: Model,
    table: str,
    keep: Sequence[str] = (),
    dialect: DialectName = "sqlite",
    schema: str | None = None,
    reasons: int = 0,
    points: bool = False,
) -> str:
    """Return a query that selects the `keep` columns and the outputs of `predict` for each row of `table`."""
    base, scorer = model.predictor, model.scorer
    if not isinstance(base, RuleBase) or not isinstance(scorer, RuleScorer):
        raise InputError(f"A {model.learner} model has no words, and so no SQL form. Score it with `predict`.")
    if dialect not in DIALECTS:
        raise InputError(f"dialect must be one of {', '.join(DIALECTS)}, got {dialect!r}.")
    sql = DIALECTS[dialect]
    steps = {
        **_build_input_steps(scorer, sql),
        "degrees": _build_degree_step(base, scorer, ModelFormatter(model), sql),
        "scores": _build_score_step(scorer, sql),
    }
    if model.is_regression:
        steps = _add_regression_step(steps, model, scorer, sql)
        outputs = _build_regression_outputs(model, sql)
    else:
        steps |= _build_probability_steps(scorer, sql) | _build_decision_step(model, sql)
        outputs = _build_classification_outputs(model, sql)
    if model.has_neutral_unknowns:
        steps = _add_forwarded_column(steps, "degrees", "is_known", _build_known_expression(model))
        outputs["covered"] = "is_known"
    if points:
        steps = _add_forwarded_column(
            steps, "scores", "points", _build_points_expression(PointsCard(model), scorer, sql)
        )
        outputs["points"] = "points"
    if reasons:
        steps, outputs = add_reason_steps(steps, outputs, ReasonCoder(model, reasons), sql)
    if len(keep) + max(map(len, steps.values())) > MAX_SQL_COLUMNS:
        raise InputError(f"The query would need over {MAX_SQL_COLUMNS:,} columns, which is more than databases allow.")
    if collisions := set(keep) & set(outputs):
        raise InputError(f"keep names {min(collisions)!r}, which the query selects itself. Rename it, or leave it out.")
    outputs = _shorten_names(outputs, keep, sql.max_identifier_bytes)
    source = ".".join(map(quote_identifier, [schema, table] if schema else [table]))
    # A step that had the table's name would hide it.
    prefix = "step_" if table.lower() in steps else ""
    return _build_query({prefix + name: step for name, step in steps.items()}, source, keep, outputs)


def _add_forwarded_column(
    steps: dict[str, SelectList], first_step: str, name: str, expression: str
) -> dict[str, SelectList]:
    """Compute the column `name` in `first_step`, and forward it through every later step."""
    later_steps = list(steps)[list(steps).index(first_step) + 1 :]
    forwarded = {step: steps[step] | {name: name} for step in later_steps}
    return steps | {first_step: steps[first_step] | {name: expression}} | forwarded


def _shorten_names(outputs: SelectList, keep: Sequence[str], max_bytes: int | None) -> SelectList:
    """Give distinct names to outputs that the database would truncate to one name, by a suffix _1, _2 and so on."""

    def truncate_name(name: str, byte_count: int) -> str:
        return name.encode()[:byte_count].decode(errors="ignore")

    if max_bytes is None:
        return outputs
    name_counts = Counter(truncate_name(name, max_bytes) for name in (*keep, *outputs))
    used_names, shortened = set(name_counts), {}
    for name, expr in outputs.items():
        if name_counts[truncate_name(name, max_bytes)] > 1:
            candidates = (truncate_name(name, max_bytes - len(f"_{number}")) + f"_{number}" for number in count(1))
            name = next(candidate for candidate in candidates if candidate not in used_names)
            used_names.add(name)
        shortened[name] = expr
    return shortened


def _build_query(steps: dict[str, SelectList], source: str, keep: Sequence[str], outputs: SelectList) -> str:
    """Chain `steps` as CTEs. They are materialized, because the database would otherwise inline their expressions."""
    key_columns, source, parts = [f"source.{quote_identifier(name)}" for name in keep], f"{source} AS source", []
    for name, step in steps.items():
        forwarded = {f"k{index}": expr for index, expr in enumerate(key_columns)}
        parts.append(f"{name} AS MATERIALIZED (\n{_build_select(forwarded | step or {'unused': '1'}, source, str)}\n)")
        key_columns, source = list(forwarded), f"{name} AS c"
    select = _build_select(dict(zip(keep, key_columns, strict=True)) | outputs, source, quote_identifier)
    return f"WITH {', '.join(parts)}\n{select};\n"


def _build_select(step: SelectList, source: str, quote: Callable[[str], str]) -> str:
    columns = (expr if quote(name) == expr else f"{expr} AS {quote(name)}" for name, expr in step.items())
    return "  SELECT\n    " + ",\n    ".join(columns) + f"\n  FROM {source}"


def _build_input_steps(scorer: RuleScorer, sql: Dialect) -> dict[str, SelectList]:
    """Parse and encode each input column. The second step is only needed for categories and markers such as -999."""
    arrays, cells, encoded = scorer.condition_arrays, {}, {}
    for index, column in enumerate(scorer.columns):
        name = f"x{index}"
        slopes = arrays.corners[arrays.column_indices == index].reshape(-1, 2).tolist()
        cuts = sorted({end for slope in slopes if not slope[0] < slope[1] for end in slope if math.isfinite(end)})
        source = f"source.{quote_identifier(column.name)}"
        cells[name], encoded[name] = build_column_expressions(source, f"c.{name}", column, sql, cuts)
    return {"cells": cells} | ({} if encoded == {name: f"c.{name}" for name in cells} else {"encoded": encoded})


def _build_degree_step(base: RuleBase, scorer: RuleScorer, formatter: ModelFormatter, sql: Dialect) -> SelectList:
    arrays, step = scorer.condition_arrays, {}
    for index, condition in enumerate(scorer.conditions):
        cell, column = f"x{arrays.column_indices[index]}", scorer.columns[arrays.column_indices[index]]
        if not condition.word:
            degree = "1" if condition.relation == "is present" else "0"
        elif column.is_numeric:
            degree = _build_membership_expression(cell, arrays.corners[index].tolist(), base.curve, sql.format_float)
            degree = f"1 - {degree}" if arrays.is_negated[index] else degree
        else:
            codes = arrays.category_masks[arrays.crisp_indices[index]][: column.other_code + 1].nonzero()[0]
            degree = f"CASE WHEN {cell} IN ({', '.join(map(str, codes)) or 'NULL'}) THEN 1 ELSE 0 END"
        cases = [f"WHEN {cell} IS NULL THEN {sql.format_float(arrays.missing_degrees[index])}"]
        for code, code_degree in zip(arrays.special_codes[index], arrays.code_degrees[index], strict=True):
            if not math.isnan(code):
                cases.append(f"WHEN {cell} = {sql.format_float(code)} THEN {sql.format_float(code_degree)}")
        degree = f"CASE {' '.join(cases)} ELSE {degree} END"
        comment = escape_controls(formatter.format_condition(condition))
        step[f"d{index}"] = f"-- {comment}\n    CAST({degree} AS {sql.float_type})"
    return step


def _build_membership_expression(
    cell: str, corners: Sequence[float], curve: Curve, number: Callable[[float], str]
) -> str:
    """Return the membership of an ordinary value. A word for special codes has NaN `corners`, and gives 0."""
    start, top, edge, end = corners
    if math.isnan(top) or math.isnan(edge):
        return "0"

    def build_slope(low: float, high: float) -> str:
        t = f"(({cell} - {number(low)}) / {number(high - low)})"
        s_curve = f"CASE WHEN {t} <= 0.25 THEN 4 * {t} * {t} ELSE 1 - (1 - {t}) * (1 - {t}) * {number(4 / 3)} END"
        return s_curve if curve == "s" else t

    cases = []
    if start < top:
        cases += [
            f"WHEN {cell} <= {number(start)} THEN 0",
            f"WHEN {cell} < {number(top)} THEN {build_slope(start, top)}",
        ]
    elif math.isfinite(top):
        cases += [f"WHEN {cell} < {number(top)} THEN 0"]
    if edge < end:
        cases += [
            f"WHEN {cell} >= {number(end)} THEN 0",
            f"WHEN {cell} > {number(edge)} THEN 1 - {build_slope(edge, end)}",
        ]
    elif math.isfinite(edge):
        cases += [f"WHEN {cell} > {number(edge)} THEN 0"]
    return "\n      ".join(["CASE", *cases, "ELSE 1 END"]) if cases else "1"


def _build_known_expression(model: Model) -> str:
    """Test that no cell of a row is of an unknown kind."""
    tests = []
    for index, (column, kinds) in enumerate(zip(model.scorer.columns, model.unknown_kinds, strict=True)):
        tests += [f"x{index} IS NOT NULL"] * kinds.blank
        tests += [f"COALESCE(x{index} <> {column.other_code}, TRUE)"] * kinds.category
    return join_operands("AND", tests or ["TRUE"])


def _build_firing_expressions(scorer: RuleScorer, sql: Dialect) -> list[str]:
    is_minimum = scorer.inference.conjunction == "min"
    conjoin = partial(build_function_call, sql.min_function) if is_minimum else partial(join_operands, "*")
    return [conjoin([f"d{term}" for term in terms if term >= 0] or ["1"]) for terms in scorer.terms]


def _build_points_expression(card: PointsCard, scorer: RuleScorer, sql: Dialect) -> str:
    firing, addends = _build_firing_expressions(scorer, sql), [format_literal(card.start_points)]
    for part in card.parts:
        points = join_operands("+", [f"{format_literal(int(card.rule_points[i]))} * {firing[i]}" for i in part])
        addends.append(f"FLOOR({points} + {sql.format_float(ROUNDING_OFFSET)})")
    return f"CAST({join_operands('+', addends, '\n      ')} AS BIGINT)"


def _build_score_step(scorer: RuleScorer, sql: Dialect) -> SelectList:
    is_maximum = scorer.inference.combine == "max"
    combine = partial(build_function_call, sql.max_function) if is_maximum else partial(join_operands, "+")
    firing, step = _build_firing_expressions(scorer, sql), {}
    for label, votes in enumerate(scorer.votes.T.tolist()):
        parts = [f"{sql.format_float(vote)} * {fired}" for vote, fired in zip(votes, firing, strict=True) if vote]
        score = combine(["0", *parts], "\n      ")
        step[f"s{label}"] = f"CAST({score} AS {sql.float_type})"
    return step


def _build_probability_steps(scorer: RuleScorer, sql: Dialect) -> dict[str, SelectList]:
    labels, sharpness = range(len(scorer.prior)), sql.format_float(scorer.inference.sharpness)
    has_score = join_operands("OR", [f"s{label} <> 0" for label in labels])
    covered = {"covered": "TRUE" if scorer.has_baseline else has_score}
    if scorer.inference.link == "share":
        steps = {"masses": {f"e{label}": f"s{label}" for label in labels} | covered}
    else:
        logits = {f"a{k}": f"{sql.format_float(scorer.offsets[k])} + {sharpness} * s{k}" for k in labels}
        largest = {"largest": build_function_call(sql.max_function, list(logits.values()))}
        numerators = {f"e{k}": f"EXP({sql.max_function}(a{k} - largest, {MIN_EXPONENT}))" for k in labels}
        steps = {"logits": logits | largest | covered, "masses": numerators | forward_columns(["covered"])}
    names = [f"e{label}" for label in labels]
    steps["totals"] = forward_columns([*names, "covered"]) | {"total": join_operands("+", names)}
    priors = list(map(sql.format_float, scorer.prior))
    shares = {f"p{k}": f"CASE WHEN covered THEN e{k} / total ELSE {priors[k]} END" for k in labels}
    return steps | {"probabilities": shares | forward_columns(["covered"])}


def _build_decision_step(model: Model, sql: Dialect) -> dict[str, SelectList]:
    """Select the first class with the maximum utility."""
    probabilities, decision = [f"p{label}" for label in range(len(model.classes))], model.decision
    utilities = list(probabilities)
    if isinstance(decision, ThresholdDecision):
        threshold = sql.format_float(decision.probability)
        utilities[decision.label] = f"CASE WHEN p{decision.label} >= {threshold} THEN 2 ELSE -1 END"
    elif isinstance(decision, CostDecision):
        for label, costs in enumerate(zip(*decision.matrix, strict=True)):
            addends = [f"{sql.format_float(cost)} * {p}" for cost, p in zip(costs, probabilities, strict=True)]
            utilities[label] = "-" + join_operands("+", addends)
    cases = [f"WHEN {utility} THEN {label}" for label, utility in enumerate(utilities)]
    choice = "\n      ".join([f"CASE {build_function_call(sql.max_function, utilities)}", *cases, "END"])
    return {"choices": forward_columns([*probabilities, "covered"]) | {"choice": choice}}


def _build_classification_outputs(model: Model, sql: Dialect) -> SelectList:
    cases = " ".join(f"WHEN {index} THEN {format_literal(label)}" for index, label in enumerate(model.classes))
    outputs = {"prediction": f"CASE choice {cases} END"}
    outputs |= {f"p_{format_label(label)}": f"p{index}" for index, label in enumerate(model.classes)}
    outputs["covered"] = "covered"
    for index, floor in enumerate(model.conformal.floors if model.conformal else ()):
        label = format_label(model.classes[index])
        outputs[f"in_set_{label}"] = f"(p{index} >= {sql.format_float(floor)} OR choice = {index})"
    return outputs


def _add_regression_step(
    steps: dict[str, SelectList], model: Model, scorer: RuleScorer, sql: Dialect
) -> dict[str, SelectList]:
    """Add the prediction step. A model with an exposure requires that column, since SQL cannot test for it."""
    estimate = f"s0 + {sql.format_float(scorer.initial_scores[0])}"
    if model.offset:
        column = create_auxiliary_column(model.columns, model.offset)
        cell, _ = build_column_expressions(f"source.{quote_identifier(column.name)}", "fixed_term", column, sql)
        steps = {name: step | {"fixed_term": cell if name == "cells" else "fixed_term"} for name, step in steps.items()}
        is_logarithmic = scorer.inference.link == "log"
        limit = MAX_LOG_OFFSET if is_logarithmic else 1e308
        requirement = f"a logarithm between -{limit:g} and {limit:g}" if is_logarithmic else "a finite number"
        message = format_literal(f"The offset {column.name} must be {requirement}, but is ")
        error = sql.build_error(f"{message} || COALESCE(CAST(fixed_term AS TEXT), 'blank')")
        estimate += f" + CASE WHEN ABS(fixed_term) <= {sql.format_float(limit)} THEN fixed_term ELSE {error} END"
    if scorer.inference.link == "log":
        estimate = f"EXP({sql.max_function}({estimate}, {MIN_EXPONENT}))"
    if model.exposure:
        column = create_auxiliary_column(model.columns, model.exposure)
        cell, _ = build_column_expressions(f"source.{quote_identifier(column.name)}", "exposure", column, sql)
        steps = {name: step | {"exposure": cell if name == "cells" else "exposure"} for name, step in steps.items()}
        message = format_literal(f"The exposure {column.name} must be zero or more, but is ")
        error = sql.build_error(f"{message} || COALESCE(CAST(exposure AS TEXT), 'blank')")
        estimate = f"CASE WHEN exposure >= 0 THEN ({estimate}) * exposure ELSE {error} END"
    return steps | {"estimates": {"estimate": estimate}}


def _build_regression_outputs(model: Model, sql: Dialect) -> SelectList:
    outputs = {"prediction": "estimate"}
    if intervals := model.intervals:
        scale = f" * POWER(estimate, {sql.format_float(intervals.power)})" if intervals.power else ""
        for name, offset in (("lower", intervals.low), ("upper", intervals.high)):
            bound = f"estimate + {sql.format_float(offset)}{scale}"
            if intervals.floor is not None:
                bound = f"{sql.max_function}({bound}, {sql.format_float(intervals.floor)})"
            outputs[name] = bound
    return outputs
