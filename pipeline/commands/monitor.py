"""Measure how far a table has drifted from a saved model's training rows.

  hedgerules monitor model=out/model.json data.path=july.csv output=drift
  hedgerules monitor model=models:/credit@champion data.path=july/ reference=june/ output=drift

It needs no labels and no training table. It gives the population stability index (PSI) of the score and of each column
that the rules use, and how often each rule fires, and writes drift.json and drift.html. A column has drifted when its
PSI reaches `limit`, or the share of a tail, a rare value or a rule's cases changes sharply, by more than chance.
`reference` names a table to compare with in place of the training rows. `date`, such as 2026-04, places the
result on the model's lines in MLflow. Its default is a date in data.path, or else now.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fuzzy_core.errors import InputError
from fuzzy_core.model.model import Model
from fuzzy_core.monitoring.drift import PSI_LIMIT, BlockReader, DriftResult, measure_drift, replace_reference
from fuzzy_core.shards import Shards
from pipeline.commands._checks import start_model_check
from pipeline.commands._common import encode_json
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import EngineSettings, TrackingSettings
from pipeline.console import log_warnings
from pipeline.data import DataSettings, ScoringReader, TablePart, TablePlan, create_scoring_reader, plan_table
from pipeline.distributed.engine import EngineManager
from pipeline.model_io import load_versioned_model
from pipeline.progress import log_compilation
from pipeline.report.drift import build_drift_blocks, drift_to_dict, render_drift_html
from pipeline.scoring import ScoringDiagnostics


@dataclass(kw_only=True)
class Settings:
    model: str
    data: DataSettings
    output: str | None = None
    reference: str | None = None
    date: str | None = None
    limit: float = PSI_LIMIT
    engine: EngineSettings
    tracking: TrackingSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    if not (path := settings.data.path):
        raise InputError("monitor needs data.path=, the table of new rows.")
    versioned = load_versioned_model(settings.model, settings.tracking)
    model = versioned.model
    if model.reference is None and not settings.reference:
        raise InputError(
            f"{settings.model} has no counts of its training rows. Add "
            "reference=TABLE, the table that it was trained on or another to compare with, or train it again."
        )
    with start_model_check("monitor", versioned, path, settings, reference=settings.reference) as check:
        plan = plan_table(settings.data)
        with log_compilation(), EngineManager() as engines:
            if settings.reference:
                reference_plan = plan_table(replace(settings.data, path=settings.reference))
                model = replace_reference(model, *_open_drift_input(reference_plan, model, engines, settings.engine))
            drift = measure_drift(model, *_open_drift_input(plan, model, engines, settings.engine), settings.limit)
        log_warnings([*plan.warnings, *ScoringDiagnostics(anomalies=drift.oddities).iter_warnings()])
        files = {
            "drift.json": encode_json(drift_to_dict(drift)),
            "drift.html": render_drift_html(drift, check.table_label).encode(),
        }
        check.publish_results(plan, build_drift_blocks(drift), _get_drift_metrics(drift), files)


def _open_drift_input(
    plan: TablePlan, model: Model, engines: EngineManager, settings: EngineSettings
) -> tuple[Shards[TablePart], BlockReader]:
    engine = engines.select_engine(settings, plan.estimated_rows, len(model.used_columns), streamed=True)
    parts = engine.create_shards(plan.split_into_parts(engine.shard_count))
    return parts, partial(_iter_encoded_batches, create_scoring_reader(plan, model, (), parts), model)


def _iter_encoded_batches(reader: ScoringReader, model: Model, part: TablePart) -> Iterator[np.ndarray]:
    return (model.encode_batch(inputs) for inputs, _ in reader.read_batches(part))


def _get_drift_metrics(drift: DriftResult) -> dict[str, float]:
    metrics = {
        "rows": drift.rows,
        "score_psi": drift.score_psi,
        "max_psi": max(drift.psi.values(), default=0),
        "drifted_columns": len(drift.drifted),
        "drifted_rules": sum(shift.drifted for shift in drift.rule_shifts),
    }
    metrics |= {} if drift.mean_score is None else {"mean_score": drift.mean_score}
    return metrics | {f"psi/{name}": psi for name, psi in drift.psi.items()}
