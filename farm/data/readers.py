"""Reads a table in any file format. To add one, list it in suffixes.py and in `read_file`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AliasChoices, BaseModel, StringConstraints, ValidationError

from farm.data.columnar_reader import read_columnar
from farm.data.csv_reader import parse_delimited
from farm.data.excel_reader import read_workbook
from farm.data.files import find_files
from farm.data.input_file import InputFile
from farm.data.json_reader import parse_json
from farm.data.suffixes import JSON, PARQUET, WORKBOOKS
from farm.data.table import Columns, Record, Table, fold_case
from farm.data.text_file import TextFile
from farm.errors import FarmError
from farm.settings import describe

Row = TypeVar("Row", bound=BaseModel)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def read_table(
    source: str | Path,
    required: Columns,
    remedy: str,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Reads a file, a folder, a glob or an s3:// or hf:// address.

    The header is the row that has the `required` columns. With none, the error gives `remedy`.
    """
    source = str(source)
    files = find_files(source)
    read = partial(read_file, required=required, remedy=remedy, sheet=sheet, encoding=encoding)
    table, *more = parts = [read(path, name) for name, path in files.items()]
    table = _joined(source, parts) if more else table
    if not table.size:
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


def read_file(
    path: InputFile,
    source: str,
    required: Columns,
    remedy: str,
    sheet: str | None = None,
    encoding: str | None = None,
    lenient: bool = False,
) -> Table:
    """Reads one file. If `lenient`, a row that does not read becomes a record with an `error`."""
    suffix, _ = path.suffix, path.stamp()
    if suffix in WORKBOOKS:
        return read_workbook(path, source, required, remedy, sheet, lenient)
    if suffix in PARQUET or suffix == ".arrow":
        return read_columnar(path, source, is_parquet=suffix in PARQUET)
    file = TextFile.open(path, encoding, lenient=lenient)
    if suffix in JSON:
        table = parse_json(source, file)
    else:
        table = parse_delimited(source, file, required, remedy)
    if file.encoding == "cp1252" and not encoding:
        return replace(table, notes=[*table.notes, f"{source} was read as Windows-1252."])
    return table


def _joined(source: str, parts: Sequence[Table]) -> Table:
    def records(start: int) -> Iterator[Record]:
        return islice((record for part in parts for record in part.records), start, None)

    columns = dict.fromkeys(name for part in parts if part.size for name in part.columns)
    notes = [note for part in parts for note in part.notes]
    return Table(source, list(columns), sum(part.size for part in parts), records, notes)
