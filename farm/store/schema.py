"""Reads the SQL in `schemas/`, which is the one definition of every table and view."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa

SCHEMAS = Path(__file__).parents[1] / "schemas"


@dataclass(frozen=True)
class View:
    name: str
    description: str
    key: tuple[str, ...]
    sql: str


@cache
def views() -> list[View]:
    found = []
    for path in sorted((SCHEMAS / "views").glob("*.sql")):
        sql = path.read_text(encoding="utf-8")
        description, key = re.findall(r"\A-- (.*)\n-- Key: (.*)", sql)[0]
        found.append(View(path.stem, description, tuple(key.split(", ")), sql))
    return found


def empty_database() -> duckdb.DuckDBPyConnection:
    """A database in memory, with the macros and with every stored table empty."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("SET TimeZone = 'UTC'; CREATE SCHEMA stored")
    for path in [*sorted((SCHEMAS / "stored").glob("*.sql")), SCHEMAS / "macros.sql"]:
        database.execute(path.read_text(encoding="utf-8"))
    return database


@cache
def table_schemas() -> dict[str, pa.Schema]:
    with empty_database() as database:
        names = database.sql("SELECT table_name FROM duckdb_tables()").fetchall()
        return {
            name: database.sql(f"FROM stored.{name}").to_arrow_table().schema for (name,) in names
        }
