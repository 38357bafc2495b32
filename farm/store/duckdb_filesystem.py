"""The store as DuckDB sees it. Each byte is checked as it is read, and no other byte is.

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
from farm.store.manifest import Expected
from farm.store.parquet_reader import Reader, Unsealed
from farm.store.shards import is_mislabelled
from farm.store.storage import Storage

PREFIX = "farm://"


class CheckedFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """Serves one connection. Its paths are the store's names, after `PREFIX`."""

    protocol = PREFIX.removesuffix("://")
    cachable = False

    def __init__(self, folder: Storage) -> None:
        super().__init__()
        self._folder = folder
        self._expected: dict[str, Expected] = {}
        self._checks: dict[str, Seal | Unsealed] = {}
        self._stand_ins: dict[str, pa.Buffer | FarmError] = {}

    def expect(self, files: Iterable[Expected]) -> list[str]:
        """The names of the files, none of which is opened until DuckDB asks for it."""
        named = {file.name: file for file in files}
        self._expected |= named
        return list(named)

    def blank(self, schema: pa.Schema) -> str:
        """The name of a file with no rows. At the head of a list, it alone is read to plan."""
        sink = pa.BufferOutputStream()
        pq.write_table(schema.empty_table(), sink)
        return self._stand_in(sink.getvalue())

    def failing(self, error: FarmError) -> str:
        """The name of a file that raises `error` when it is opened."""
        return self._stand_in(error)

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
        found = self._blank(name) if name in self._stand_ins else self._checks_of(name)
        return {"name": name, "size": found.size, "type": "file"}

    def _open(self, path: str, **_options: Any) -> Reader:
        if path in self._stand_ins:
            blank = self._blank(path)
            return Reader(lambda a, b: blank[a:b].to_pybytes(), blank.size, lambda: None)
        expected, checks = self._expected_of(path), self._checks_of(path)
        with expected.reading():
            file = self._folder.open_file(path)

        def read(start: int, stop: int) -> bytes:
            with expected.reading(), self._folder.trying("read", path):
                return checks.read(file, start, stop)

        return Reader(read, checks.size, file.close)

    def _checks_of(self, name: str) -> Seal | Unsealed:
        if name not in self._checks:
            expected = self._expected_of(name)
            with expected.reading():
                checks = expected.seal() or self._unsealed(name)
                if name.startswith("activations/") and is_mislabelled(self._folder, name):
                    raise expected.error
            self._checks[name] = checks
        return self._checks[name]

    def _unsealed(self, name: str) -> Unsealed:
        with self._folder.stream(name) as file:
            return Unsealed(file, name)

    def _expected_of(self, name: str) -> Expected:
        return self._expected.get(name) or Expected(self._folder, name, "Run `farm store verify`.")

    def _stand_in(self, content: pa.Buffer | FarmError) -> str:
        name = f"stand-ins/{len(self._stand_ins)}.parquet"
        self._stand_ins[name] = content
        return name

    def _blank(self, name: str) -> pa.Buffer:
        if isinstance(content := self._stand_ins[name], FarmError):
            raise FarmError(str(content))
        return content
