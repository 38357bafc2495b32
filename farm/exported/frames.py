"""Turns the cells of input rows into typed columns, beside columns that are added."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

Types = Mapping[str, pa.DataType]
Cells = Mapping[str, Any]


def types_of(columns: Iterable[str], rows: Sequence[Cells]) -> Types:
    return {name: _type_of([row.get(name) for row in rows]) for name in columns}


def merged(first: Types, second: Types) -> Types:
    """Gives the types that hold the cells of both."""
    types = dict(first)
    for name, kind in second.items():
        kinds = {kind, types.get(name, kind)} - {pa.null()} or {kind}
        is_number = kinds == {pa.int64(), pa.float64()}
        types[name] = kinds.pop() if len(kinds) == 1 else pa.float64() if is_number else pa.string()
    return types


def table_with(rows: Sequence[Cells], types: Types, added: pa.Table) -> pa.Table:
    """Puts the rows before `added`. A column whose name is taken becomes `input_<name>`."""
    columns: dict[str, pa.Array] = {}
    for name, kind in types.items():
        cells = [row.get(name) for row in rows]
        if kind in (pa.string(), pa.null()):
            cells = [c if isinstance(c, str | None) else _json(c) for c in cells]
        column = pa.array(cells, pa.string() if kind == pa.null() else kind)
        columns[_free_name(name, [*added.column_names, *columns])] = column
    return pa.table(columns | dict(zip(added.column_names, added.columns, strict=True)))


def _type_of(cells: Sequence[Any]) -> pa.DataType:
    """Cells of one plain type keep it. Others, which Arrow would reshape or round, become JSON."""
    kinds = {type(cell) for cell in cells} - {type(None)}
    is_exact = int not in kinds or all(abs(c) <= 2**53 for c in cells if isinstance(c, int))
    if is_exact and (kinds == {int, float} or (len(kinds) <= 1 and not kinds & {list, dict, str})):
        with suppress(pa.ArrowException):
            return pa.array(cells).type
    return pa.string()


def _json(cell: object) -> str:
    return to_json(cell, bytes_mode="base64").decode()


def _free_name(name: str, taken: Collection[str]) -> str:
    return _free_name(f"input_{name}", taken) if name in taken else name
