"""JSON and JSON Lines: objects in a list, or one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from farm.data.table import Record, Table
from farm.errors import FarmError
from farm.settings import first_repeat
from farm.util.limits import NESTING, refuse_deep

_VALUE_START = re.compile(r"\S")


def parse_json(source: str, text: str) -> Table:
    values = list(_values(source, text))
    if len(values) == 1:
        values = _listed(values[0][1]) or values
    records = []
    for number, value in values:
        origin = f"{source}, row {number}"
        if not isinstance(value, dict):
            raise FarmError(f'{origin}: it is not an object. Give each row as {{"column": value}}.')
        refuse_deep(value, origin)
        try:
            to_json(value)
        except PydanticSerializationError as error:
            raise FarmError(
                f"{origin}: it holds half of a \\u surrogate pair. Remove that."
            ) from error
        if value:
            records.append(Record(origin, value))
    return Table.of(source, records)


def _listed(whole: Any) -> list[tuple[int, Any]]:
    """The rows of a list, of an object of columns, or of one that only wraps a list."""
    if isinstance(whole, dict) and any(map(_is_chat, whole.values())):
        return []
    if isinstance(whole, dict) and len(whole) > 1 and (rows := _transposed(whole)):
        whole = rows
    elif isinstance(whole, dict):
        lists = [each for each in whole.values() if isinstance(each, list)]
        is_wrapper = len(lists) == 1 and all(isinstance(row, dict) for row in lists[0])
        whole = lists[0] if is_wrapper else None
    return list(enumerate(whole, start=1)) if isinstance(whole, list) else []


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(
        isinstance(each, dict) and {"role", "from"} & each.keys() for each in cell
    )


def _transposed(columns: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Columns as lists, or by row label as pandas writes them."""
    cells = [dict(enumerate(c)) if isinstance(c, list) else c for c in columns.values()]
    if not all(isinstance(each, dict) and each.keys() == cells[0].keys() for each in cells):
        return None
    return [dict(zip(columns, (each[row] for each in cells), strict=True)) for row in cells[0]]


def _values(source: str, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    end, counted, line = 0, 0, 1
    while start := _VALUE_START.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise FarmError(
                f"{source}, row {line}: not JSON ({error.msg} at line {error.lineno}). Fix it."
            ) from error
        except RecursionError as error:
            raise FarmError(f"{source}, row {line}: nested more than {NESTING} deep.") from error
        except ValueError as error:
            raise FarmError(f"{source}, row {line}: {error}.") from error
        yield line, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(whole := dict(pairs)) < len(pairs):
        raise ValueError(f'the key "{first_repeat(key for key, _ in pairs)}" is given twice')
    return whole
