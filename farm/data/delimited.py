"""CSV and its kin, parsed strictly and as text. Wanted columns show the header and separator."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress

from farm.data.table import HEADER_WITHIN_ROWS, Needs, Table, no_header, unmet
from farm.errors import FarmError
from farm.limits import TEXT_CHARACTERS

SEPARATORS = ",;\t|"
# With one column, a comma is part of the text, quoted or not.
NO_SEPARATOR = "\x1f"


def parse_delimited(source: str, text: str, needs: Needs, remedy: str) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), TEXT_CHARACTERS))
    lines = io.StringIO(text).readlines()
    candidates = list(_candidates(lines))
    matching = [each for each in candidates if not unmet(each[2], needs)]
    if not matching:
        raise no_header(source, [header for *_, header in candidates], needs, remedy)
    start, separator, header = min(matching, key=lambda each: (each[0], -len(each[2])))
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
    return Table.under(source, header, [(origin, row) for origin, row, _ in rows])


def _candidates(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    top = lines[:HEADER_WITHIN_ROWS]
    for start in range(len(top)):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                spaced = f"{separator} " in top[start]
                reader = csv.reader(top[start:], delimiter=separator)
                header = next(reader)
                # In `a, "b"` the quotes follow a space, and so would be read as text.
                yield start, separator, [_unquoted(name) if spaced else name for name in header]


def _unquoted(name: str) -> str:
    return " " + name.strip()[1:-1] if name.startswith(' "') and name.endswith('"') else name


def _rows(
    source: str, lines: Sequence[str], start: int, separator: str
) -> Iterator[tuple[str, list[str], Sequence[str]]]:
    """Each row's name, its fields and its lines. Rows are numbered as a spreadsheet shows them."""
    spaced = f"{separator} " in lines[start]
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


def _refuse_swallowed_rows(
    rows: Sequence[tuple[str, list[str], Sequence[str]]], separator: str
) -> None:
    """An unclosed quote and a later stray one make valid CSV, with many rows in one cell."""
    seen = {cell for _, row, lines in rows if len(lines) == 1 for cell in enumerate(row) if cell[1]}
    for origin, row, lines in rows:
        if len(lines) > 1 and len(row) > 1:
            first, last = (line.rstrip("\n").split(separator) for line in (lines[0], lines[-1]))
            if len(first) == len(last) == len(row) and any(
                (n, first[n]) in seen and (n, last[n]) in seen for n in range(len(row))
            ):
                raise FarmError(
                    f"{origin}: a quote opens here and takes in {len(lines) - 1} line(s) that look "
                    "like rows. Close it; if they are one text, use JSON Lines."
                )
