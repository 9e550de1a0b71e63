"""Cross-validate a learner, or score a saved model on new labelled rows.

  hedgerules evaluate data.path=loans.csv data.target=status folds=10 output=cv
  hedgerules evaluate -m data.path=loans.csv learner=hedge,ifrg
  hedgerules evaluate model=out/model.json data.path=june.csv 'by=[region]' output=june
  hedgerules evaluate model=out/model.json data.path=june.csv 'by={age:[21,25,65],area:[]}' compare=premium

The folds are stratified and follow `seed`. metrics.json holds the means over the folds, and MLflow has each fold
as a nested run. No model is saved: `hedgerules train` does that.

With `model`, nothing is trained. It gives the scores, the calibration, a table of cut-offs, each rule's rate then and
now, and the scores in each segment of the `by` columns, and writes metrics.json, evaluation.json and evaluation.html.

`by` may map a column to cut points, each of which starts a band. Each segment has actual against expected, and for a
classifier its rates of selection and of errors against the largest segment, or one named as in 'reference={sex:male}'.
For a double lift, `compare` names a column of predictions per unit of exposure, or `compare_model` another model.
`date`, such as 2026-04, places the scores on the model's lines in MLflow. Its default is a date in data.path, or now.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fuzzy_core.errors import InputError
from pipeline.config.schema import DataSettings, EngineSettings, RunSettings, TrackingSettings

Settings = RunSettings


@dataclass(kw_only=True)
class ModelSettings:
    model: str
    data: DataSettings
    by: list[str] | dict[str, list[Any] | None] = field(default_factory=list)
    reference: dict[str, Any] = field(default_factory=dict)
    compare: str | None = None
    compare_model: str | None = None
    date: str | None = None
    output: str | None = None
    engine: EngineSettings
    tracking: TrackingSettings


def schema_for(arguments: Sequence[str]) -> type:
    return ModelSettings if any(argument.lstrip("+").startswith("model=") for argument in arguments) else Settings


def main(arguments: Sequence[str]) -> int:
    """Run either mode. Imports are local, so that each mode, and --help, loads only what it uses."""
    if schema_for(arguments) is ModelSettings:
        _evaluate_model(arguments)
        return 0
    from pipeline.training.sweep import run_command

    return run_command("evaluate", arguments)


def _evaluate_model(arguments: Sequence[str]) -> None:
    from fuzzy_core.evaluation.evaluation import evaluate_model
    from pipeline.commands._checks import start_model_check
    from pipeline.commands._common import LabeledTable, encode_json
    from pipeline.config.command_line import parse_settings
    from pipeline.console import log_warnings
    from pipeline.data.writing import METRICS_FILE
    from pipeline.distributed.engine import EngineManager
    from pipeline.model_io import load_versioned_model
    from pipeline.progress import log_compilation
    from pipeline.report.evaluation import EvaluationReport, evaluation_to_dict

    if {"-m", "--multirun"} & set(arguments):
        raise InputError("-m sweeps over learners, and does not go with model=. To compare two models, use diff.")
    settings = parse_settings(ModelSettings, arguments)
    if not (path := settings.data.path):
        raise InputError("evaluate model= needs data.path=, a table of labelled rows.")
    if settings.compare and settings.compare_model:
        raise InputError("Give either compare or compare_model, not both.")
    versioned = load_versioned_model(settings.model, settings.tracking)
    compared = load_versioned_model(settings.compare_model, settings.tracking) if settings.compare_model else None
    model, other = versioned.model, compared.model if compared else None
    with start_model_check("evaluate", versioned, path, settings, compared=compared) as check:
        with log_compilation(), EngineManager() as engines:
            table = LabeledTable.open(path, settings.data, model, engines, settings.engine)
            log_warnings(table.plan.warnings)
            rows = table.open_rows(model, [*settings.by, *filter(None, [settings.compare])], other)
            evaluation = evaluate_model(model, *rows, settings.by, other or settings.compare, settings.reference)
        report = EvaluationReport(evaluation)
        files = {
            METRICS_FILE: encode_json(evaluation.metrics),
            "evaluation.json": encode_json(evaluation_to_dict(evaluation)),
            "evaluation.html": report.render_html(check.table_label).encode(),
        }
        check.publish_results(table.plan, report.build_blocks(), evaluation.metrics, files)
