"""Change a saved model: its rules, the names of its words, or its threshold or costs.

  hedgerules rules model=out/model.json format=yaml output=rules.yaml      # then edit the file
  hedgerules edit model=out/model.json rules=rules.yaml data.path=loans.csv output=edited.json
  hedgerules edit model=out/model.json threshold.default=0.2 output=cautious.json
  hedgerules edit model=out/model.json costs.default.repaid=5 output=cautious.json

Changed rules need data.path, where their weights are fitted (unless refit=false) and their cases counted. The model is
scored before and after on data.path and on data.test_path. retrain=true learns afresh instead, with the model's
settings and columns: pinned rules and fixed weights stay, and deleted rules stay out.
costs.TRUE.CHOSEN is the cost of one mistake, by default 1; costs={} goes back to the likeliest class.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from fuzzy_core import estimator_class
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.editing.reader import RuleEdit, read_rules_file
from fuzzy_core.editing.refit import has_rule_changes, refit_edited_rules
from fuzzy_core.editing.terms import restore_columns
from fuzzy_core.errors import InputError
from fuzzy_core.estimators.retraining import carry_settings, describe_carried
from fuzzy_core.evaluation.metrics import compute_metrics
from fuzzy_core.export.document import export_text
from fuzzy_core.model.coalitions import lacks_rule_means
from fuzzy_core.model.model import Model, redact_unused_columns
from fuzzy_core.model.row_filter import extend_row_filter
from fuzzy_core.model.serialization import serialize_model
from pipeline.commands._common import LabeledTable
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import EngineSettings, TrackingSettings
from pipeline.console import log_warnings
from pipeline.data import DataSettings, open_table, open_test_rows
from pipeline.distributed.engine import EngineManager
from pipeline.model_io import load_model, resolve_output_file
from pipeline.progress import log_compilation
from pipeline.training.fitting import carry_plan, list_key_columns
from pipeline.training.output import format_comparison_table, format_weight_note


@dataclass(kw_only=True)
class Settings:
    model: str
    output: str
    rules: str | None = None
    refit: bool = True
    retrain: bool = False
    threshold: float | dict[str, float] | None = None
    costs: dict[str, dict[str, float]] | None = None
    data: DataSettings
    engine: EngineSettings
    tracking: TrackingSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    sets_decision = settings.threshold is not None or settings.costs is not None
    if not (settings.rules or settings.retrain or sets_decision):
        raise InputError("edit needs something to change: rules=FILE, threshold.CLASS=P or costs.TRUE.CHOSEN=COST.")
    data, original = settings.data, load_model(settings.model, settings.tracking)
    output = resolve_output_file(settings.output, [settings.model, settings.rules, data.path, data.test_path])
    model = original.with_decision(settings.threshold, settings.costs) if sets_decision else original
    with log_compilation(), EngineManager() as engines:
        paths = {"data.path": data.path, "data.test_path": data.test_path}
        tables = {key: LabeledTable.open(p, data, model, engines, settings.engine) for key, p in paths.items() if p}
        restore = partial(_profile_columns, tables["data.path"]) if data.path else None
        edit = read_rules_file(settings.rules, model, restore) if settings.rules else RuleEdit(model, [])
        model = redact_unused_columns(_apply_edit(edit, original, tables.get("data.path"), settings))
        scores = {
            f"{stage}, on {key}": compute_metrics(version, *table.open_rows(version)).to_dict()
            for key, table in tables.items()
            for stage, version in (("Before", original), ("After", model))
        }
    output.write_bytes(serialize_model(model))
    weights = {table.plan.roles.weight for table in tables.values()}
    comparison = [format_comparison_table(list(scores.items())), *format_weight_note(weights), ""] if scores else []
    print(export_text(model), *comparison, f"Saved {output}.", sep="\n")


def _profile_columns(table: LabeledTable, model: Model, names: Mapping[str, Collection[str]]) -> Model:
    """Restore the profiles and default words of the columns `names` from `table`, for new rules that use them."""
    roles, engine = dataclasses.replace(table.plan.roles.for_scoring(), is_regression=model.is_regression), table.engine
    reduced = replace(model, columns=tuple(c for c in model.columns if c.name in {*names, *model.used_columns}))
    shards = open_test_rows(table.plan, reduced, roles, engine.create_shards, engine.shard_count, all_columns=True)
    return restore_columns(model, names, shards, roles)


def _apply_edit(edit: RuleEdit, original: Model, table: LabeledTable | None, settings: Settings) -> Model:
    adds_means = table and not settings.refit and lacks_rule_means(edit.model)  # Reasons need them. No score changes.
    if not (settings.retrain or adds_means or has_rule_changes(edit, original)):
        return edit.model
    if table is None:
        raise InputError("New or changed rules need data.path=, the table on which they are weighed and counted.")
    if settings.retrain:
        return _retrain_model(edit.model, table)
    shards, roles = table.open_rows(edit.model, list_key_columns(edit.model, table.plan))
    model, warnings = refit_edited_rules(edit, shards, roles, settings.refit)
    log_warnings(warnings)
    return model


def _retrain_model(model: Model, table: LabeledTable) -> Model:
    """Fit a new model on `table` with the settings and input columns of `model`."""
    plan = dataclasses.replace(carry_plan(table.plan, model, {}), is_regression=model.is_regression)
    carried = carry_settings(dict.fromkeys(model.settings), model)
    estimator = estimator_class(model.learner)(**model.settings | carried)
    carried = {name: value for name, value in carried.items() if value != estimator.fallback_settings.get(name)}
    shards = open_table(plan, table.engine.create_shards, table.engine.shard_count)
    estimator.fit_shards(shards, plan.roles)
    seen_rows = estimator.model_.seen_rows
    if model.seen_rows and carried.get("pinned"):  # A pinned rule may have been learned from the old model's rows.
        rows, names = load_labeled_data(shards, plan.roles).shards, [column.name for column in estimator.model_.columns]
        seen_rows = extend_row_filter(model.seen_rows, rows, estimator.summary_.rows, names)
    log_warnings([*describe_carried(carried, plan.roles, model), *estimator.summary_.notices])
    return replace(estimator.model_, phrasing=model.phrasing, seen_rows=seen_rows)
