"""Render the results of `monitor` as text, JSON and drift.html."""

import math
from typing import Any

import numpy as np

from fuzzy_core.dataset.binning import compute_midranks
from fuzzy_core.export.formatter import ModelFormatter, TableFormatter
from fuzzy_core.export.markup import Block, Heading, Paragraph, Table
from fuzzy_core.monitoring.drift import DistributionShift, DriftResult, build_bin_records, compute_psi_terms
from fuzzy_core.plots.chart import Chart
from fuzzy_core.plots.evaluation import (
    build_shift_chart,
)
from pipeline.report.html_page import MAX_TABLE_RULES, PageItem, build_truncation_note, format_name_list, render_page
from pipeline.report.phrases import PhraseFormatter

MAX_DESCRIBED_SHIFTS = 10
MIN_DIRECTION_EFFECT = (
    0.1  # Cliff's delta: how much likelier a current value is to be above a reference one than below.
)
MIN_DRIFT_CHARTS = 3  # Beyond these, only columns that drifted are drawn.
MAX_DRIFT_CHARTS = 12
LARGE_PSI = 0.25


def drift_to_dict(drift: DriftResult) -> dict[str, Any]:
    reference = drift.model.reference
    assert reference is not None
    return {
        "rows": drift.rows,
        "limit": drift.limit,
        "drifted": drift.drifted,
        "psi": drift.psi,
        "score_psi": drift.score_psi,
        "score_drifted": drift.score.drifted,
        "mean_score_then": reference.mean_score,
        "mean_score_now": drift.mean_score,
        "rules": drift.build_rule_records(),
        "columns": {shift.name: _shift_to_dict(shift) for shift in drift.shifts},
        "score": _shift_to_dict(drift.score),
    }


def _shift_to_dict(shift: DistributionShift) -> dict[str, Any]:
    return {"p_value": shift.p_value, "local": shift.local and shift.local._asdict(), "bins": build_bin_records(shift)}


def build_drift_blocks(drift: DriftResult) -> list[Block]:
    """Return the terminal summary, which lists only the rules that drifted."""
    formatter = TableFormatter(drift.model)
    rule_blocks = _build_rule_drift_blocks(drift, formatter, only_drifted=True)
    return [*_build_findings(drift), _build_psi_table(drift, formatter), *rule_blocks]


def render_drift_html(drift: DriftResult, table: str) -> str:
    formatter = TableFormatter(drift.model)
    translate = PhraseFormatter(formatter)
    shifts = sorted(_get_named_shifts(drift, formatter), key=lambda shift: not shift.drifted)
    plotted = shifts[:MIN_DRIFT_CHARTS] + [shift for shift in shifts[MIN_DRIFT_CHARTS:] if shift.drifted]
    items: list[PageItem] = [
        [_build_shift_chart(shift, formatter) for shift in plotted[:MAX_DRIFT_CHARTS]],
        Heading(translate("drift.columns")),
        Paragraph(translate("drift.about", limit=formatter.format_exact(drift.limit))),
        _build_psi_table(drift, formatter),
    ]
    if rules := _build_rule_drift_blocks(drift, formatter):
        items += [Heading(translate("drift.rules")), Paragraph(translate("drift.about_rules")), *rules]
    title = translate("drift.title", target=drift.model.target, table=table)
    return render_page(translate("drift.kicker"), title, _build_findings(drift), items, formatter)


def _build_findings(drift: DriftResult) -> list[Paragraph]:
    formatter = ModelFormatter(drift.model)
    translate, reference = PhraseFormatter(formatter), drift.model.reference
    assert reference is not None
    names = format_name_list([f"“{name}”" for name in drift.drifted], translate)
    sizes = {"rows": drift.rows, "count": len(drift.drifted), "columns": len(drift.shifts)}
    sentences = [translate("drift.moved" if drift.drifted else "drift.stable", names=names, **sizes)]
    for shift in [shift for shift in drift.shifts if shift.drifted][:MAX_DESCRIBED_SHIFTS]:
        move = translate("drift.direction", column=shift.name, **_format_largest_move(shift, formatter))
        sentences.append(" ".join([*_describe_direction(shift, formatter), move]))
    psi = formatter.format_number(drift.score_psi, ".3f")
    sentences.append(translate("drift.score_moved" if drift.score.drifted else "drift.score_stable", psi=psi))
    if reference.mean_score is not None and drift.mean_score is not None:
        means = reference.mean_score, drift.mean_score
        is_rate = reference.label is not None
        then, now = formatter.format_rate_pair(*means) if is_rate else map(formatter.format_target_value, means)
        sentences[-1] += " " + translate("drift.mean", score=_format_score_name(drift, formatter), then=then, now=now)
    if reference.label is not None and reference.decision_counts and reference.decision == drift.model.decision:
        label, counts = reference.label, (reference.decision_counts, drift.decision_counts)
        then, now = formatter.format_rate_pair(*(count[label] / sum(count) for count in counts))
        sentences.append(translate("drift.decisions", outcome=formatter.format_class(label), then=then, now=now))
    if rules := [shift.rule for shift in drift.rule_shifts if shift.drifted]:
        sentences.append(translate("drift.rules_moved", numbers=format_name_list(rules, translate)))
    return [*map(Paragraph, sentences)]


def _describe_direction(shift: DistributionShift, formatter: ModelFormatter) -> list[str]:
    """Return a sentence if the values of a numeric column have moved up or down as a whole."""
    column = formatter.columns[shift.name]
    unordered = {formatter.format_quantity(column.name, value) for value in (math.nan, *column.codes)}
    is_ordered = [column.is_numeric and name not in unordered for name in shift.bin_names]
    reference, current = (counts[is_ordered] for counts in (shift.reference_counts, shift.current_counts))
    if not (reference.any() and current.any()):
        return []
    delta = 2 * np.average(compute_midranks(reference / reference.sum()), weights=current) - 1
    key = "drift.higher" if delta > 0 else "drift.lower"
    return [PhraseFormatter(formatter)(key, column=shift.name)] if abs(delta) >= MIN_DIRECTION_EFFECT else []


def _format_score_name(drift: DriftResult, formatter: ModelFormatter) -> str:
    translate, model = PhraseFormatter(formatter), drift.model
    assert model.reference is not None
    if model.reference.label is not None:
        return translate("drift.probability", outcome=formatter.format_class(model.reference.label))
    return translate("drift.likeliest") if model.classes else translate("drift.estimate", target=model.target)


def _get_named_shifts(drift: DriftResult, formatter: ModelFormatter) -> list[DistributionShift]:
    return [drift.score._replace(name=f"({_format_score_name(drift, formatter)})"), *drift.shifts]


def _format_largest_move(shift: DistributionShift, formatter: ModelFormatter) -> dict[str, str]:
    """Return the name of the subset that contributes most to `shift`, and its share of the rows then and now."""
    reference, current = shift.reference_counts, shift.current_counts
    index = int(compute_psi_terms(reference, current).argmax())
    largest = shift.bin_names[index], reference[index] / reference.sum(), current[index] / current.sum()
    subset, reference_share, current_share = shift.local or largest
    then, now = formatter.format_rate_pair(reference_share, current_share)
    return {"bin": subset, "then": then, "now": now}


def _build_psi_table(drift: DriftResult, formatter: ModelFormatter) -> Table:
    translate, rows = PhraseFormatter(formatter), []
    for shift in _get_named_shifts(drift, formatter):
        change = translate("drift.move", **_format_largest_move(shift, formatter))
        status = translate(_get_drift_status_key(shift, drift.limit))
        rows.append([shift.name, formatter.format_number(shift.psi, ".3f"), status, change])
    header = [formatter.format_message("Column"), "PSI", translate("drift.verdict"), translate("drift.largest")]
    return Table(header, rows, "lrll")


def _get_drift_status_key(shift: DistributionShift, limit: float) -> str:
    if shift.drifted:
        return "drift.is_far" if shift.psi >= LARGE_PSI and not shift.local else "drift.is_moved"
    return "drift.is_chance" if shift.psi >= limit else "drift.is_stable"


def _build_shift_chart(shift: DistributionShift, formatter: ModelFormatter) -> Chart:
    translate = PhraseFormatter(formatter)
    title = f"{shift.name}: PSI {formatter.format_number(shift.psi, '.3f')}"
    return build_shift_chart(shift, title, (translate("check.then"), translate("check.now")), formatter)


def _build_rule_drift_blocks(drift: DriftResult, formatter: ModelFormatter, only_drifted: bool = False) -> list[Block]:
    translate = PhraseFormatter(formatter)
    shifts = [shift for shift in drift.rule_shifts if shift.drifted or not only_drifted]
    listed = sorted(sorted(shifts, key=lambda shift: (not shift.drifted, -shift.share_then))[:MAX_TABLE_RULES])
    rows = [
        [
            str(shift.rule),
            *formatter.format_rate_pair(shift.share_then, shift.share_now),
            translate("drift.is_moved") * shift.drifted,
            formatter.format_premise(formatter.rule_base.rules[shift.rule - 1]),
        ]
        for shift in listed
    ]
    header = [translate("check.rule"), translate("check.then"), translate("check.now"), "", translate("rules.if")]
    return [Table(header, rows, "rrrll"), *build_truncation_note(len(shifts), translate)] if rows else []
