"""The store's files, in a folder or on S3: its format version, commits, and checked reads."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from farm.errors import DamagedError, FarmError, first_line
from farm.store.checksums import Seal, add_seal
from farm.store.parquet_reader import UNREADABLE, UnsealedChecks, open_parquet
from farm.util.filesystems import S3, FileSystem, filesystem_of

FORMAT = 1
MARKER = "farm.json"
WRITER_OPTIONS = {"compression": "zstd", "write_page_checksum": True}

Root = Path | str
"""An absolute folder, or an s3:// address."""
T = TypeVar("T")


def store_path(given: str | Path | None) -> Root:
    name = str(given or os.environ.get("FARM_STORE") or "~/farm-store")
    if "://" not in name:
        return Path(name).expanduser().resolve()
    if not re.fullmatch(rf"{S3}[\w.-]+(/[\w.=+-]+)*/?", name):
        # It is not repeated, as it may hold a key.
        raise FarmError(
            "A store is a folder, or s3://BUCKET/PREFIX in letters, digits and ._=+-. "
            "Give credentials and an endpoint in the AWS_* variables."
        )
    return name.rstrip("/")


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    age: float
    """Seconds since it was written."""

    @property
    def is_hidden(self) -> bool:
        return self.name.rpartition("/")[2].startswith(".")


@dataclass(frozen=True)
class Storage:
    """Reads and writes files by names relative to `root`. Hidden ones are unfinished commits."""

    root: Root
    sentinel: str = MARKER
    """A file that tells this store from another at the same path on another node."""
    discards: bool = True
    """Whether reading a damaged file that can be computed again deletes it."""

    @classmethod
    def open(cls, root: Root) -> Self:
        storage = cls(root)
        if not storage.exists(MARKER):
            raise FarmError(
                f"There is no store at {root}. Run a sweep first, or name one with --store."
            )
        try:
            version = json.loads(storage.read_bytes(MARKER))["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise FarmError(f"{root}/{MARKER} does not read ({first_line(error)}).") from error
        if version != FORMAT:
            raise FarmError(
                f"The store {root} has format {version}, and this release reads format {FORMAT}. "
                "Upgrade probe-farm."
            )
        return storage

    @classmethod
    def create(cls, root: Root) -> Self:
        """Opens the store at `root`, which is first made if the folder is absent or empty."""
        storage = cls(root)
        if not (names := storage.entries("")):
            storage.write_bytes(MARKER, json.dumps({"format": FORMAT}).encode())
        elif MARKER not in names:
            raise FarmError(f"{root} holds other files. Name a store, or a new or empty folder.")
        return cls.open(root)

    def require_visible(self) -> Self:
        """Returns itself, or raises if this node does not reach the same files as the driver."""
        if not self.exists(self.sentinel):
            raise FarmError(
                f"A node of the cluster does not see the store {self.root}. "
                "Use s3://, or a folder that every node mounts at the same path."
            )
        return self

    @property
    def filesystem(self) -> FileSystem:
        with self.explaining_errors("reach", ""):
            return filesystem_of(self.root)

    @property
    def read_threads(self) -> int:
        """Returns how many small files are worth reading at once."""
        return 16 if isinstance(self.root, str) else 1

    def path(self, name: str) -> str:
        return f"{self.filesystem.base}/{name}".removesuffix("/")

    @contextmanager
    def commit(self, name: str) -> Iterator[pa.NativeFile]:
        """Opens a file that takes its name, replacing any other, once it is whole and durable."""
        path, finish = self.path(name), add_seal if name.endswith(".parquet") else None
        with self.explaining_errors("write", name), self.filesystem.commit(path, finish) as file:
            yield file

    def write_bytes(self, name: str, data: bytes = b"\n") -> None:
        """Commits exactly these bytes, so a copy of a damaged file is never sealed as whole."""
        path = self.path(name)
        with self.explaining_errors("write", name), self.filesystem.commit(path, None) as file:
            file.write(data)

    def write(self, name: str, table: pa.Table) -> None:
        with self.commit(name) as file:
            pq.write_table(table, file, **WRITER_OPTIONS)

    def delete(self, name: str) -> None:
        with self.explaining_errors("delete", name), suppress(FileNotFoundError):
            self.filesystem.files.delete_file(self.path(name))

    def open_file(self, name: str) -> pa.NativeFile:
        with self.explaining_errors("read", name):
            return self.filesystem.files.open_input_file(self.path(name))

    @contextmanager
    def stream(self, name: str) -> Iterator[pa.NativeFile]:
        with self.explaining_errors("read", name), self.open_file(name) as file:
            yield file

    def read_bytes(self, name: str) -> bytes:
        with self.stream(name) as file:
            return bytes(file.read())

    @contextmanager
    def parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        with self.stream(name) as file:
            yield open_parquet(file, name)

    def read(self, name: str) -> pa.Table:
        with self.parquet(name) as file:
            return file.read(use_threads=False)

    def read_or_discard(self, name: str, read: Callable[[pq.ParquetFile], T]) -> T:
        """Reads a file that can be computed again. A damaged one is deleted, so that it will be."""
        try:
            with self.parquet(name) as file:
                return read(file)
        except FarmError as error:
            if not self.is_lost(name):
                raise
            if self.discards:
                self.delete(name)
            raise DamagedError(f"{self.root}/{name} was missing or damaged.") from error

    def read_intact(self, folder: str, read: Callable[[pq.ParquetFile], T]) -> dict[str, T]:
        """Calls `read_or_discard` on a folder's files, several at once, and skips damaged ones."""

        def attempt(name: str) -> list[tuple[str, T]]:
            try:
                return [(name, self.read_or_discard(name, read))]
            except DamagedError:
                return []

        with ThreadPoolExecutor(self.read_threads) as threads:
            return dict(chain.from_iterable(threads.map(attempt, self.parquet_files(folder))))

    def is_damaged(self, name: str) -> bool:
        """Checks a file. It is fetched first, so a network's fault is never taken for damage."""
        data = pa.BufferReader(self.read_bytes(name))
        try:
            if seal := Seal.of(data):
                seal.check_all(data)
            else:
                UnsealedChecks(data)
        except UNREADABLE:
            return True
        return False

    def is_lost(self, name: str) -> bool:
        return not self.exists(name) or self.is_damaged(name)

    def exists(self, name: str) -> bool:
        with self.explaining_errors("reach", ""):
            return bool(self.filesystem.files.get_file_info(self.path(name)).is_file)

    def parquet_files(self, folder: str) -> list[str]:
        """Lists the Parquet files directly in `folder`."""
        return [name for name in self.entries(folder) if name.endswith(".parquet")]

    def entries(self, folder: str) -> list[str]:
        infos = (info for info in self._list(folder, recursive=False) if info.base_name[0] != ".")
        return sorted(f"{folder}/{info.base_name}".lstrip("/") for info in infos)

    def walk(self, folder: str = "") -> list[Entry]:
        """Lists every file at any depth, hidden ones too."""
        start, now = len(self.filesystem.base) + 1, time.time()
        infos = (info for info in self._list(folder, recursive=True) if info.is_file)
        entries = (Entry(i.path[start:], i.size, now - i.mtime.timestamp()) for i in infos)
        return sorted(entries, key=lambda entry: entry.name)

    def _list(self, folder: str, *, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path(folder), allow_not_found=True, recursive=recursive)
        with self.explaining_errors("list", folder):
            return list(self.filesystem.files.get_file_info(selector))

    @contextmanager
    def explaining_errors(self, verb: str, name: str) -> Iterator[None]:
        """Turns a failure of the storage, or of a file, into a one-line FarmError."""
        try:
            yield
        except UNREADABLE as error:
            is_local = isinstance(self.root, Path)
            suspects = "space and permissions" if is_local else "bucket, credentials and endpoint"
            remedy = ", or run `farm store verify`" * (verb == "read")
            raise FarmError(
                f"Cannot {verb} {self.root}/{name} ({first_line(error)}). "
                f"Check its {suspects}{remedy}."
            ) from error
