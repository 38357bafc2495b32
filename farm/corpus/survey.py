"""One pass over an input file, which finds its columns' types and cuts its rows into parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from farm.data.input_file import InputFile
from farm.data.prompt_format import PromptFormat
from farm.data.readers import read_file
from farm.data.table import Record, Table
from farm.exported.frames import Types, merged, types_of
from farm.exported.reading import REMEDY, Reading
from farm.util.chunks import in_chunks

ROW_CHARACTERS = 50
"""A row costs as much as so many characters, beside its own."""
FIRST_PART, LARGEST_PART = 2**17, 2**21
"""In characters. Parts grow, so that a small corpus has several and a large one not too many."""
SAMPLES = 16


@dataclass(frozen=True)
class Layout:
    """What a user may say about how the files are read."""

    column: str | None = None
    sheet: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Survey:
    table: Table
    forms: Sequence[PromptFormat]
    """For each probe."""
    types: Types
    ends: Sequence[int]
    """The row after each part's last."""
    characters: int
    longest: int
    samples: Sequence[Record]


def survey(name: str, file: InputFile, readings: Sequence[Reading], layout: Layout) -> Survey:
    needs = [names for reading in readings for names in reading.needs(layout.column)]
    table = read_file(file, name, needs, REMEDY, layout.sheet, layout.encoding, lenient=True)
    forms = [reading.form_of(table, layout.column) for reading in readings if table.size]
    types, ends, rows, in_part, total, longest = types_of((), ()), list[int](), 0, 0, 0, 0
    for records in in_chunks(table.records, 256):
        types = merged(types, types_of(table.columns, [record.cells for record in records]))
        for record in records:
            size = sum(len(str(cell)) for cell in record.cells.values())
            rows, total, longest = rows + 1, total + size, max(longest, size)
            in_part += size + ROW_CHARACTERS
            if in_part >= min(LARGEST_PART, FIRST_PART * (1 + len(ends) / 4)) or rows == table.size:
                ends.append(rows)
                in_part = 0
    return Survey(table, forms, types, ends, total, longest, [*islice(table.records, SAMPLES)])


def holding(table: Table, records: Sequence[Record]) -> Table:
    return replace(table, size=len(records), read=lambda start: iter(records[start:]))
