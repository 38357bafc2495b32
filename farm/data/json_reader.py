"""Parses JSON and JSON Lines: objects in a list, or one after another."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from farm.data.table import Record, Table
from farm.data.text_file import TextFile, refuse_unparsable
from farm.errors import FarmError
from farm.settings import first_repeat
from farm.util.limits import NESTING, refuse_deep

_VALUE_START = re.compile(r"\S")


def parse_json(source: str, file: TextFile) -> Table:
    # Only in JSON Lines does the next row start on the next line.
    lenient = file.is_lenient and file.path.suffix != ".json"
    return Table.of(source, partial(_records, source, file, lenient), file.is_lenient)


def _records(source: str, file: TextFile, lenient: bool) -> Iterator[Record]:
    values = _values(source, file.blocks(), lenient)
    first = list(islice(values, 2))
    within = _rows_within(first[0][1]) if len(first) == 1 else None
    for number, value in within or chain(first, values):
        origin = f"{source}, row {number}"
        try:
            _check(value, origin)
        except FarmError as error:
            yield Record(origin, {}, error=str(error))
        else:
            if value:
                yield Record(origin, value)


def _check(value: Any, origin: str) -> None:
    if isinstance(value, FarmError):
        raise value
    if not isinstance(value, dict):
        raise FarmError(f'{origin}: it is not an object. Give each row as {{"column": value}}.')
    refuse_deep(value, origin)
    try:
        to_json(value)
    except PydanticSerializationError as error:
        problem = "it holds half of a \\u surrogate pair, or a byte that is not text"
        raise FarmError(f"{origin}: {problem}. Remove that.") from error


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


def _values(source: str, blocks: Iterator[str], lenient: bool) -> Iterator[tuple[int, Any]]:
    """Yields each value with its line. If `lenient`, a line that does not read gives its error."""
    decoder = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)
    text, at, line = "", 0, 1
    while (found := _VALUE_START.search(text, at)) or (more := _at_least(blocks, 1)):
        start = found.start() if found else len(text)
        at, line = start, line + text.count("\n", at, start)
        if not found:
            text, at = more, 0
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (RecursionError, ValueError) as error:
            # Blocks end with a line, so a value that goes on in the next fails at the very end.
            is_cut = getattr(error, "pos", 0) == len(text)
            if is_cut and (more := _at_least(blocks, len(text) - at)):
                text, at = text[at:] + more, 0
                refuse_unparsable(len(text) // 2, f"{source}, row {line}")
                continue
            value = FarmError(f"{source}, row {line}: {_describe(error, text, at, line)}")
            if not lenient:
                raise value from error
            end = text.find("\n", at) + 1 or len(text)
        yield line, value
        at, line = end, line + text.count("\n", at, end)


def _at_least(blocks: Iterator[str], size: int) -> str:
    taken = []
    while size > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        size -= len(block)
    return "".join(taken)


def _describe(error: Exception, text: str, start: int, line: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        where = line + text.count("\n", start, error.pos)
        return f"not JSON ({error.msg} at line {where}). Fix it."
    return f"nested more than {NESTING} deep." if isinstance(error, RecursionError) else f"{error}."


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(whole := dict(pairs)) < len(pairs):
        raise ValueError(f'the key "{first_repeat(key for key, _ in pairs)}" is given twice')
    return whole
