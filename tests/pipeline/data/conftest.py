from types import SimpleNamespace
from typing import NamedTuple

import pyarrow as pa
import pytest

from fuzzy_core.dataset.columns import Column
from pipeline.data import DataSettings, open_table, plan_table


class ReadResult(NamedTuple):
    columns: dict
    schema: pa.Schema
    notices: str
    shard_rows: list


def collect_rows(source):
    return pa.Table.from_batches(source.iter_batches(source.schema.names), source.schema)


@pytest.fixture(scope="session")
def gather():
    def gather_shards(shards, plan):
        tables = shards.map(collect_rows)
        combined = pa.concat_tables(tables)  # Fails unless every shard has the same schema.
        return ReadResult(
            combined.to_pydict(), combined.schema, "\n".join(plan.warnings), [len(table) for table in tables]
        )

    return gather_shards


@pytest.fixture(scope="session")
def read(gather):
    """Return a function that reads every row of the table at a path, as training does."""

    def read_path(path, shards=1, **settings):
        plan = plan_table(DataSettings(path and str(path), **settings))
        return gather(open_table(plan, shards=shards), plan)

    return read_path


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(scope="session")
def model_of():
    """Return a factory of stub models with only the attributes that the readers use."""

    def make(classes=("bad", "good"), **kinds):
        columns = [Column(name, kind) for name, kind in kinds.items()]
        return SimpleNamespace(columns=columns, used_columns=list(kinds), classes=classes, exposure=None, offset=None)

    return make
