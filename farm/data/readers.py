"""Reads a table in whichever form it was saved, and checks its rows against a shape."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AliasChoices, BaseModel, StringConstraints, ValidationError

from farm.data.csv_reader import parse_delimited
from farm.data.excel_reader import read_workbook
from farm.data.files import hub_files, local_files, read_text, require
from farm.data.json_reader import parse_json
from farm.data.suffixes import JSON, PARQUET, WORKBOOKS, form_of
from farm.data.table import Needs, Record, Table, folded
from farm.errors import FarmError, first_line
from farm.settings import describe
from farm.util.limits import DATA_BYTES

Row = TypeVar("Row", bound=BaseModel)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def read_table(
    source: str | Path,
    needs: Needs,
    remedy: str,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """A file, a folder, a glob or an hf:// address.

    `needs` finds a header, and `remedy` is told if there is none.
    """
    source = str(source)
    if source.startswith("hf://"):
        files = {f"{source} ({name})": path for name, path in hub_files(source).items()}
    else:
        files = local_files(source)
    table, *more = parts = [
        _read(path, name, needs, remedy, sheet, encoding) for name, path in files.items()
    ]
    if more:
        records = [record for part in parts for record in part.records]
        table = Table.of(source, records, [note for part in parts for note in part.notes])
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


def _read(
    path: Path, source: str, needs: Needs, remedy: str, sheet: str | None, encoding: str | None
) -> Table:
    suffix = form_of(require(path))
    if suffix in WORKBOOKS:
        return read_workbook(path, source, needs, remedy, sheet)
    if suffix in PARQUET:
        return _read_parquet(path, source)
    if suffix == ".arrow":
        return _read_arrow(path, source)
    text, found = read_text(path, encoding)
    is_json = suffix in JSON
    table = parse_json(source, text) if is_json else parse_delimited(source, text, needs, remedy)
    if found == "cp1252" and not encoding:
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
    return _of_arrow(source, rows)


def _read_arrow(path: Path, source: str) -> Table:
    """A stream of batches, as `save_to_disk` writes them."""
    try:
        with pa.memory_map(str(path)) as file:
            rows = pa.ipc.open_stream(file).read_all().to_pylist()
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise FarmError(f"{source} does not read as Arrow ({first_line(error)}).") from error
    return _of_arrow(source, rows)


def _of_arrow(source: str, rows: list[dict[str, Any]]) -> Table:
    records = [Record(f"{source}, row {n}", row, pads_keys=True) for n, row in enumerate(rows, 1)]
    return Table.of(source, records)
