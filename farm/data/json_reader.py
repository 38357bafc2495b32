"""Parses JSON and JSON Lines: objects in a list, or one after another."""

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
        values = _rows_within(values[0][1]) or values
    records = []
    for number, value in values:
        origin = f"{source}, row {number}"
        if not isinstance(value, dict):
            raise FarmError(f'{origin}: it is not an object. Give each row as {{"column": value}}.')
        refuse_deep(value, origin)
        try:
            to_json(value)
        except PydanticSerializationError as error:
            problem = "it holds half of a \\u surrogate pair"
            raise FarmError(f"{origin}: {problem}. Remove that.") from error
        if value:
            records.append(Record(origin, value))
    return Table.of(source, records)


def _rows_within(document: Any) -> list[tuple[int, Any]]:
    """Returns the rows of a list, of an object of columns, or of one that only wraps a list."""
    if isinstance(document, dict) and any(map(_is_chat, document.values())):
        return []
    if isinstance(document, dict) and len(document) > 1 and (rows := _transposed(document)):
        document = rows
    elif isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        is_wrapper = len(lists) == 1 and all(isinstance(row, dict) for row in lists[0])
        document = lists[0] if is_wrapper else None
    return list(enumerate(document, start=1)) if isinstance(document, list) else []


def _is_chat(cell: Any) -> bool:
    items = cell if isinstance(cell, list) else ()
    return any(isinstance(item, dict) and {"role", "from"} & item.keys() for item in items)


def _transposed(columns: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Turns columns into rows. They may be lists, or keyed by row label as pandas writes them."""
    cells = [dict(enumerate(c)) if isinstance(c, list) else c for c in columns.values()]
    if not all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
        return None
    return [dict(zip(columns, (cell[row] for cell in cells), strict=True)) for row in cells[0]]


def _values(source: str, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)
    end, counted, line = 0, 0, 1
    while start := _VALUE_START.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at line {error.lineno}"
            raise FarmError(f"{source}, row {line}: not JSON ({cause}). Fix it.") from error
        except RecursionError as error:
            raise FarmError(f"{source}, row {line}: nested more than {NESTING} deep.") from error
        except ValueError as error:
            raise FarmError(f"{source}, row {line}: {error}.") from error
        yield line, value


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(whole := dict(pairs)) < len(pairs):
        raise ValueError(f'the key "{first_repeat(key for key, _ in pairs)}" is given twice')
    return whole
