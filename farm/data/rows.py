"""Reads JSON Lines and Parquet files strictly, naming the row of any fault."""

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
    if not path.is_file():
        raise FarmError(f"{path}: there is no such file. Paths are relative to the sweep file.")
    records = _parquet_records(path) if path.suffix.lower() == ".parquet" else _json_records(path)
    for number, record in records:
        origin = f"{path}, row {number}"
        try:
            yield origin, shape.model_validate(record)
        except ValidationError as error:
            raise FarmError(f"{origin}: {describe(error)}") from error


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


def _json_records(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FarmError(f"{path} does not read ({first_line(error)}). Save it as UTF-8.") from error
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise FarmError(
                    f"{path}, row {number}: not JSON ({error.msg}). Put one object on each line."
                ) from error
