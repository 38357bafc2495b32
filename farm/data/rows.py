"""Reads JSON Lines, CSV and Parquet files strictly, naming the row of any fault."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, StringConstraints, ValidationError

from farm.errors import FarmError, first_line
from farm.settings import describe

Row = TypeVar("Row", bound=BaseModel)
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def read_rows(path: Path, shape: type[Row]) -> Iterator[tuple[str, Row]]:
    """Each row, checked against `shape`, after the words that name it in a message."""
    _require(path)
    readers = {".parquet": _parquet_records, ".csv": _csv_records}
    for number, record in readers.get(path.suffix.lower(), _json_records)(path):
        origin = f"{path}, row {number}"
        try:
            yield origin, shape.model_validate(record)
        except ValidationError as error:
            raise FarmError(f"{origin}: {describe(error)}") from error


def read_text(path: Path) -> str:
    _require(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FarmError(f"{path} does not read ({first_line(error)}). Save it as UTF-8.") from error


def data_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FarmError(f"{folder}: there is no such folder. Paths are relative to the sweep file.")
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in (".jsonl", ".parquet") and not path.name.startswith(".")
    ]
    if not files:
        raise FarmError(f"{folder} holds no .jsonl or .parquet file. Name the folder that does.")
    return files


def hub_file(dataset: str, name: str, *, setting: str) -> Path:
    """A file of a Hub dataset. `setting` is the sweep key that names a local copy in its place."""
    try:
        return Path(hf_hub_download(dataset, name, repo_type="dataset"))
    except OSError as error:
        raise FarmError(
            f"The Hub did not supply {name} of the dataset {dataset}. "
            f"Check your connection, or set `{setting}` to a local copy."
        ) from error


def _parquet_records(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        return enumerate(pq.read_table(path).to_pylist(), start=1)
    except (OSError, pa.ArrowException) as error:
        raise FarmError(f"{path} does not read as Parquet ({first_line(error)}).") from error


def _require(path: Path) -> None:
    if not path.is_file():
        raise FarmError(f"{path}: there is no such file. Paths are relative to the sweep file.")


def _csv_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Comma-separated, under a header in the first row."""
    rows = csv.reader(io.StringIO(read_text(path)), strict=True)
    try:
        header = [name.strip().lower() for name in next(rows, [])]
        for number, row in enumerate(rows, start=2):
            if any(map(str.strip, row)):
                yield number, dict(zip(header, row, strict=True))
    except (csv.Error, ValueError) as error:
        raise FarmError(
            f"{path}, line {rows.line_num}: its quotes or its number of fields are wrong. It needs "
            "commas between fields, and the header on its first line."
        ) from error


def _json_records(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise FarmError(
                    f"{path}, row {number}: not JSON ({error.msg}). Put one object on each line."
                ) from error
