"""Lays DuckDB views over the Parquet files of some runs."""

import glob
from collections.abc import Iterable, Sequence

import duckdb

from farm.store.folder import Folder
from farm.store.runs import Run
from farm.store.schema import empty_database, table_schemas, views


def connect(
    folder: Folder, every: Sequence[Run], shown: Sequence[Run]
) -> duckdb.DuckDBPyConnection:
    database = empty_database()
    database.execute(f"CREATE MACRO store_file(name) AS {_quote(f'{folder.root}/')} || name")
    for table in table_schemas():
        runs = every if table == "runs" else shown
        if files := [name for run in runs for name in folder.files(f"runs/{run.run}/{table}")]:
            database.execute(f"DROP TABLE stored.{table}")
            database.execute(f"CREATE VIEW stored.{table} AS FROM {_scan(folder, files)}")

    for prefix in ("", "edited_"):
        _add_vectors(database, folder, f"stored.{prefix}vectors", reads=f"stored.{prefix}reads")
    for view in views():
        database.execute(view.sql)
    return database


def _add_vectors(
    database: duckdb.DuckDBPyConnection, folder: Folder, name: str, *, reads: str
) -> None:
    shards = sorted(
        row[0] for row in database.sql(f"SELECT DISTINCT shard FROM {reads}").fetchall()
    )
    if shards:
        # DuckDB guesses the row count from the first file. If that is a small one, it builds the
        # join's hash table on the vectors and runs out of memory.
        scan = _scan(folder, shards, ", filename = 'file', explicit_cardinality = 1e12")
        database.execute(f"CREATE VIEW {name} AS FROM {scan}")
    else:
        columns = "layer INTEGER, key VARCHAR, vector FLOAT[], file VARCHAR"
        database.execute(f"CREATE TABLE {name} ({columns})")


def _scan(folder: Folder, names: Iterable[str], options: str = "") -> str:
    paths = ", ".join(_quote(glob.escape(f"{folder.root}/{name}")) for name in names)
    return f"read_parquet([{paths}], hive_partitioning = false{options})"


def _quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
