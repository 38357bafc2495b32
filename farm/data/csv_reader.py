"""Parses CSV and TSV, strictly and as text. The required columns show header and separator."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from farm.data.table import TOP_ROWS, Columns, Table, missing_columns, no_header_error
from farm.errors import FarmError
from farm.util.limits import TEXT_CHARACTERS

SEPARATORS = ",;\t|"
# With one column, a comma is part of the text, quoted or not.
NO_SEPARATOR = "\x1f"

_Row = tuple[str, list[str], Sequence[str]]


def parse_delimited(source: str, text: str, required: Columns, remedy: str) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), TEXT_CHARACTERS))
    lines = io.StringIO(text).readlines()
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
    separator = separator if len(header) > 1 else NO_SEPARATOR
    try:
        _, *rows = _rows(source, lines, start, separator)
    except FarmError:
        plain = [line.rstrip("\n").split("\t") for line in lines[start + 1 :]]
        # Tab-separated files often have no quoting, and then a quotation mark is plain text.
        if separator != "\t" or '"' in lines[start] or {*map(len, plain)} - {1, len(header)}:
            raise
        rows = [(f"{source}, row {n}", row, []) for n, row in enumerate(plain, start=start + 2)]
    _refuse_swallowed_rows(rows, separator)
    table = Table.from_rows(source, header, [(origin, row) for origin, row, _ in rows])
    if long := [origin for origin, _, row_lines in rows if len(row_lines) > 1]:
        note = f"{long[0]}: a quoted text spans several lines, as in {len(long):,} row(s) in all."
        return replace(table, notes=[*table.notes, note])
    return table


def _header_candidates(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    top = lines[:TOP_ROWS]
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


def _rows(source: str, lines: Sequence[str], start: int, separator: str) -> Iterator[_Row]:
    """Yields each row's name, fields and lines. Rows are numbered as a spreadsheet shows them."""
    spaced = _is_spaced(lines[start], separator)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=spaced, strict=True)
    number = line = start
    while line < len(lines):
        number += 1
        origin = f"{source}, row {number}" + f" (line {line + 1})" * (line + 1 != number)
        try:
            row = next(reader)
        except csv.Error as error:
            raise FarmError(
                f"{origin}: its quotes are unbalanced, or a field is too long ({error}). Put a "
                "text that holds quotation marks in quotes, and double those inside it."
            ) from error
        yield origin, row, lines[line : start + reader.line_num]
        line = start + reader.line_num


def _refuse_swallowed_rows(rows: Sequence[_Row], separator: str) -> None:
    """Refuses many rows in one cell, which an unclosed quote and a stray one make valid CSV."""
    one_line_rows = (row for _, row, lines in rows if len(lines) == 1)
    usual_cells = {cell for row in one_line_rows for cell in enumerate(row) if cell[1]}
    for origin, row, lines in rows:
        if len(lines) > 1 and len(row) > 1:
            first, last = (line.rstrip("\n").split(separator) for line in (lines[0], lines[-1]))
            # Separators in the text shift the columns after it, so those count from the right.
            if min(len(first), len(last)) >= len(row) and any(
                {(n % len(row), first[n]), (n % len(row), last[n])} <= usual_cells
                for n in range(-len(row), len(row))
            ):
                raise FarmError(
                    f"{origin}: a quote opens here and takes in {len(lines) - 1} line(s) that look "
                    "like rows. Close it; if they are one text, use JSON Lines."
                )
