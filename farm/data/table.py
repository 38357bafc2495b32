"""A file's rows as they were written, each with the words that name it in a message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from unicodedata import normalize

from farm.errors import FarmError
from farm.settings import first_repeat

Columns = Sequence[Sequence[str]]
"""The columns that a header must have, each by any of several names."""

TOP_ROWS = 50  # The header must be among them.


@dataclass(frozen=True, slots=True)
class Record:
    origin: str
    cells: dict[str, Any]
    pads_keys: bool = False
    """Whether a nested object has a null for each key that only others have, as in Arrow."""


@dataclass(frozen=True)
class Table:
    source: str
    columns: Sequence[str]
    records: Sequence[Record]
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, source: str, records: Sequence[Record], notes: Sequence[str] = ()) -> Self:
        columns = dict.fromkeys(name for record in records for name in record.cells)
        return cls(source, list(columns), records, notes)

    @classmethod
    def from_rows(
        cls, source: str, header: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]
    ) -> Self:
        """Builds a table of text from a header and rows. It drops only empty rows and columns."""
        if repeat := first_repeat(filter(None, map(fold_case, header))):
            raise FarmError(f'{source}: two columns are called "{repeat}". Rename one.')
        named = max(n for n, name in enumerate(header, start=1) if name.strip())
        # A header with spaces around its names shows that they are layout, and not text.
        is_padded = any(name != name.strip() for name in header[1:named])
        kept = [(origin, row) for origin, row in rows if any(map(str.strip, row))]
        for origin, row in kept:
            if len(row) < named or any(map(str.strip, row[named:])):
                raise FarmError(
                    f"{origin}: it has {len(row)} fields, but the header names {named}. Quote a "
                    "text that holds the separator, and remove what is not a row of the table."
                )
        names = {
            n: name.strip() or f"column {n + 1}"
            for n, name in enumerate(header[:named])
            if name.strip() or any(row[n].strip() for _, row in kept)
        }
        clean = str.strip if is_padded else str
        records = [Record(origin, {names[n]: clean(row[n]) for n in names}) for origin, row in kept]
        notes = [f"{source}: its header is padded, so spaces around all cells were removed."]
        return cls(source, list(names.values()), records, notes * is_padded)

    def find(self, *names: str) -> str | None:
        """Returns the column with one of these names, in any letter case, or None."""
        matches = [column for column in self.columns if fold_case(column) in map(fold_case, names)]
        if len(matches) > 1 and not (len(names) == 1 and names[0] in matches):
            both = f'"{matches[0]}" and "{matches[1]}"'
            raise FarmError(f"{self.source} has both {both}. Name the one to use.")
        return names[0] if len(matches) > 1 else next(iter(matches), None)

    def column(self, names: Sequence[str], remedy: str) -> str:
        if (column := self.find(*names)) is None:
            raise missing_column_error(self.source, names, self.columns, remedy)
        return column


def fold_case(name: str) -> str:
    return normalize("NFC", name.strip().casefold())


def missing_columns(header: Iterable[str], required: Columns) -> Columns:
    present = set(map(fold_case, header))
    return [names for names in required if present.isdisjoint(map(fold_case, names))]


def no_header_error(
    source: str, rows: Iterable[Sequence[str]], required: Columns, remedy: str
) -> FarmError:
    """Names a column that is absent from the row which is most like the header."""
    filled = [row for row in rows if any(map(str.strip, row))]
    if not filled:
        return FarmError(f"{source} is empty. Name a file with a header and rows.")
    best = min(filled, key=lambda row: (len(missing_columns(row, required)), len(row) == 1))
    if len(missing_columns(best, required)) == len(required):
        remedy += " If its first row is data, add a header that names the columns."
    return missing_column_error(source, missing_columns(best, required)[0], best, remedy)


def missing_column_error(
    source: str, names: Sequence[str], columns: Sequence[str], remedy: str
) -> FarmError:
    wanted = " or ".join(f'"{name}"' for name in list(dict.fromkeys(names))[:3])
    return FarmError(f"{source} has no column {wanted}; it has {', '.join(columns):.300}. {remedy}")
