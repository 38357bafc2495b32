"""Prints the result of a query."""

import json
import math
import re
import sys
from collections.abc import Iterable
from decimal import Decimal

import polars as pl
import polars.selectors as cs
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from farm.cli.options import Format
from farm.errors import printable, printable_lines
from farm.store.schema import Definition

TABLE_ROWS = 1000
LIST_ITEMS = 4
FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def views_frame(views: Iterable[Definition]) -> pl.DataFrame:
    return pl.DataFrame(
        {"view": view.name, "key": ", ".join(view.key), "holds": view.description}
        for view in sorted(views, key=lambda view: view.name)
    )


def print_frame(frame: pl.DataFrame, output: Format, *, sizes: bool = False) -> None:
    """`sizes` spells the columns that are counts of bytes, in a table."""
    if output == "table":
        for name in (name for name in frame.columns if sizes and name.endswith("bytes")):
            spelled = frame.with_columns(pl.col(name).map_elements(decimal, pl.String))
            frame = spelled.rename({name: name.replace("bytes", "size")})
        print_table(frame)
    elif output == "json":
        print(json.dumps(_plain(frame.to_dicts()), default=str))
    else:
        as_text = (
            (cs.nested() | cs.duration() | cs.binary()).as_expr().map_batches(_as_text, pl.String)
        )
        frame = frame.with_columns(as_text)
        if output == "spreadsheet":
            frame = frame.with_columns(cs.string().str.replace(FORMULA, "'$0"))
            frame = frame.rename(lambda name: re.sub(FORMULA, r"'\g<0>", name))
        text = frame.write_csv(include_bom=output == "spreadsheet")
        sys.stdout.write(printable_lines(text) if sys.stdout.isatty() else text)


def print_table(frame: pl.DataFrame) -> None:
    columns = [
        Column(
            Text(printable(name)), justify="right" if kind.is_numeric() else "left", overflow="fold"
        )
        for name, kind in frame.schema.items()
    ]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in frame.head(TABLE_ROWS).iter_rows():
        table.add_row(*(Text(_cell(value)) for value in row))
    # Only a terminal has a width to fold the rows to.
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)
    if len(frame) > TABLE_ROWS:
        print(
            f"... and {len(frame) - TABLE_ROWS:,} more rows; --format csv or json gives them all."
        )


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    if isinstance(value, list):
        rest = [f"... {len(value):,} in all"] if len(value) > LIST_ITEMS else []
        return f"[{', '.join([*map(_cell, value[:LIST_ITEMS]), *rest])}]"
    return printable_lines(str(value))


def _plain(value: object) -> object:
    """`value` in JSON's types, which have no infinity and no NaN."""
    match value:
        case list():
            return [_plain(each) for each in value]
        case dict():
            return {str(key): _plain(each) for key, each in value.items()}
        case Decimal():  # DuckDB gives every sum of integers as one.
            return int(value) if value == int(value) else float(value)
        case float() if not math.isfinite(value):
            return None
    return value


def _as_text(column: pl.Series) -> pl.Series:
    def text(value: object) -> str:
        return json.dumps(_plain(value), default=str) if column.dtype.is_nested() else str(value)

    return pl.Series([None if v is None else text(v) for v in column.to_list()], dtype=pl.String)
