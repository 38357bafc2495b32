"""Runs a user's SQL, and returns a frame or raises a one-line error."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb
import polars as pl

from farm.errors import FarmError

# What CREATE makes lives in memory, and PIVOT is a MULTI.
HARMLESS = ("SELECT", "EXPLAIN", "SET", "CREATE", "MULTI")
# COPY can stand inside a SELECT, and with OVERWRITE it empties the folder that it is aimed at.
WRITER = re.compile(rb'copy\b|"?enable_(logging|profiling)\b', re.IGNORECASE)
# DuckDB wraps what a file system raises in its type and its traceback.
WRAPPED = re.compile(r"\b(?:Farm|Lost)Error: (.*)")


def query_frame(
    connection: duckdb.DuckDBPyConnection, query: str, parameters: Sequence[object] = ()
) -> pl.DataFrame:
    with one_line_errors():
        _refuse_writes(connection, query)
        result = connection.sql(query, params=parameters or None)
        if result is None:
            raise FarmError("The query gives no rows. End it with a SELECT.")
        # Polars has no type for an interval of months, days and microseconds.
        casts = ["::VARCHAR" if "INTERVAL" in str(kind) else "" for kind in result.types]
        columns = ", ".join(f"#{n}{cast} AS c{n}" for n, cast in enumerate(casts, start=1))
        table = result.project(columns).to_arrow_table()
        return pl.DataFrame(table.rename_columns(list(_unique_names(result.columns))))


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pl.exceptions.PolarsError) as error:
        if ours := WRAPPED.search(str(error)):
            raise FarmError(ours[1]) from error
        # What follows the blank line is a copy of the query, marked up for a terminal.
        raise FarmError(" ".join(str(error).partition("\n\nLINE")[0].split())) from error


def _refuse_writes(connection: duckdb.DuckDBPyConnection, query: str) -> None:
    """Refuses a query that could write files. This guards against accidents, and is no sandbox."""
    kinds = {statement.type.name for statement in connection.extract_statements(query)}
    text, tokens = query.encode(), duckdb.tokenize(query)
    if kinds.difference(HARMLESS) or any(WRITER.match(text, start) for start, _ in tokens):
        raise FarmError(
            "A query may only read. To save a result, redirect the output of --format csv or json; "
            'a column called "copy" needs its quotes.'
        )


def _unique_names(names: Sequence[str]) -> Iterator[str]:
    """Numbers repeated column names, as a join of two views has: a second `run` is `run:1`."""
    counts: Counter[str] = Counter()
    for name in names:
        yield f"{name}:{counts[name]}" if counts[name] else name
        counts[name] += 1
