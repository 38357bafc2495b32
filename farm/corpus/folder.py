"""The output folder: the record of what it is for, and which parts it has."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, ValidationError

from farm.corpus.survey import Survey
from farm.data.input_file import InputFile
from farm.errors import FarmError
from farm.exported.frames import Types, merged
from farm.store.storage import Root, Storage

RECORD = "_job.json"
_ANEW = "Name a new --out folder."


class _File(BaseModel):
    stamp: tuple[int, int]
    ends: list[int]


class _Record(BaseModel):
    settings: str
    """A hash of the probes, the model and the options."""
    files: dict[str, _File] = {}
    """In the order of their parts' numbers."""
    columns: str = ""
    """The Arrow schema of the input's columns, in hexadecimal."""


class OutputFolder:
    def __init__(self, storage: Storage, record: _Record, files: Mapping[str, InputFile]) -> None:
        self.storage, self._record, self._started = storage, record, time.monotonic()
        self._stamps = {name: file.stamp() for name, file in files.items()}
        for name, known in record.files.items():
            if self._stamps.get(name) != known.stamp:
                fault = "has changed" if name in files else "has dropped out of the input"
                raise FarmError(f"{name} {fault} since {storage.root} was started. {_ANEW}")
        self._numbers = {name: n for n, name in enumerate({**record.files, **files})}
        self.counts = storage.read_intact("", _count_file)
        """Of each part that is there."""

    @classmethod
    def open(cls, root: Root, settings: str, files: Mapping[str, InputFile]) -> Self:
        """Opens a new or empty folder, or one that the same job has written to."""
        storage = Storage(root, sentinel=RECORD)
        if not storage.exists(RECORD):
            if storage.entries(""):
                raise FarmError(f"{root} holds other files. {_ANEW}")
            return cls(storage, _Record(settings=settings), files)
        try:
            record = _Record.model_validate_json(storage.read_bytes(RECORD))
        except ValidationError as error:
            raise FarmError(f"{root}/{RECORD} is damaged. {_ANEW}") from error
        if record.settings != settings:
            raise FarmError(f"{root} has scores from other probes, models or options. {_ANEW}")
        parts = {p for n, f in enumerate(record.files.values()) for p in _parts(n, f.ends)}
        if other := min({*storage.parquet_files("")} - parts, default=None):
            raise FarmError(f"{root}/{other} would pass for one of the parts. Move it away.")
        return cls(storage, record, files)

    @property
    def types(self) -> Types:
        if not self._record.columns:
            return {}
        schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(self._record.columns)))
        return {field.name: field.type for field in schema}

    def is_done(self, name: str) -> bool:
        return name in self._record.files and not self.lacking(name)

    def lacking(self, name: str) -> dict[str, range]:
        """Gives the rows of each of a file's parts that is not there, by the part's name."""
        parts = _parts(self._numbers[name], self._record.files[name].ends)
        return {part: own for part, own in parts.items() if part not in self.counts}

    def admit(self, surveys: Mapping[str, Survey]) -> None:
        """Records the files that are new. Their columns must fit the parts that are there."""
        types = before = self.types
        for name, survey in surveys.items():
            types = merged(types, survey.types)
            if self.counts and types != before:
                raise FarmError(f"{name} has other columns than {self.storage.root}. {_ANEW}")
            own = _File(stamp=self._stamps[name], ends=[*survey.ends])
            self._record.files.setdefault(name, own)
        settled = [(n, pa.string() if kind == pa.null() else kind) for n, kind in types.items()]
        self._record.columns = pa.schema(settled).serialize().hex().decode()
        self.storage.write_bytes(RECORD, self._record.model_dump_json().encode())

    def tidy(self) -> None:
        """Deletes the drafts that earlier, killed runs have left."""
        for entry in self.storage.walk():
            is_old = entry.age > time.monotonic() - self._started
            if entry.is_hidden and entry.name.endswith(".tmp") and "/" not in entry.name and is_old:
                self.storage.delete(entry.name)


def count_rows(table: pa.Table) -> Counter[str]:
    """Counts a part's rows, its errors, and what each probe flags."""
    counts = Counter({n: pc.sum(table[n]).as_py() or 0 for n in _flags(table.schema)})
    counts.update(rows=len(table), errors=len(table) - table["error"].null_count)
    return counts


def _count_file(file: pq.ParquetFile) -> Counter[str]:
    return count_rows(file.read(["row", "error", *_flags(file.schema_arrow)], use_threads=False))


def _flags(schema: pa.Schema) -> Sequence[str]:
    """The added columns follow `row`."""
    return [
        name for name in schema.names[schema.names.index("row") :] if name.startswith("flagged")
    ]


def _parts(file: int, ends: Sequence[int]) -> dict[str, range]:
    rows = map(range, [0, *ends], ends)
    return {f"part-{file:05}-{number:05}.parquet": own for number, own in enumerate(rows)}
