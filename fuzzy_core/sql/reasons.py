"""Reason codes in SQL. The steps repeat the arithmetic of `ReasonCoder` in order, so ties resolve identically."""

from collections.abc import Sequence

import numpy as np

from fuzzy_core.explanation.reason_codes import ReasonCoder
from fuzzy_core.explanation.reason_text import ReasonStatement
from fuzzy_core.sql.dialects import Dialect, SelectList, format_literal, forward_columns, join_operands


def add_reason_steps(
    steps: dict[str, SelectList], outputs: SelectList, reasons: ReasonCoder, sql: Dialect
) -> tuple[dict[str, SelectList], SelectList]:
    """Extend a scoring query's `steps` and `outputs` with the reason columns.

    The step "degrees" must compute d0, d1, ... from x0, x1, ..., and a classifier's last step must define `choice`.
    """
    scorer = reasons.explainer.scorer
    columns = range(len(scorer.columns))
    cells = forward_columns(f"x{column}" for column in columns)
    degrees = forward_columns(f"d{index}" for index in range(len(scorer.conditions)))
    inputs = cells | degrees
    later_steps = list(steps)[list(steps).index("degrees") + 1 :]
    scores = forward_columns(steps[later_steps[-1]])
    steps = steps | {"degrees": steps["degrees"] | cells} | {name: steps[name] | inputs for name in later_steps}
    sums = _build_column_sums(reasons)
    steps["parts"] = scores | inputs | _build_shapley_step(reasons, sql)
    sign = {"toward": _build_decision_sign(reasons, list(sums.values()))}
    steps["contributions"] = forward_columns(steps["parts"]) | sums | sign
    forwarded = scores | forward_columns(sign)
    statements = _build_relevance_step(reasons) | _build_statement_step(reasons, sql)
    steps["statements"] = forwarded | forward_columns(sums) | statements
    steps["pulls"] = forwarded | _build_top_player_step(reasons, sql)
    texts = {f"w{j}": _build_final_text(reasons, j) for j in columns}
    if len(set(reasons.code_groups.tolist())) < len(columns):
        steps["codes"] = forwarded | forward_columns(texts) | _build_shared_code_step(reasons)
    steps["ranks"] = forwarded | texts | _build_rank_step(reasons, sql)
    for rank, name in enumerate(reasons.column_names):
        cases = " ".join(f"WHEN r{j} THEN w{j}" for j in columns)
        outputs = outputs | {name: f"CASE {rank} {cases} END" if cases else "CAST(NULL AS TEXT)"}
    return steps, outputs


def _build_side_test(reasons: ReasonCoder, side: int | None) -> str:
    """Return a test that the row is on `side`, as `ReasonCoder` defines it. None is for every side."""
    if side is None:
        return "TRUE"
    return f"toward {'<' if side else '>'} 0" if reasons.suffixes else f"choice = {side}"


def _build_final_text(reasons: ReasonCoder, column: int) -> str:
    """Return the column's statement with its suffix, or the user's wording on the side that has it."""
    text = f"w{column}"
    if reasons.suffixes:
        text += " || CASE WHEN toward > 0 THEN {} ELSE {} END".format(*map(format_literal, reasons.suffixes))
    if column not in reasons.coded_texts:
        return text
    is_coded = _build_side_test(reasons, reasons.coded_side)
    return f"CASE WHEN {is_coded} THEN {format_literal(reasons.coded_texts[column])} ELSE {text} END"


def _build_shared_code_step(reasons: ReasonCoder) -> SelectList:
    """Set a column's contribution to 0 where a column with the same code outranks it."""
    step, is_coded = {}, _build_side_test(reasons, reasons.coded_side)
    for j, group in enumerate(reasons.code_groups):
        outranks = [
            _build_outranks_test(k, j) for k, other in enumerate(reasons.code_groups) if other == group and k != j
        ]
        is_repeated = join_operands("OR", ["FALSE", *outranks])
        step[f"v{j}"] = f"CASE WHEN {is_coded} AND ({is_repeated}) THEN 0 ELSE v{j} END"
    return step


def _build_outranks_test(first: int, second: int) -> str:
    return f"v{first} {'>=' if first < second else '>'} v{second}"


def _build_degree_product(terms: np.ndarray) -> str:
    return join_operands("*", [f"d{term}" for term in terms if term >= 0] or ["1"])


def _build_shapley_step(reasons: ReasonCoder, sql: Dialect) -> SelectList:
    """Compute each player's Shapley value, for the predicted class in a multiclass model."""
    shapley = reasons.explainer
    addends: list[list[str]] = [["0"] for _ in shapley.players]
    for player, output, product, coefficient in zip(*shapley.polynomials, strict=True):
        addend = f"{sql.format_float(coefficient)} * {_build_degree_product(shapley.product_terms[product])}"
        if not shapley.is_single_output:
            diagonal, off_diagonal = map(sql.format_float, shapley.mixing_matrix[output, [output, output - 1]])
            addend += f" * CASE choice WHEN {output} THEN {diagonal} ELSE {off_diagonal} END"
        is_constant = shapley.product_terms[product, 0] < 0
        addends[player].append(f"CAST({addend} AS {sql.float_type})" if is_constant else addend)
    return {
        f"q{player}": f"CAST({join_operands('+', terms)} AS {sql.float_type})" for player, terms in enumerate(addends)
    }


def _build_statement_step(reasons: ReasonCoder, sql: Dialect) -> SelectList:
    step = {}
    first_players = {column: players[0] for column, players in enumerate(_group_players_by_column(reasons))}
    for player, variants in enumerate(reasons.statements):
        column = int(reasons.explainer.player_columns[player])
        if column in reasons.excluded_texts and player != first_players[column]:
            continue  # The players of a main effect share their statements.
        cell = f"x{column}"
        unmet, met = (_build_statement_case(statements, cell, sql) for statements in variants)
        degree = _build_degree_product(reasons.player_terms[player])
        is_met = f"{degree} > {sql.format_float(reasons.mean_degrees[player])}"
        step[f"t{player}"] = met if met == unmet else f"CASE WHEN {is_met} THEN {met} ELSE {unmet} END"
    return step


def _build_statement_case(statements: Sequence[ReasonStatement], cell: str, sql: Dialect) -> str:
    cases = []
    for (operator, value), text in statements[:-1]:
        test = "IS NULL" if operator == "blank" else f"{operator} {sql.format_float(value)}"
        cases.append(f"WHEN {cell} {test} THEN {format_literal(text)}")
    return "\n      ".join(["CASE", *cases, f"ELSE {format_literal(statements[-1].text)} END"])


def _group_players_by_column(reasons: ReasonCoder) -> list[list[int]]:
    shapley = reasons.explainer
    return [np.flatnonzero(shapley.player_columns == index).tolist() for index in range(len(shapley.scorer.columns))]


def _build_column_sums(reasons: ReasonCoder) -> SelectList:
    groups = _group_players_by_column(reasons)
    return {f"u{j}": join_operands("+", [f"q{player}" for player in players]) for j, players in enumerate(groups)}


def _build_decision_sign(reasons: ReasonCoder, sums: Sequence[str]) -> str:
    """Return an expression that is 1 if a positive contribution supports the decision, and otherwise -1."""
    if reasons.suffixes:
        return f"CASE WHEN {join_operands('+', ['0', *sums])} >= 0 THEN 1 ELSE -1 END"
    return "2 * choice - 1" if reasons.explainer.is_single_output else "1"


def _build_relevance_step(reasons: ReasonCoder) -> SelectList:
    """Compute each player's contribution towards the decision, or 0 if the player is irrelevant to it."""
    cases: list[list[str]] = [["FALSE"] for _ in reasons.player_terms]
    for rule, player, label, lowers in zip(*reasons.rule_player_pairs, strict=True):
        is_predicted = "toward > 0" if reasons.suffixes else f"choice = {label}"
        fires = join_operands("AND", [f"d{term} > 0" for term in reasons.explainer.scorer.terms[rule] if term >= 0])
        is_partial = join_operands("OR", [f"d{term} < 1" for term in reasons.player_terms[player] if term >= 0])
        cases[player].append(f"CASE WHEN {'NOT ' * lowers}{is_predicted} THEN {fires} ELSE {is_partial} END")
    return {
        f"g{p}": f"CASE WHEN {join_operands('OR', tests)} THEN toward * q{p} ELSE 0 END"
        for p, tests in enumerate(cases)
    }


def _build_top_player_step(reasons: ReasonCoder, sql: Dialect) -> SelectList:
    """Compute each column's contribution towards the decision, and the statement of its top player."""
    step = {}
    for column, players in enumerate(_group_players_by_column(reasons)):
        cases = []
        for index, player in enumerate(players[:-1]):
            is_top = " AND ".join(f"g{player} >= g{other}" for other in players[index + 1 :])
            cases.append(f"WHEN {is_top} THEN t{player}")
        is_relevant = join_operands(
            "OR", [f"g{player} > {sql.format_float(reasons.min_contribution)}" for player in players]
        )
        excluded = [", ".join(map(format_literal, texts)) for texts in reasons.excluded_texts.get(column, ())]
        exclusions = "".join(
            f"WHEN {_build_side_test(reasons, side)} AND t{players[0]} IN ({literals}) THEN 0 "
            for side, literals in enumerate(excluded)
            if literals
        )
        step[f"v{column}"] = f"CASE {exclusions}WHEN {is_relevant} THEN toward * u{column} ELSE 0 END"
        has_one_list = column in reasons.excluded_texts or not cases
        step[f"w{column}"] = f"t{players[0]}" if has_one_list else f"CASE {' '.join(cases)} ELSE t{players[-1]} END"
    return step


def _build_rank_step(reasons: ReasonCoder, sql: Dialect) -> SelectList:
    """Compute each column's zero-based rank, or NULL if it does not support the decision."""
    columns, step = range(len(reasons.explainer.scorer.columns)), {}
    for j in columns:
        outranks = [f"CAST({_build_outranks_test(k, j)} AS INTEGER)" for k in columns if k != j]
        rank = join_operands("+", outranks or ["0"])
        step[f"r{j}"] = f"CASE WHEN v{j} > {sql.format_float(reasons.min_contribution)} THEN {rank} END"
    return step
