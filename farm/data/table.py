"""A file's rows as they were written, each with the words that name it in a message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from unicodedata import normalize

from farm.errors import FarmError
from farm.settings import first_repeat

Needs = Sequence[Sequence[str]]
"""The columns that a header must have, each by any of several names."""

HEADER_WITHIN_ROWS = 50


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
    def under(
        cls, source: str, header: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]
    ) -> Self:
        """Rows of text below a header. Only rows and columns that are wholly empty are left out."""
        if repeat := first_repeat(filter(None, map(folded, header))):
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
        records = [
            Record(
                origin, {name: row[n].strip() if is_padded else row[n] for n, name in names.items()}
            )
            for origin, row in kept
        ]
        notes = [f"{source}: its header is padded, so spaces around all cells were removed."]
        return cls(source, list(names.values()), records, notes * is_padded)

    def find(self, *names: str) -> str | None:
        """The column with one of these names, in any case."""
        found = [column for column in self.columns if folded(column) in map(folded, names)]
        if len(found) > 1 and not (len(names) == 1 and names[0] in found):
            raise FarmError(
                f'{self.source} has both "{found[0]}" and "{found[1]}". Name the one to use.'
            )
        return names[0] if len(found) > 1 else next(iter(found), None)

    def column(self, names: Sequence[str], remedy: str) -> str:
        if (found := self.find(*names)) is None:
            raise lacking(self.source, names, self.columns, remedy)
        return found


def folded(name: str) -> str:
    return normalize("NFC", name.strip().casefold())


def unmet(header: Iterable[str], needs: Needs) -> Needs:
    present = set(map(folded, header))
    return [names for names in needs if present.isdisjoint(map(folded, names))]


def no_header(source: str, rows: Iterable[Sequence[str]], needs: Needs, remedy: str) -> FarmError:
    """Names a column that is absent from the row which is most like the header."""
    filled = [row for row in rows if any(map(str.strip, row))]
    if not filled:
        return FarmError(f"{source} is empty. Name a file with a header and rows.")
    best = min(filled, key=lambda row: (len(unmet(row, needs)), len(row) == 1))
    if len(unmet(best, needs)) == len(needs):
        remedy += " If its first row is data, add a header that names the columns."
    return lacking(source, unmet(best, needs)[0], best, remedy)


def lacking(source: str, names: Sequence[str], columns: Sequence[str], remedy: str) -> FarmError:
    wanted = " or ".join(f'"{name}"' for name in names[:3])
    return FarmError(f"{source} has no column {wanted}; it has {', '.join(columns):.300}. {remedy}")
