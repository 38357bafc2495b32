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
from rich.table import Table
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
    """Prints a frame. With `sizes`, a table shows columns of bytes in units such as MB."""
    if output == "table":
        for name in (name for name in frame.columns if sizes and name.endswith("bytes")):
            spelled = frame.with_columns(pl.col(name).map_elements(decimal, pl.String))
            frame = spelled.rename({name: name.replace("bytes", "size")})
        print_table(frame)
    elif output == "json":
        print(json.dumps(_jsonable(frame.to_dicts()), default=str))
    else:
        not_for_csv = (cs.nested() | cs.duration() | cs.binary()).as_expr()
        frame = frame.with_columns(not_for_csv.map_batches(_as_text, pl.String))
        if output == "spreadsheet":
            frame = frame.with_columns(cs.string().str.replace(FORMULA, "'$0"))
            frame = frame.rename(lambda name: re.sub(FORMULA, r"'\g<0>", name))
        text = frame.write_csv(include_bom=output == "spreadsheet")
        sys.stdout.write(printable_lines(text) if sys.stdout.isatty() else text)


def print_table(frame: pl.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, kind in frame.schema.items():
        header, is_number = Text(printable(name)), kind.is_numeric()
        table.add_column(header, justify="right" if is_number else "left", overflow="fold")
    for row in frame.head(TABLE_ROWS).iter_rows():
        table.add_row(*(Text(_format_cell(value)) for value in row))
    # Only a terminal has a width to fold the rows to.
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)
    if (hidden := len(frame) - TABLE_ROWS) > 0:
        print(f"... and {hidden:,} more rows; --format csv or json gives them all.")


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    if isinstance(value, list):
        rest = [f"... {len(value):,} in all"] if len(value) > LIST_ITEMS else []
        return f"[{', '.join([*map(_format_cell, value[:LIST_ITEMS]), *rest])}]"
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(_format_cell(f"{k}: ") + _format_cell(v) for k, v in value.items())
            + "}"
        )
    return printable_lines(str(value))


def _jsonable(value: object) -> object:
    """Converts `value` to JSON's types, which have no infinity and no NaN."""
    match value:
        case list():
            return [_jsonable(item) for item in value]
        case dict():
            return {str(key): _jsonable(item) for key, item in value.items()}
        case Decimal():  # DuckDB gives every sum of integers as one.
            return int(value) if value == int(value) else float(value)
        case float() if not math.isfinite(value):
            return None
    return value


def _as_text(column: pl.Series) -> pl.Series:
    def text(value: object) -> str:
        return json.dumps(_jsonable(value), default=str) if column.dtype.is_nested() else str(value)

    return pl.Series([None if v is None else text(v) for v in column.to_list()], dtype=pl.String)
