"""Lays DuckDB views over the Parquet files of some runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import duckdb

from farm.store.folder import Folder
from farm.store.runs import Run
from farm.store.schema import empty_database, table_schemas, views


def connect(
    folder: Folder, every: Sequence[Run], shown: Sequence[Run]
) -> duckdb.DuckDBPyConnection:
    database = empty_database()
    if not isinstance(folder.root, Path):
        from farm.store.remote import RemoteFiles

        database.register_filesystem(RemoteFiles(folder.medium.files))
    base = folder.medium.url(folder.path(""))
    database.execute(f"CREATE MACRO store_file(name) AS {_quote(f'{base}/')} || name")

    files: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for run in shown:
        for entry in folder.walk(f"runs/{run.run}"):
            if entry.name.endswith(".parquet") and not entry.is_hidden:
                files[entry.name.split("/")[2]][run.run].append(entry.name)
    # A run's parts have the same columns, so DuckDB need not open each one to find them.
    scans = {table: [_scan(folder, n) for n in runs.values()] for table, runs in files.items()}
    if every:
        scans["runs"] = [_scan(folder, [run.record for run in every], ", union_by_name = true")]
    for table in filter(scans.get, table_schemas()):
        _replace_table(database, table, scans[table])

    for prefix in ("", "edited_"):
        vectors = _vectors(database, folder, f"stored.{prefix}reads")
        database.execute(f"CREATE VIEW stored.{prefix}vectors AS {vectors}")
    for view in views():
        database.execute(view.sql)
    return database


def _replace_table(database: duckdb.DuckDBPyConnection, table: str, scans: Sequence[str]) -> None:
    """Puts a view in the empty table's place. A column that a run's files lack is null there."""
    declared = database.sql(f"FROM stored.{table}")
    # Parquet holds JSON as text, and the views cast it.
    nulls = ", ".join(
        f'NULL::{str(kind).replace("JSON", "VARCHAR")} AS "{name}"'
        for name, kind in zip(declared.columns, declared.types, strict=True)
    )
    union = " UNION ALL BY NAME FROM ".join([f"SELECT {nulls} WHERE false", *scans])
    database.execute(f"DROP TABLE stored.{table}; CREATE VIEW stored.{table} AS {union}")


def _vectors(database: duckdb.DuckDBPyConnection, folder: Folder, reads: str) -> str:
    """A query for the shards that a table of reads names. A lost shard fails this query alone."""
    nothing = "SELECT 0 AS layer, '' AS key, []::FLOAT[] AS vector, '' AS file"
    users = database.sql(f"SELECT shard, min(sweep) FROM {reads} GROUP BY ALL ORDER BY ALL")
    if not (sweeps := dict(users.fetchall())):
        return f"{nothing} WHERE false"
    # DuckDB guesses the row count from the first file. If that is a small one, it builds the
    # join's hash table on the vectors and runs out of memory.
    scan = _scan(folder, sweeps, ", filename = 'file', explicit_cardinality = 1e12")
    present = {n for model in {s.rpartition("/")[0] for s in sweeps} for n in folder.files(model)}
    lost = next((shard for shard in sweeps if shard not in present), None)
    if lost is None:
        try:
            database.execute(f"DESCRIBE FROM {scan}")
            return f"FROM {scan}"
        except duckdb.Error:
            lost = next(iter(sweeps))
    message = f'{folder.root}/{lost} is missing or damaged. Run the sweep "{sweeps[lost]}" again.'
    return f"{nothing} WHERE error({_quote(message)})"


def _scan(folder: Folder, names: Iterable[str], options: str = "") -> str:
    paths = ", ".join(_quote(folder.medium.pattern(folder.path(name))) for name in names)
    return f"read_parquet([{paths}], hive_partitioning = false{options})"


def _quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
