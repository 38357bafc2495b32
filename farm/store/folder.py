"""The store's files: its format version, and commits that happen whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from farm.errors import FarmError, first_line

FORMAT = 1
MARKER = "farm.json"

_FILES = fs.LocalFileSystem()


def store_path(given: str | Path | None) -> Path:
    name = str(given or os.environ.get("FARM_STORE") or "~/farm-store")
    if "://" in name:
        raise FarmError(f"The store {name} is not a folder. Name one that every node can reach.")
    return Path(name).expanduser().resolve()


@dataclass(frozen=True)
class Folder:
    """Files are named relative to `root`. Hidden ones are commits that have not happened."""

    root: Path

    @classmethod
    def open(cls, root: Path) -> Self:
        try:
            version = json.loads((root / MARKER).read_bytes())["format"]
        except FileNotFoundError as error:
            raise FarmError(
                f"There is no store at {root}. Run a sweep first, or name one with --store."
            ) from error
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FarmError(f"{root / MARKER} does not read ({first_line(error)}).") from error
        if version != FORMAT:
            raise FarmError(
                f"The store {root} has format {version}, and this release reads format {FORMAT}. "
                "Upgrade probe-farm."
            )
        return cls(root)

    @classmethod
    def create(cls, root: Path) -> Self:
        """Opens the store at `root`, which is first made if the folder is absent or empty."""
        names = {path.name for path in root.glob("[!.]*")}
        if names and MARKER not in names:
            raise FarmError(f"{root} holds other files. Name a store, or a new or empty folder.")
        if not names:
            with cls(root).commit(MARKER) as file:
                file.write(json.dumps({"format": FORMAT}).encode())
        return cls.open(root)

    @contextmanager
    def commit(self, name: str) -> Iterator[pa.NativeFile]:
        """A file that takes its name, replacing any other, only once it is whole and on disk."""
        path = self.root / name
        draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with _writing(path):
                _FILES.create_dir(str(path.parent))
                with pa.OSFile(str(draft), "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                _FILES.move(str(draft), str(path))
        finally:
            with suppress(OSError):
                _FILES.delete_file(str(draft))

    @contextmanager
    def commit_folder(self, name: str) -> Iterator[Path]:
        """A folder that takes its name only once it is whole. If two are made, the first stays."""
        path = self.root / name
        draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with _writing(path):
                draft.mkdir(parents=True)
                yield draft
                for each in draft.iterdir():
                    with each.open("rb") as file:
                        os.fsync(file.fileno())
                if not path.exists():
                    draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def write(self, name: str, table: pa.Table) -> None:
        with self.commit(name) as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)

    @contextmanager
    def parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        path = self.root / name
        try:
            with pq.ParquetFile(path, filesystem=_FILES, page_checksum_verification=True) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise FarmError(
                f"{path} does not read ({first_line(error)}). If it is damaged, delete it and run "
                "the sweep again."
            ) from error

    def read(self, name: str) -> pa.Table:
        with self.parquet(name) as file:
            return file.read(use_threads=False)

    def files(self, folder: str) -> list[str]:
        """The Parquet files directly in `folder`."""
        return [name for name in self.entries(folder) if name.endswith(".parquet")]

    def entries(self, folder: str) -> list[str]:
        found = _FILES.get_file_info(fs.FileSelector(str(self.root / folder), allow_not_found=True))
        return sorted(f"{folder}/{info.base_name}" for info in found if info.base_name[0] != ".")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FarmError(
            f"Cannot write {path} ({first_line(error)}). Check its space and permissions."
        ) from error
