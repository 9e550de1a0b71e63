"""Run a SQL query on an Arrow table, loaded as table `t` into SQLite, DuckDB or PostgreSQL."""

import sqlite3
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pytest

DATABASES = [
    "sqlite",
    "duckdb",
    pytest.param("postgresql utf8", marks=pytest.mark.system),
    pytest.param("postgresql bytes", marks=pytest.mark.system),
]
POSTGRESQL_TYPES = {
    pa.types.is_boolean: "BOOLEAN",
    pa.types.is_integer: "BIGINT",
    pa.types.is_float32: "REAL",
    pa.types.is_floating: "DOUBLE PRECISION",
    pa.types.is_decimal: "NUMERIC(18, 3)",
    pa.types.is_date: "DATE",
    lambda type_: pa.types.is_timestamp(type_) and type_.tz: "TIMESTAMPTZ",
    pa.types.is_timestamp: "TIMESTAMP",
    pa.types.is_time: "TIME",
}


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


def run_sqlite_query(table, query):
    def to_sqlite_value(cell):
        return cell if isinstance(cell, int | float | None) else float(cell) if hasattr(cell, "as_tuple") else str(cell)

    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE t ({', '.join(map(quote_identifier, table.column_names))})")
        rows = [list(map(to_sqlite_value, row.values())) for row in table.to_pylist()]
        connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * table.num_columns)})", rows)
        return pd.read_sql(query, connection)


def run_duckdb_query(table, query):
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.from_arrow(table).create("t")
        return connection.execute(query).df()


def run_postgresql_query(connection_string, table, query):
    import psycopg

    types = [
        next((name for matches, name in POSTGRESQL_TYPES.items() if matches(type_)), "TEXT")
        for type_ in table.schema.types
    ]
    columns = ", ".join(
        f"{quote_identifier(name)} {type_}" for name, type_ in zip(table.column_names, types, strict=True)
    )
    with psycopg.connect(connection_string, options="-c timezone=Asia/Tokyo -c datestyle=ISO,MDY") as connection:
        connection.execute(f"CREATE TEMPORARY TABLE t ({columns})")
        with connection.cursor().copy("COPY t FROM STDIN") as copy:
            for row in table.to_pylist():
                copy.write_row(list(row.values()))
        result = connection.execute(query)
        return pd.DataFrame(result.fetchall(), columns=[column.name for column in result.description])
