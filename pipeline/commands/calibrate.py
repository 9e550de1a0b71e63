"""Give a saved model conformal prediction sets, from labelled rows that it has never seen.

  hedgerules calibrate model=out/model.json data.path=held_out.csv level=0.9 output=calibrated.json

`predict` then adds `in_set_<class>` for each class, and the true class is in the set for at least `level` of rows like
these. by_class=true makes that hold within each class, which matters when one is rare. With no rows to spare, train
with learner.conformal_level=0.9 instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.conformal import calibrate_conformal, check_not_training_data
from fuzzy_core.export.document import describe_inference
from fuzzy_core.model.decision import CoverageLevel
from fuzzy_core.model.serialization import serialize_model
from pipeline.commands._common import LabeledTable
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import EngineSettings, TrackingSettings
from pipeline.data import DataSettings
from pipeline.distributed.engine import EngineManager
from pipeline.model_io import load_model, resolve_output_file
from pipeline.progress import log_compilation
from pipeline.training.fitting import list_key_columns


@dataclass(kw_only=True)
class Settings:
    model: str
    output: str
    level: CoverageLevel = 0.9
    by_class: bool = False
    data: DataSettings
    engine: EngineSettings
    tracking: TrackingSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    if not settings.data.path:
        raise InputError("calibrate needs data.path=, a table of labelled rows that the model has never seen.")
    model = load_model(settings.model, settings.tracking)
    output = resolve_output_file(settings.output, [settings.model, settings.data.path])
    with log_compilation(), EngineManager() as engines:
        table = LabeledTable.open(settings.data.path, settings.data, model, engines, settings.engine)
        shards, roles = table.open_rows(model, list_key_columns(model, table.plan))
        check_not_training_data(model, shards, roles)
        model = calibrate_conformal(model, shards, roles, settings.level, settings.by_class)
    output.write_bytes(serialize_model(model))
    print(describe_inference(model)[-1], f"Saved {output}.", sep="\n")
