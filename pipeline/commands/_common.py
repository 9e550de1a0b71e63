"""Shared parts of the commands on a saved model: labeled input and JSON output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.model.model import Model
from fuzzy_core.shards import Shards
from pipeline.config.schema import EngineSettings
from pipeline.console import log_warnings
from pipeline.data import DataSettings, TablePlan, open_test_rows, plan_table
from pipeline.distributed.engine import Engine, EngineManager


def encode_json(content: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


@dataclass(frozen=True)
class LabeledTable:
    plan: TablePlan
    engine: Engine

    @classmethod
    def open(
        cls, path: str, data: DataSettings, model: Model, engines: EngineManager, engine: EngineSettings
    ) -> LabeledTable:
        """Plan the table at `path`. `data.target`, `data.exposure` and `data.offset` default to the model's."""
        data = replace(data, target=data.target or model.target, exposure=data.exposure or model.exposure)
        plan = plan_table(replace(data, offset=data.offset or model.offset), path)
        return cls(plan, engines.select_engine(engine, plan.estimated_rows, len(model.columns), is_scoring=True))

    def open_rows(
        self, model: Model, extra_columns: Sequence[str] = (), other: Model | None = None
    ) -> tuple[Shards[Source], ColumnRoles]:
        roles = replace(self.plan.roles.for_scoring(), is_regression=model.is_regression)
        logged = set(self.plan.warnings)
        shards = open_test_rows(
            self.plan,
            model,
            roles,
            self.engine.create_shards,
            self.engine.shard_count,
            extra_columns=extra_columns,
            other=other,
        )
        log_warnings([message for message in self.plan.warnings if message not in logged])
        return shards, roles
