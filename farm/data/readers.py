"""Reads a table in any file format. To add one, list it in suffixes.py and in `_read_file`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AliasChoices, BaseModel, StringConstraints, ValidationError

from farm.data.csv_reader import parse_delimited
from farm.data.excel_reader import read_workbook
from farm.data.files import hub_files, local_files, read_text, require_file
from farm.data.json_reader import parse_json
from farm.data.suffixes import JSON, PARQUET, WORKBOOKS, format_suffix
from farm.data.table import Columns, Record, Table, fold_case
from farm.errors import FarmError, first_line
from farm.settings import describe
from farm.util.limits import DATA_BYTES

Row = TypeVar("Row", bound=BaseModel)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def read_table(
    source: str | Path,
    required: Columns,
    remedy: str,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Reads a file, a folder, a glob or an hf:// address.

    The header is the row that has the `required` columns. With none, the error gives `remedy`.
    """
    source = str(source)
    if source.startswith("hf://"):
        files = {f"{source} ({name})": path for name, path in hub_files(source).items()}
    else:
        files = local_files(source)
    read = partial(_read_file, required=required, remedy=remedy, sheet=sheet, encoding=encoding)
    table, *more = parts = [read(path, name) for name, path in files.items()]
    if more:
        records = [record for part in parts for record in part.records]
        table = Table.of(source, records, [note for part in parts for note in part.notes])
    if not table.records:
        raise FarmError(f"{source} has no rows. Name a file that has.")
    return table


def read_rows(path: Path, shape: type[Row]) -> Iterator[tuple[str, Row]]:
    """Yields each row's origin, for messages, and the row validated as a `shape`."""
    names = {
        field: list(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
        for name, field in shape.model_fields.items()
        for alias in [field.validation_alias or name]
    }
    spelling = {fold_case(name): name for aliases in names.values() for name in aliases}
    required = [aliases for field, aliases in names.items() if field.is_required()]
    for record in read_table(path, required, "Add it to the header.").records:
        cells = {spelling.get(fold_case(name), name): cell for name, cell in record.cells.items()}
        try:
            yield record.origin, shape.model_validate(cells)
        except ValidationError as error:
            raise FarmError(f"{record.origin}: {describe(error)}") from error


def _read_file(
    path: Path, source: str, required: Columns, remedy: str, sheet: str | None, encoding: str | None
) -> Table:
    suffix = format_suffix(require_file(path))
    if suffix in WORKBOOKS:
        return read_workbook(path, source, required, remedy, sheet)
    if suffix in PARQUET or suffix == ".arrow":
        return _read_columnar(path, source, is_parquet=suffix in PARQUET)
    text, detected = read_text(path, encoding)
    if suffix in JSON:
        table = parse_json(source, text)
    else:
        table = parse_delimited(source, text, required, remedy)
    if detected == "cp1252" and not encoding:
        return replace(table, notes=[*table.notes, f"{source} was read as Windows-1252."])
    return table


def _read_columnar(path: Path, source: str, *, is_parquet: bool) -> Table:
    """Reads Parquet, or a stream of Arrow batches as `save_to_disk` writes them."""
    try:
        if is_parquet:
            with pq.ParquetFile(path) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                if sum(group.total_byte_size for group in groups) > DATA_BYTES:
                    limit = f"{DATA_BYTES >> 30} GiB"
                    raise FarmError(f"{source} holds over {limit}. Use a sample of it.")
                rows = file.read().to_pylist()
        else:
            with pa.memory_map(str(path)) as file:
                rows = pa.ipc.open_stream(file).read_all().to_pylist()
    except (OSError, pa.ArrowException, UnicodeError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise FarmError(f"{source} does not read as {kind} ({first_line(error)}).") from error
    records = [Record(f"{source}, row {n}", row, pads_keys=True) for n, row in enumerate(rows, 1)]
    return Table.of(source, records)
