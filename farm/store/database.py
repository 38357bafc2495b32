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
        vectors = _vectors(database, folder, f"stored.{prefix}reads")
        database.execute(f"CREATE VIEW stored.{prefix}vectors AS {vectors}")
    for view in views():
        database.execute(view.sql)
    return database


def _vectors(database: duckdb.DuckDBPyConnection, folder: Folder, reads: str) -> str:
    """A query for the shards that a table of reads names. A lost shard fails this query alone."""
    nothing = "SELECT 0 AS layer, '' AS key, []::FLOAT[] AS vector, '' AS file"
    users = database.sql(f"SELECT shard, min(sweep) FROM {reads} GROUP BY ALL ORDER BY ALL")
    if not (sweeps := dict(users.fetchall())):
        return f"{nothing} WHERE false"
    # DuckDB guesses the row count from the first file. If that is a small one, it builds the
    # join's hash table on the vectors and runs out of memory.
    scan = _scan(folder, sweeps, ", filename = 'file', explicit_cardinality = 1e12")
    lost = next((shard for shard in sweeps if not (folder.root / shard).is_file()), None)
    if lost is None:
        try:
            database.execute(f"DESCRIBE FROM {scan}")
            return f"FROM {scan}"
        except duckdb.Error:
            lost = next(iter(sweeps))
    message = (
        f"{folder.root / lost} is missing or damaged. If it is there, delete it; "
        f'then run the sweep "{sweeps[lost]}" again.'
    )
    return f"{nothing} WHERE error({_quote(message)})"


def _scan(folder: Folder, names: Iterable[str], options: str = "") -> str:
    paths = ", ".join(_quote(glob.escape(f"{folder.root}/{name}")) for name in names)
    return f"read_parquet([{paths}], hive_partitioning = false{options})"


def _quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
