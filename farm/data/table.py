"""A file's rows as they were written, each with the words that name it in a message."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self
from unicodedata import normalize

from farm.errors import FarmError
from farm.settings import first_repeat

Columns = Sequence[Sequence[str]]
"""The columns that a header must have, each by any of several names."""

Row = tuple[str, Sequence[str], str | None]
"""Its origin, its fields, and why it does not read, if it does not."""

TOP_ROWS = 50  # The header must be among them.


@dataclass(frozen=True, slots=True)
class Record:
    origin: str
    cells: dict[str, Any]
    pads_keys: bool = False
    """Whether a nested object has a null for each key that only others have, as in Arrow."""
    error: str | None = None
    """Why it does not read as a row. Only a table that is read leniently has such records."""


@dataclass(frozen=True)
class Table:
    """It has been checked in one pass, and holds no rows: each later pass reads them again."""

    source: str
    columns: Sequence[str]
    size: int
    read: Callable[[int], Iterator[Record]]
    """Yields the records from a given one on."""
    notes: Sequence[str] = ()

    @property
    def records(self) -> Iterator[Record]:
        return self.read(0)

    @classmethod
    def of(cls, source: str, read: Callable[[], Iterable[Record]], lenient: bool = False) -> Self:
        columns, size = dict[str, Any](), 0
        for record in read():
            if record.error and not lenient:
                raise FarmError(record.error)
            columns.update(record.cells)
            size += 1
        return cls(source, list(columns), size, lambda start: islice(read(), start, None))

    @classmethod
    def holding(cls, record: Record) -> Self:
        return cls.of(record.origin, lambda: [record])

    @classmethod
    def from_rows(
        cls, source: str, header: Sequence[str], read: Callable[[], Iterable[Row]], lenient: bool
    ) -> Self:
        """Builds a table of text from a header and rows. It drops only empty rows and columns."""
        if repeat := first_repeat(filter(None, map(fold_case, header))):
            raise FarmError(f'{source}: two columns are called "{repeat}". Rename one.')
        named = max(n for n, name in enumerate(header, start=1) if name.strip())
        # A header with spaces around its names shows that they are layout, and not text.
        is_padded = any(name != name.strip() for name in header[1:named])
        empty, size = {n for n, name in enumerate(header[:named]) if not name.strip()}, 0
        for _, row, error in _filled(read(), named):
            if error and not lenient:
                raise FarmError(error)
            if empty and not error:
                empty = {n for n in empty if not row[n].strip()}
            size += 1
        names = {n: header[n].strip() or f"column {n + 1}" for n in range(named) if n not in empty}
        clean = str.strip if is_padded else str

        def records(start: int) -> Iterator[Record]:
            for origin, row, error in islice(_filled(read(), named), start, None):
                cells = {} if error else {name: clean(row[n]) for n, name in names.items()}
                yield Record(origin, cells, error=error)

        notes = [f"{source}: its header is padded, so spaces around all cells were removed."]
        return cls(source, list(names.values()), size, records, notes * is_padded)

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


def _filled(rows: Iterable[Row], fields: int) -> Iterator[Row]:
    for origin, row, error in rows:
        if not error and not any(map(str.strip, row)):
            continue
        if not error and (len(row) < fields or any(map(str.strip, row[fields:]))):
            yield (
                origin,
                row,
                (
                    f"{origin}: it has {len(row)} fields, but the header names {fields}. Quote a "
                    "text that holds the separator, and remove what is not a row of the table."
                ),
            )
        else:
            yield origin, row, error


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
