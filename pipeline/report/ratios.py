"""Render an evaluation's tables of actual against expected, lift and fairness."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from fuzzy_core.evaluation.evaluation import EvaluationResult
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.markup import Block, Heading, Paragraph, Table
from fuzzy_core.export.tables import Record
from pipeline.report.phrases import PhraseFormatter


def build_ratio_blocks(evaluation: EvaluationResult) -> Iterator[Block]:
    formatter = ModelFormatter(evaluation.model)
    translate, get_column = PhraseFormatter(formatter), itemgetter("column")
    for key, records in (("lift", evaluation.lift_records), ("double_lift", evaluation.double_lift_records)):
        if records:
            yield Heading(translate(f"ratios.{key}"))
            yield Paragraph(translate(f"ratios.about_{key}"))
            yield _build_outcome_table(translate("ratios.group"), "group", records, formatter)
    for index, (column, group) in enumerate(groupby(evaluation.outcome_records, get_column)):
        yield Heading(translate("ratios.actual_expected", column=column))
        if not index:
            yield Paragraph(translate("ratios.about_actual_expected"))
        yield _build_outcome_table(column, "segment", list(group), formatter)
    for column, group in groupby(evaluation.fairness_records, get_column):
        records = list(group)
        measures = list(dict.fromkeys(record["measure"] for record in records))
        rows = [
            [
                translate(f"ratios.{record['measure']}"),
                record["segment"],
                *_format_estimate(record, "rate", ".1%", formatter),
                *_format_estimate(record, "ratio", ".2f", formatter),
            ]
            for record in sorted(records, key=lambda record: measures.index(record["measure"]))
        ]
        headers = (translate(f"ratios.{key}") for key in ("rate", "interval", "ratio", "interval"))
        yield Heading(translate("ratios.fairness", column=column))
        yield Paragraph(translate("ratios.about_fairness", reference=records[0]["reference"]))
        yield Table([translate("ratios.measure"), column, *headers], rows, "llrrrr")


def _build_outcome_table(title: str, key: str, records: Sequence[Record], formatter: ModelFormatter) -> Table:
    """Tabulate each group's totals. A double lift also has the total that the other model expects."""
    translate, is_double = PhraseFormatter(formatter), "compared" in records[0]
    names = ["rows", *["exposure"] * bool(formatter.model.exposure), "actual_total", "expected_total"]
    largest = max(abs(record["expected_total"]) for record in records)
    spec = ",.0f" if largest >= 1000 else ",.1f" if largest >= 10 else ".3g"
    rows = []
    for record in records:
        amounts = [formatter.format_number(record[name], spec if "total" in name else ",.0f") for name in names]
        if is_double:
            amounts.append(formatter.format_number(record["compared"] * record["exposure"], spec))
        rows.append([str(record[key]), *amounts, *_format_estimate(record, "ratio", ".2f", formatter)])
    headers = [translate(f"ratios.{name}") for name in (*names, *["compared"] * is_double, "ratio", "interval")]
    return Table([title, *headers], rows, "l" + "r" * len(headers))


def _format_estimate(record: Record, name: str, spec: str, formatter: ModelFormatter) -> tuple[str, str]:
    """Format the field `name` and its interval."""
    value, low, high = (
        "-" if math.isnan(number) else formatter.format_number(number, spec)
        for number in (record[name], record[f"{name}_lower"], record[f"{name}_upper"])
    )
    return value, low if low == "-" else formatter.format_message("between", low=low, high=high)
