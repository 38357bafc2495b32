"""Lays DuckDB views over the Parquet files of some runs.

A missing or damaged file fails the queries that need it, and no others.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import duckdb
import pyarrow as pa

from farm.errors import FarmError
from farm.store import shards
from farm.store.duckdb_filesystem import PREFIX, CheckedFileSystem
from farm.store.manifest import RequiredFile, table_of
from farm.store.queries import one_line_errors
from farm.store.reruns import IDS
from farm.store.runs import UNKNOWN_SWEEP, Run, shown_runs
from farm.store.schema import StudySql, empty_database, safe_sql, table_schemas, views
from farm.store.storage import Storage
from farm.util.hashing import run_tag


def connect(
    storage: Storage, all_runs: Sequence[Run], shown: Sequence[Run]
) -> duckdb.DuckDBPyConnection:
    outside = study_sql(shown)
    database, files = empty_database(outside), CheckedFileSystem(storage)
    schemas = table_schemas(outside)
    database.register_filesystem(files)
    database.execute(f"CREATE MACRO store_file(name) AS {_quote(PREFIX)} || name")

    scans = _Scans(database, storage, files, schemas)
    by_table = defaultdict(list, runs=scans.records(all_runs))
    for run in shown:
        for table, scan in scans.tables(run).items():
            by_table[table].append(scan)
    for table in filter(by_table.get, schemas):
        _replace_table(database, table, by_table[table])

    for prefix in ("", "edited_"):
        vectors = scans.vectors(f"stored.{prefix}reads")
        database.execute(f"CREATE VIEW stored.{prefix}vectors AS FROM {vectors}")
    for view in views():
        database.execute(view.sql)
    for view in views(outside)[len(views()) :]:
        # An older run's view may not fit the newest form of its study's tables.
        with suppress(duckdb.BinderException, duckdb.CatalogException):
            database.execute(view.sql)
    return database


def study_sql(runs: Sequence[Run]) -> StudySql:
    """Gathers the SQL of the runs' outside studies. The newest comes last."""
    by_age = sorted(runs, key=lambda run: run.started)
    return safe_sql(sql for run in by_age for sql in run.study_sql)


def _replace_table(database: duckdb.DuckDBPyConnection, table: str, scans: Sequence[str]) -> None:
    """Puts a view in the empty table's place. A column that a run's files lack is null there."""
    declared = database.sql(f"FROM stored.{table}")
    names = [name.replace('"', '""') for name in declared.columns]
    # Parquet holds JSON as text, and the views cast it.
    nulls = ", ".join(
        f'NULL::{str(kind).replace("JSON", "VARCHAR")} AS "{name}"'
        for name, kind in zip(names, declared.types, strict=True)
    )
    union = " UNION ALL BY NAME FROM ".join([f"SELECT {nulls} WHERE false", *scans])
    database.execute(f"DROP TABLE stored.{table}; CREATE VIEW stored.{table} AS {union}")


class _Scans:
    """Builds the SQL that follows FROM, for each kind of file."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        storage: Storage,
        files: CheckedFileSystem,
        schemas: Mapping[str, pa.Schema],
    ) -> None:
        self._database, self._storage, self._files = database, storage, files
        self._schemas = schemas

    def records(self, runs: Sequence[Run]) -> list[str]:
        intact = [run.record for run in runs if run.status != "damaged"]
        scans = [_scan(intact, ", union_by_name = true")] if intact else []
        latest = shown_runs(runs, ())
        for run in (run for run in runs if run.status == "damaged"):
            if run in latest:
                scans.append(self._failing("runs", run, FarmError(str(run.error))))
            else:
                columns = ("run", "sweep", "status", "error")
                row = ", ".join(f"{_quote(getattr(run, name))} AS {name}" for name in columns)
                scans.append(f"(SELECT {row})")
        return scans

    def tables(self, run: Run) -> dict[str, str]:
        try:
            parts = run.parts(self._storage)
        except FarmError as error:
            return {t: self._failing(t, run, error) for t in self._schemas if t != "runs"}
        by_table = defaultdict(list)
        for part in parts:
            by_table[table_of(part.name)].append(part)
        return {t: self._table(t, run, by_table[t]) for t in self._schemas if t in by_table}

    def vectors(self, reads: str) -> str:
        """Scans the shards that a table of reads names. None is opened until a query needs it."""
        query = f"SELECT shard, min(sweep) FROM {reads} GROUP BY ALL ORDER BY ALL"
        remedy = 'Run the sweep "{}" again, after `farm store verify --repair`.'
        try:
            with one_line_errors():
                sweep_of = dict(self._database.sql(query).fetchall())
            files = (RequiredFile(self._storage, s, remedy.format(sweep_of[s])) for s in sweep_of)
            names = self._files.register(files)
        except FarmError as error:
            names = [self._files.placeholder(error)]
        # DuckDB guesses the row count from the first file. If that is a small one, it builds the
        # join's hash table on the vectors and runs out of memory.
        options = ", filename = 'file', explicit_cardinality = 1e12"
        plain, sequences = ([n for n in names if shards.holds_sequences(n) == s] for s in (0, 1))
        first = self._files.empty_file(shards.SCHEMA)
        scan = f"SELECT *, NULL::INTEGER AS token FROM {_scan([first, *plain], options)}"
        if sequences:
            first = self._files.empty_file(shards.SEQUENCE_SCHEMA)
            scan += f" UNION ALL BY NAME FROM {_scan([first, *sequences], options)}"
        return f"({scan})"

    def _table(self, table: str, run: Run, parts: Sequence[RequiredFile]) -> str:
        # A run's parts have the same columns, so DuckDB opens only the first to find them.
        scan = _scan(self._files.register(parts))
        try:
            with one_line_errors():
                columns = self._database.sql(f"FROM {scan}").columns
        except FarmError as error:
            return self._failing(table, run, error)
        return _renamed(scan, columns, run) if run.same_as else scan

    def _failing(self, table: str, run: Run, error: FarmError) -> str:
        """Returns a scan that raises `error` when read. SQL's own error() can be optimised away."""
        names = [self._files.empty_file(self._schemas[table]), self._files.placeholder(error)]
        # As constants, these let a query for another run or sweep pass the rows by.
        constants = [f"{_quote(run.run)} AS run"]
        constants += [f"{_quote(run.sweep)} AS sweep"] * (run.sweep != UNKNOWN_SWEEP)
        constants += ["'damaged' AS status"] * (table == "runs")
        return f"(SELECT * REPLACE ({', '.join(constants)}) FROM {_scan(names)})"


def _renamed(scan: str, columns: Sequence[str], run: Run) -> str:
    """Shows an earlier run's rows as those of a run that repeated them."""
    old, new = run_tag(run.holder), run_tag(run.run)
    ids = [
        f"if(ends_with({name}, '{old}'), left({name}, -{len(old)}) || '{new}', {name}) AS {name}"
        for name in IDS
        if name in columns
    ]
    return f"(SELECT * REPLACE ({', '.join([f'{_quote(run.run)} AS run', *ids])}) FROM {scan})"


def _scan(names: Iterable[str], options: str = "") -> str:
    paths = ", ".join(_quote(PREFIX + name) for name in names)
    return f"read_parquet([{paths}], hive_partitioning = false{options})"


def _quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
