"""Explain a saved model's decision for one row of a table.

  hedgerules explain model=out/model.json data.path=new.csv row=17
  hedgerules explain model=out/model.json data.path=new.csv where.customer_id=C1017 format=json

Rows count from 0, without the header. `where` picks the first row that has the given cells instead. The explanation
gives each rule's part in the score, and the smallest change of one column that would flip the decision.
"""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.columns import factorize_as_text
from fuzzy_core.errors import InputError
from fuzzy_core.explanation.explanation import explain_rows
from fuzzy_core.export.document import RENDERERS, TextFormat
from fuzzy_core.export.markup import Heading
from fuzzy_core.model.model import Language, Model
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import TrackingSettings
from pipeline.console import log_warnings, print_code
from pipeline.data import DataSettings, TablePlan, create_scoring_reader, plan_table
from pipeline.model_io import load_model
from pipeline.progress import log_compilation

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Settings:
    model: str
    data: DataSettings
    row: Annotated[int, msgspec.Meta(ge=0)] | None = None
    where: dict[str, str] = field(default_factory=dict)
    format: Literal[TextFormat, "json"] = "text"
    language: Language | None = None
    tracking: TrackingSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    if not settings.data.path:
        raise InputError("explain needs data.path=, the table that holds the row.")
    if settings.row is not None and settings.where:
        raise InputError("Choose the row by row= or by where, not both.")
    if settings.row is None and not settings.where:
        log.info("Explaining the first row. row=N or where.COLUMN=VALUE chooses another.")
    model, plan = load_model(settings.model, settings.tracking), plan_table(settings.data)
    row, inputs = _find_row(plan, model, settings.row or 0, settings.where)
    log_warnings(plan.warnings)
    with log_compilation():
        (explanation,) = explain_rows(model, inputs, settings.language)
        if settings.format == "json":
            print_code(json.dumps({"row": row, **explanation.to_dict()}, indent=2) + "\n")
        else:
            blocks = [Heading(explanation.formatter.format_message("counted row", row=row)), *explanation.to_blocks()]
            write = sys.stdout.write if settings.format == "text" else print_code
            write(RENDERERS[settings.format](blocks))


def _find_row(plan: TablePlan, model: Model, min_index: int, where: dict[str, str]) -> tuple[int, pa.RecordBatch]:
    """Return the index and the inputs of the first row from `min_index` on that matches `where`."""
    offset = 0
    for inputs, key_columns in create_scoring_reader(plan, model, list(where)).read_batches(
        plan.split_into_parts(1)[0]
    ):
        matches = np.arange(offset, offset + inputs.num_rows) >= min_index
        for name, value in where.items():
            texts, codes = factorize_as_text(key_columns.column(name))
            matches &= np.array([(text or "").strip() == value for text in texts])[codes]
        if matches.any():
            index = int(matches.argmax())
            return offset + index, inputs.slice(index, 1)
        offset += inputs.num_rows
    if where:
        raise InputError(f"No row of {plan.name} has {' and '.join(f'{n} = {v!r}' for n, v in where.items())}.")
    raise InputError(f"{plan.name} has {offset:,} rows, counted from 0, so there is no row {min_index:,}.")
