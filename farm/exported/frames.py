"""Turns an input table into a Polars frame, with more columns."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl
from pydantic_core import to_json

from farm.data.table import Table


def frame_with(table: Table, added: Mapping[str, Any]) -> pl.DataFrame:
    """Returns the table with `added` columns. One whose name is taken becomes `input_<name>`."""
    columns: dict[str, Any] = {}
    records = list(table.records)
    for name in table.columns:
        cells = [record.cells.get(name) for record in records]
        while name in added or name in columns:
            name = f"input_{name}"
        columns[name] = _column(cells)
    return pl.DataFrame(columns | dict(added))


def _column(cells: list[Any]) -> pl.Series:
    """Builds a column. Cells of one plain type keep it; others, which Polars reshapes, are JSON."""
    kinds = {type(cell) for cell in cells} - {type(None)}
    is_exact = all(abs(cell) <= 2**53 for cell in cells if isinstance(cell, int))
    if is_exact and kinds == {int, float}:
        return pl.Series(cells, dtype=pl.Float64)
    if is_exact and len(kinds) <= 1 and not kinds & {list, dict}:
        return pl.Series(cells)
    as_json = partial(to_json, bytes_mode="base64")
    return pl.Series([c if isinstance(c, str | None) else as_json(c).decode() for c in cells])
