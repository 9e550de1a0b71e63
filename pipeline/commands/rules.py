"""Print a saved model's rules: as text, for a document or a spreadsheet, as SQL or ONNX, or as a file to edit.

  hedgerules rules model=out/model.json
  hedgerules rules model=out/model.json format=markdown language=vi     # also latex and html
  hedgerules rules model=out/model.json points=true                     # whole points, for two classes
  hedgerules rules model=out/model.json format=csv output=card.csv      # a scorecard's main effects
  hedgerules rules model=out/front                                      # what each length gains
  hedgerules rules model=out/model.json format=onnx output=model.onnx
  hedgerules rules model=out/model.json format=sql table=applications keep=[id]
  hedgerules rules model=out/model.json format=yaml output=rules.yaml   # for `hedgerules edit`

The query selects what `predict` writes. `table`, `schema`, `keep`, `reasons` and `dialect` (sqlite, postgresql or
duckdb) belong to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from fuzzy_core.editing.terms import rename_model_words
from fuzzy_core.editing.writer import format_rules_file
from fuzzy_core.errors import InputError
from fuzzy_core.export.document import RENDERERS, TextFormat, export_text
from fuzzy_core.export.front import build_front_blocks
from fuzzy_core.export.scorecard import build_scorecard_frame
from fuzzy_core.model.model import Language, Model
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.model.serialization import deserialize_model
from fuzzy_core.onnx_export import export_onnx
from fuzzy_core.sql.dialects import DialectName
from fuzzy_core.sql.query import export_sql
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import TrackingSettings
from pipeline.console import log_warnings, print_code
from pipeline.data.storage import Location
from pipeline.data.writing import FRONT_FILE_PATTERN, format_csv
from pipeline.model_io import MLFLOW_SCHEMES, load_model, resolve_output_file


@dataclass(kw_only=True)
class Settings:
    model: str
    format: Literal[TextFormat, "csv", "sql", "onnx", "yaml"] = "text"
    language: Language | None = None
    output: str | None = None
    table: str | None = None
    schema: str | None = None
    keep: list[str] = field(default_factory=list)
    dialect: DialectName = "sqlite"
    reasons: int = 0
    points: bool = False
    tracking: TrackingSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    _check_settings(settings)
    if settings.output is None:
        if settings.format == "text":
            print(_export_source(settings).decode(), end="")
        else:
            print_code(_export_source(settings).decode())
        return
    content = _export_source(settings)
    output = resolve_output_file(settings.output, [settings.model])
    if settings.format == "yaml" and output.is_file():
        raise InputError(f"{output} exists, and may hold edits. Delete it, or choose another output=.")
    output.write_bytes(content)
    print(f"Wrote {output}.")


def _check_settings(settings: Settings) -> None:
    if settings.format == "sql" and not settings.table:
        raise InputError("format=sql needs table=NAME, the table to score.")
    if settings.format != "sql" and (settings.table or settings.reasons):
        key = "table" if settings.table else "reasons"
        raise InputError(f"{key}= belongs to format=sql. Add that, or leave it out.")
    if settings.format == "onnx" and settings.output is None:
        raise InputError("format=onnx needs output=FILE, such as output=model.onnx.")
    if settings.points and settings.format in ("onnx", "yaml"):
        raise InputError(f"format={settings.format} has no points. Leave out points=true.")


def _export_source(settings: Settings) -> bytes:
    if front := _load_front(settings):
        if settings.format not in RENDERERS:
            raise InputError(f"format={settings.format} needs one model, such as model={next(iter(front))}.")
        return RENDERERS[settings.format](build_front_blocks(front, language=settings.language)).encode()
    model = rename_model_words(load_model(settings.model, settings.tracking), {}, language=settings.language)
    return export_onnx(model) if settings.format == "onnx" else _export_rules(model, settings).encode()


def _load_front(settings: Settings) -> dict[str, Model]:
    """Return the models by path if `settings.model` is a run's front directory, and otherwise an empty dict."""
    if (
        settings.model.startswith(MLFLOW_SCHEMES)
        or not (directory := Location.from_path(settings.model)).is_directory()
    ):
        return {}
    files = (directory / name for name in sorted(directory.list_files()) if FRONT_FILE_PATTERN.fullmatch(name))
    return {str(file): deserialize_model(file.read_bytes(), str(file)) for file in files}


def _export_rules(model: Model, settings: Settings) -> str:
    match settings.format:
        case "sql":
            table = settings.table or ""
            return export_sql(
                model, table, settings.keep, settings.dialect, settings.schema, settings.reasons, settings.points
            )
        case "csv":
            return _export_csv(model)
        case "yaml":
            return format_rules_file(model)
        case text_format:
            assert text_format != "onnx"
            return export_text(model, text_format, points=settings.points)


def _export_csv(model: Model) -> str:
    frame = build_scorecard_frame(model)
    if isinstance(model.predictor, RuleBase) and any(rule.kind != "main_effect" for rule in model.predictor.rules):
        log_warnings(["The CSV has only the main effects. format=text also has the pair tables and interactions."])
    return format_csv(pa.Table.from_pandas(frame, preserve_index=False))
