"""Reads the SQL that defines every table and view: that of `schemas/`, and each study's own.

A run keeps the SQL of its studies from outside the package, so that its store opens without them.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from farm.errors import FarmError, first_line

PACKAGE = Path(__file__).parents[1]
MACROS = PACKAGE / "schemas/macros.sql"
RUN_COLUMNS = "sweep VARCHAR, run VARCHAR, study VARCHAR, model VARCHAR, "
WITHOUT_VIEWS = ("reads", "edited_reads", "choices")
STATEMENT = re.compile(
    r"(?P<comments>(?:\s|--.*\n)*)CREATE\s+(?:TABLE\s+stored\.(?P<table>\w+)|VIEW\s+(?P<view>\w+)\s+AS)\b",
    re.IGNORECASE,
)
AS = re.compile(rb"as\b", re.IGNORECASE)
GENERATORS = ("unnest", "range", "generate_series")

StudySql = tuple[str, ...]
"""The `schema_sql` of some outside studies, oldest first."""


@dataclass(frozen=True)
class Definition:
    name: str
    """A table's name starts with `stored.`"""
    sql: str
    description: str = ""
    key: tuple[str, ...] = ()


def parse(sql: str) -> dict[str, Definition]:
    """Finds the tables and views of some SQL, by name, with all that they get by default."""
    definitions = {}
    for statement in duckdb.extract_statements(sql):
        if not (head := STATEMENT.match(text := statement.query)):
            raise duckdb.Error("it may only CREATE TABLE stored.NAME (...) and CREATE VIEW NAME AS")
        name = (head["table"] or head["view"]).lower()
        if head["table"]:
            uncommented = re.sub("--.*", "", text)
            if not re.search(r"[(,]\s*run\s|\sAS\s+SELECT", uncommented, re.IGNORECASE):
                text = text[head.end("comments") :].replace("(", f"({RUN_COLUMNS}", 1)
            definitions[f"stored.{name}"] = Definition(f"stored.{name}", text)
            text = f"CREATE VIEW {name} AS FROM stored.{name}"
        if name not in WITHOUT_VIEWS or head["view"]:
            about = re.search(r"(?:-- *(.*)\n)?(?:-- *Key: (.*)\n)?\Z", head["comments"])
            description, key = about.groups("") if about else ("", "")
            definitions.pop(name, None)  # It must come after the views that it reads.
            definitions[name] = Definition(name, text, description, tuple(re.findall(r"\w+", key)))
    return definitions


@cache
def _built_in_sql() -> list[str]:
    patterns = ["schemas/core", "schemas/edits", "studies/*/schema", "schemas/migrations"]
    paths = (path for pattern in patterns for path in sorted(PACKAGE.glob(f"{pattern}.sql")))
    return [path.read_text(encoding="utf-8") for path in paths]


@cache
def _definitions(outside: StudySql) -> dict[str, Definition]:
    definitions = dict(_definitions(())) if outside else parse("\n".join(_built_in_sql()))
    for sql in reversed(outside):  # The newest form of a name counts, and older views may read it.
        definitions |= {name: new for name, new in parse(sql).items() if name not in definitions}
    return definitions


def views(outside: StudySql = ()) -> list[Definition]:
    return [view for view in _definitions(outside).values() if "." not in view.name]


def empty_database(outside: StudySql = (), **config: bool) -> duckdb.DuckDBPyConnection:
    """Makes a database in memory, with the macros and with every stored table empty."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False, **config})
    database.execute("SET TimeZone = 'UTC'; CREATE SCHEMA stored")
    database.execute(MACROS.read_text(encoding="utf-8"))
    for name, table in _definitions(outside).items():
        if "." in name:
            database.execute(table.sql)
    return database


@cache
def table_schemas(outside: StudySql = ()) -> dict[str, pa.Schema]:
    with empty_database(outside) as database:
        tables = database.sql("SELECT table_name FROM duckdb_tables()").fetchall()
        return {t: database.sql(f"FROM stored.{t}").to_arrow_table().schema for (t,) in tables}


def outside_sql(by_kind: dict[str, str]) -> StudySql:
    """Checks the `schema_sql` of a sweep's kinds of study, and returns what a run must keep."""
    kept: list[str] = []
    for kind, sql in by_kind.items():
        if sql and sql not in (*kept, *_built_in_sql()):
            try:
                _check(sql, tuple(kept))
            except duckdb.Error as error:
                cause = first_line(error)
                raise FarmError(f"{kind}: its schema_sql is wrong ({cause}).") from error
            kept.append(sql)
    return tuple(kept)


def safe_sql(stored: Iterable[str]) -> StudySql:
    """Keeps the SQL from a store that passes the check, as anyone may have written the store."""
    kept = []
    for sql in stored:
        with suppress(duckdb.Error):
            _check(sql, ())
            kept.append(sql)
    return tuple(kept)


@cache
def _check(sql: str, others: StudySql) -> None:
    """Raises DuckDB's error unless the SQL runs, and can reach no file and no network."""
    if taken := parse(sql).keys() & _definitions(others).keys():
        raise duckdb.Error(f'the name "{min(taken)}" is taken')
    for definition in parse(sql).values():
        _refuse_outside_reads(definition)
    with empty_database((sql,), enable_external_access=False) as database:
        for prefix in ("", "edited_"):
            columns = "file VARCHAR, layer INTEGER, key VARCHAR, vector FLOAT[], token INTEGER"
            database.execute(f"CREATE TABLE stored.{prefix}vectors ({columns})")
        database.execute("CREATE MACRO store_file(name) AS name")
        for view in views((sql,)):
            database.execute(view.sql)
        for name in parse(sql):
            database.execute(f"FROM {name}").fetchall()


def _refuse_outside_reads(definition: Definition) -> None:
    """Refuses table functions, which could tell a sandbox from a user's database."""
    text = definition.sql.encode()
    starts = [at for at, _ in duckdb.tokenize(definition.sql) if AS.match(text, at)]
    if "." in definition.name:
        if starts:
            raise duckdb.Error("a table may only list its columns")
        return
    with duckdb.connect() as database:
        query = "SELECT json_serialize_sql(?::VARCHAR)"
        ((tree,),) = database.execute(query, [text[starts[0] + 2 :].decode()]).fetchall()

    def refuse(node: dict[str, Any]) -> dict[str, Any]:
        is_call = node.get("type") == "TABLE_FUNCTION"
        if node.get("error") or (is_call and node["function"]["function_name"] not in GENERATORS):
            raise duckdb.Error(f"a view may only SELECT from views and {', '.join(GENERATORS)}")
        return node

    json.loads(tree, object_hook=refuse)
