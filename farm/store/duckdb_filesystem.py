"""The file system through which DuckDB reads a store. It checks exactly the bytes that are read.

It also lets DuckDB read S3 with the same credentials and retries as everything else.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from farm.errors import FarmError
from farm.store.checksums import Seal
from farm.store.manifest import RequiredFile
from farm.store.parquet_reader import RangeReader, UnsealedChecks
from farm.store.shards import is_mislabelled
from farm.store.storage import Storage

PREFIX = "farm://"


class CheckedFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Serves one connection. Its paths are the store's names, after `PREFIX`."""

    protocol = PREFIX.removesuffix("://")
    cachable = False

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = storage
        self._required: dict[str, RequiredFile] = {}
        self._checks: dict[str, Seal | UnsealedChecks] = {}
        self._placeholders: dict[str, pa.Buffer | FarmError] = {}

    def register(self, files: Iterable[RequiredFile]) -> list[str]:
        """Records the files and returns their names. None is opened until DuckDB asks for it."""
        by_name = {file.name: file for file in files}
        self._required |= by_name
        return list(by_name)

    def empty_file(self, schema: pa.Schema) -> str:
        """Names a file with no rows. If it heads a list, DuckDB reads no other to plan a query."""
        sink = pa.BufferOutputStream()
        pq.write_table(schema.empty_table(), sink)
        return self.placeholder(sink.getvalue())

    def placeholder(self, content: pa.Buffer | FarmError) -> str:
        """Names a file in memory that holds these bytes, or raises this error when it is opened."""
        name = f"stand-ins/{len(self._placeholders)}.parquet"
        self._placeholders[name] = content
        return name

    def glob(self, path: str, **_options: Any) -> list[str]:
        # A missing file must fail the scan that needs it, and neither drop out nor fail the plan.
        return [self._strip_protocol(path)]

    def exists(self, _path: str, **_options: Any) -> bool:
        return True

    isfile = exists

    def isdir(self, _path: str) -> bool:
        return False

    def modified(self, _path: str) -> datetime:
        # A connection keeps the first seal that it finds, so to it a file never changes.
        return datetime(2000, 1, 1, tzinfo=UTC)

    def info(self, path: str, **_options: Any) -> dict[str, Any]:
        name = self._strip_protocol(path)
        load = self._placeholder_bytes if name in self._placeholders else self._checks_of
        return {"name": name, "size": load(name).size, "type": "file"}

    def _open(self, path: str, **_options: Any) -> RangeReader:
        if path in self._placeholders:
            data = self._placeholder_bytes(path)
            return RangeReader(lambda a, b: data[a:b].to_pybytes(), data.size, lambda: None)
        required, checks = self._required_file(path), self._checks_of(path)
        with required.reading():
            file = self._storage.open_file(path)

        def read(start: int, stop: int) -> bytes:
            with required.reading(), self._storage.explaining_errors("read", path):
                return checks.read(file, start, stop)

        return RangeReader(read, checks.size, file.close)

    def _checks_of(self, name: str) -> Seal | UnsealedChecks:
        if name not in self._checks:
            required = self._required_file(name)
            with required.reading():
                checks = required.seal() or self._unsealed_checks(name)
                if name.startswith("activations/") and is_mislabelled(self._storage, name):
                    raise required.error
            self._checks[name] = checks
        return self._checks[name]

    def _unsealed_checks(self, name: str) -> UnsealedChecks:
        with self._storage.stream(name) as file:
            return UnsealedChecks(file, name)

    def _required_file(self, name: str) -> RequiredFile:
        remedy = "Run `farm store verify`."
        return self._required.get(name) or RequiredFile(self._storage, name, remedy)

    def _placeholder_bytes(self, name: str) -> pa.Buffer:
        if isinstance(content := self._placeholders[name], FarmError):
            raise FarmError(str(content))
        return content
