"""Reads a table in whichever form it was saved, and checks its rows against a shape."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AliasChoices, BaseModel, StringConstraints, ValidationError

from farm.data.delimited import parse_delimited
from farm.data.documents import parse_json
from farm.data.files import hub_files, read_text, require
from farm.data.table import Needs, Record, Table, folded
from farm.data.workbooks import read_workbook
from farm.errors import FarmError, first_line
from farm.limits import DATA_BYTES
from farm.settings import describe

Row = TypeVar("Row", bound=BaseModel)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON = (".json", ".jsonl", ".ndjson")


def read_table(source: str | Path, needs: Needs, remedy: str, sheet: str | None = None) -> Table:
    """A file or an hf:// address. `needs` finds a header, and `remedy` is told if there is none."""
    source = str(source)
    if source.startswith("hf://"):
        parts = [
            _read(path, f"{source} ({name})", needs, remedy, sheet)
            for name, path in hub_files(source).items()
        ]
        records = [record for part in parts for record in part.records]
        table = Table.of(source, records, [note for part in parts for note in part.notes])
    else:
        table = _read(Path(source), source, needs, remedy, sheet)
    if not table.records:
        raise FarmError(f"{source} has no rows. Name a file that has.")
    return table


def read_rows(path: Path, shape: type[Row]) -> Iterator[tuple[str, Row]]:
    """Each row, checked against `shape`, after the words that name it in a message."""
    names = {
        field: list(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
        for name, field in shape.model_fields.items()
        for alias in [field.validation_alias or name]
    }
    spelling = {folded(name): name for each in names.values() for name in each}
    needs = [each for field, each in names.items() if field.is_required()]
    for record in read_table(path, needs, "Add it to the header.").records:
        cells = {spelling.get(folded(name), name): cell for name, cell in record.cells.items()}
        try:
            yield record.origin, shape.model_validate(cells)
        except ValidationError as error:
            raise FarmError(f"{record.origin}: {describe(error)}") from error


def _read(path: Path, source: str, needs: Needs, remedy: str, sheet: str | None) -> Table:
    suffix = require(path).suffix.lower()
    if suffix in WORKBOOKS:
        return read_workbook(path, source, needs, remedy, sheet)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, source)
    text, encoding = read_text(path)
    is_json = suffix in JSON
    table = parse_json(source, text) if is_json else parse_delimited(source, text, needs, remedy)
    if encoding == "cp1252":
        return replace(table, notes=[*table.notes, f"{source} was read as Windows-1252."])
    return table


def _read_parquet(path: Path, source: str) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > DATA_BYTES:
                raise FarmError(f"{source} holds over {DATA_BYTES >> 30} GiB. Use a sample of it.")
            rows = file.read().to_pylist()
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise FarmError(f"{source} does not read as Parquet ({first_line(error)}).") from error
    return Table.of(source, [Record(f"{source}, row {n}", row) for n, row in enumerate(rows, 1)])
