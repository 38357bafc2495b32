"""Parses CSV and TSV, strictly and as text. The required columns show header and separator."""

import csv
import re
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from farm.data.table import TOP_ROWS, Columns, Row, Table, missing_columns, no_header_error
from farm.data.text_file import TextFile
from farm.errors import FarmError
from farm.util.limits import TEXT_CHARACTERS

SEPARATORS = ",;\t|"
# With one column, a comma is part of the text, quoted or not.
NO_SEPARATOR = "\x1f"

_SURROGATE = re.compile("[\ud800-\udfff]")

_Suspects = dict[int, list[set[int]]]
"""By a row's line: hashes of cells that, if other rows have both, show it to be several rows."""


class _Row(NamedTuple):
    origin: str
    fields: list[str]
    lines: Sequence[str]
    line: int
    error: str | None = None


def parse_delimited(source: str, file: TextFile, required: Columns, remedy: str) -> Table:
    start, separator, header = _find_header(source, file, required, remedy)
    read, notes = partial(_rows, source, file, start, separator), []
    if any('"' in block for block in file.blocks()):
        broken, first, count, suspects = None, "", 0, _Suspects()
        for row in read():
            broken = broken or row.error
            if len(row.lines) > 1:
                first, count = first or row.origin, count + 1
                suspects |= _edge_cells(row, separator)
        # Tab-separated files often have no quoting, and then a quotation mark is plain text.
        if broken and separator == "\t" and _is_unquoted(file, start, len(header)):
            read = partial(_unquoted_rows, source, file, start)
        elif count:
            read = partial(read, _swallowing(suspects, read()))
            notes = [f"{first}: a quoted text spans several lines, as in {count:,} row(s) in all."]
    table = Table.from_rows(source, header, lambda: _checked(read(), file), file.is_lenient)
    return replace(table, notes=[*table.notes, *notes])


def _find_header(
    source: str, file: TextFile, required: Columns, remedy: str
) -> tuple[int, str, list[str]]:
    """Gives the header's line, the separator, and the header's names."""
    csv.field_size_limit(max(csv.field_size_limit(), TEXT_CHARACTERS))
    lines = list(islice(file.lines(), TOP_ROWS))
    candidates = list(_header_candidates(lines))
    matching = [c for c in candidates if not missing_columns(c[2], required)]
    # NumPy writes a header as a comment.
    matching = matching or [
        (start, mark, names)
        for start, mark, row in candidates
        if row and not missing_columns(names := [row[0].removeprefix("# "), *row[1:]], required)
    ]
    if not matching:
        raise no_header_error(source, [header for *_, header in candidates], required, remedy)
    (start, separator, header), *others = sorted(matching, key=lambda c: (c[0], -len(c[2])))
    for later in (other for other in others if other[0] > start):
        # A title can hold a wanted name too. It is narrower than the header and the rows below.
        below = (row for n, mark, row in candidates if n > later[0] and mark == later[1] and row)
        if len(header) < len(later[2]) == len(next(below, ())):
            start, separator, header = later
            break
        if not lines[start + 1].strip():
            raise FarmError(
                f"{source}: line {start + 1} or line {later[0] + 1} could be the header. "
                f"Remove line {start + 1} if it is a title, or else the empty line after it."
            )
    return start, separator if len(header) > 1 else NO_SEPARATOR, header


def _header_candidates(top: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    for start in range(len(top)):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                spaced = _is_spaced(top[start], separator)
                reader = csv.reader(top[start:], delimiter=separator)
                header = next(reader)
                # In `a, "b"` the quotes follow a space, and so would be read as text.
                yield start, separator, [_unquoted(name) if spaced else name for name in header]


def _is_spaced(line: str, separator: str) -> bool:
    return f"{separator} " in "x".join(line.split('"')[::2])


def _unquoted(name: str) -> str:
    return " " + name.strip()[1:-1] if name.startswith(' "') and name.endswith('"') else name


def _rows(
    source: str, file: TextFile, start: int, separator: str, swallowing: Container[int] = ()
) -> Iterator[_Row]:
    """Yields the rows below the header, numbered as a spreadsheet shows them.

    A row that does not read takes only its first line, so that no later row is lost in it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), TEXT_CHARACTERS))
    lines, taken = islice(file.lines(), start, None), list[str]()
    again = deque([next(lines)])
    spaced = _is_spaced(again[0], separator)

    def feed() -> Iterator[str]:
        while text := again.popleft() if again else next(lines, ""):
            taken.append(text)
            yield text

    new_reader = partial(csv.reader, delimiter=separator, skipinitialspace=spaced, strict=True)
    reader, number, line = new_reader(feed()), start, start
    while True:
        number, problem, taken = number + 1, None, []
        origin = f"{source}, row {number}" + f" (line {line + 1})" * (line + 1 != number)
        try:
            if (fields := next(reader, None)) is None:
                return
        except csv.Error as error:
            problem = (
                f"its quotes are unbalanced, or a field is too long ({error}). Put a text that "
                "holds quotation marks in quotes, and double those inside it."
            )
        if len(taken) > 1 and line in swallowing:
            problem = (
                f"a quote opens here and takes in {len(taken) - 1} line(s) that look like rows. "
                "Close it; if they are one text, use JSON Lines."
            )
        if problem:
            again.extendleft(reversed(taken[1:]))
            reader, fields, taken = new_reader(feed()), [], taken[:1]
        if line > start or problem:
            yield _Row(origin, fields or [], taken, line, problem and f"{origin}: {problem}")
        line += len(taken)


def _is_unquoted(file: TextFile, start: int, fields: int) -> bool:
    lines = islice(file.lines(), start, None)
    return '"' not in next(lines) and all(line.count("\t") in (0, fields - 1) for line in lines)


def _unquoted_rows(source: str, file: TextFile, start: int) -> Iterator[_Row]:
    for n, line in islice(enumerate(file.lines()), start + 1, None):
        yield _Row(f"{source}, row {n + 1}", line.rstrip("\n").split("\t"), [line], n)


def _checked(rows: Iterable[_Row], file: TextFile) -> Iterator[Row]:
    for origin, fields, lines, _, error in rows:
        is_garbled = file.is_lenient and any(map(_SURROGATE.search, lines))
        yield origin, fields, f"{origin}: it is not {file.encoding} text." if is_garbled else error


def _edge_cells(row: _Row, separator: str) -> _Suspects:
    """Reads the first and last line of a row as rows, and pairs their cells in each column."""
    first, last = (line.rstrip("\n").split(separator) for line in (row.lines[0], row.lines[-1]))
    if not 1 < (width := len(row.fields)) <= min(len(first), len(last)):
        return {}
    # Separators in the text shift the columns after it, so those count from the right.
    places = [n for n in range(-width, width) if first[n] and last[n]]
    return {row.line: [{hash((n % width, ends[n])) for ends in (first, last)} for n in places]}


def _swallowing(suspects: _Suspects, rows: Iterable[_Row]) -> set[int]:
    """Finds many rows in one cell, which an unclosed quote and a stray one make valid CSV."""
    wanted = {cell for pairs in suspects.values() for pair in pairs for cell in pair}
    whole = (row.fields for row in (rows if wanted else ()) if len(row.lines) == 1)
    usual = wanted.intersection(hash(cell) for fields in whole for cell in enumerate(fields))
    return {line for line, pairs in suspects.items() if any(pair <= usual for pair in pairs)}
