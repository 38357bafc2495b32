"""Lets DuckDB read S3 through pyarrow, with the same credentials and retries as everything else."""

import threading
from datetime import datetime
from typing import Any

import fsspec
import pyarrow as pa
from pyarrow import fs

from farm.store.media import S3_IN_DUCKDB


class RemoteFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol = S3_IN_DUCKDB.removesuffix("://")
    cachable = False

    def __init__(self, files: fs.FileSystem) -> None:
        super().__init__()
        self._files = files
        self._infos: dict[str, fs.FileInfo] = {}

    def info(self, path: str, **_options: Any) -> dict[str, Any]:
        found = self._find(path)
        return {"name": found.path, "size": found.size, "type": "file"}

    def modified(self, path: str) -> datetime:
        moment: datetime = self._find(path).mtime
        return moment

    def _open(self, path: str, **_options: Any) -> "_Reader":
        return _Reader(self._files.open_input_file(self._find(path).path))

    def _find(self, path: str) -> fs.FileInfo:
        path = self._strip_protocol(path)
        if path not in self._infos:
            if not (found := self._files.get_file_info(path)).is_file:
                raise FileNotFoundError(path)
            self._infos[path] = found
        return self._infos[path]


class _Reader:
    """DuckDB's threads seek and read one file at once, so each needs a position of its own."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        # By id, as threading.local forgets a thread that Python did not start between calls.
        self._positions: dict[int, int] = {}
        self.close = file.close

    def tell(self) -> int:
        return self._positions.get(threading.get_ident(), 0)

    def seek(self, position: int) -> None:
        self._positions[threading.get_ident()] = position

    def read(self, size: int) -> bytes:
        data: bytes = self._file.read_at(size, self.tell())
        self.seek(self.tell() + len(data))
        return data
