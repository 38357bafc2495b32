"""Reads a Parquet file, checked against its seal or, if it has none, against its own metadata."""

import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from farm.store.checksums import MismatchError, Seal

UNREADABLE = (OSError, pa.ArrowException, UnicodeError, OverflowError)
"""What reading a damaged file can raise."""


def open_parquet(file: pa.NativeFile, name: str) -> pq.ParquetFile:
    if seal := Seal.of(file):
        reader = RangeReader(partial(seal.read, file), seal.size, file.close)
        return pq.ParquetFile(pa.PythonFile(reader, "r"), pre_buffer=False)
    return UnsealedChecks(file, name).open(file)


class UnsealedChecks:
    """Checks a file with no seal, by its pages' checksums and by comparing footer and pages."""

    def __init__(self, file: pa.NativeFile, name: str = "") -> None:
        """Checks the whole file now, unless it is a shard, whose name vouches for its footer."""
        self.size: int = file.size()
        self._footer = footer = pq.read_metadata(file)
        groups = [footer.row_group(n) for n in range(footer.num_row_groups)]
        if footer.num_rows != sum(group.num_rows for group in groups):
            raise MismatchError("its footer contradicts itself")
        self._unchecked: dict[int, tuple[int, int]] = {}
        if name.startswith("activations/"):
            firsts = (group.column(0) for group in groups)
            starts = [first.dictionary_page_offset or first.data_page_offset for first in firsts]
            end = self.size - footer.serialized_size
            self._unchecked = dict(enumerate(pairwise([*starts, end])))
        else:
            for group in range(len(groups)):
                self._check(file, group)

    def open(self, file: pa.NativeFile) -> pq.ParquetFile:
        return pq.ParquetFile(file, metadata=self._footer, page_checksum_verification=True)

    def read(self, file: pa.NativeFile, start: int, stop: int) -> bytes:
        """Returns some bytes, and checks each row group the first time that any of it is read."""
        for group, (first, end) in self._unchecked.copy().items():
            if first < stop and start < end:
                self._check(file, group)
        return bytes(file.read_at(stop - start, start))

    def _check(self, file: pa.NativeFile, group: int) -> None:
        # Reading comes first: it raises where asking for a column's metadata aborts the process.
        rows = self.open(file).read_row_group(group, use_threads=False)
        rows.validate(full=True)
        metadata = self._footer.row_group(group)
        chunks = [metadata.column(n) for n in range(metadata.num_columns)]
        # A column whose name has changed would pass for one that an older run lacks.
        columns = map(self._footer.schema.column, range(self._footer.num_columns))
        declared = [(column.path, column.physical_type) for column in columns]
        flat = (chunk for chunk in chunks if chunk.path_in_schema in rows.column_names)
        if (
            len(rows) != metadata.num_rows
            or [(chunk.path_in_schema, chunk.physical_type) for chunk in chunks] != declared
            or not all(_statistics_match(chunk, rows[chunk.path_in_schema]) for chunk in flat)
        ):
            raise MismatchError("its footer contradicts its rows")
        self._unchecked.pop(group, None)


def _statistics_match(chunk: pq.ColumnChunkMetaData, values: pa.ChunkedArray) -> bool:
    """Tells whether a footer's statistics are true. DuckDB skips rows and answers by them alone."""
    if (stats := chunk.statistics) is None:
        return True
    if stats.has_null_count and stats.null_count != values.null_count:
        return False
    if not stats.has_min_max:
        return True
    return bool(pc.min_max(values).as_py() == {"min": stats.min, "max": stats.max})


class RangeReader:
    """A file whose bytes come from `read(start, stop)`.

    DuckDB's threads seek and read one file at once, so each has a position of its own.
    """

    closed = False

    def __init__(
        self, read: Callable[[int, int], bytes], size: int, close: Callable[[], None]
    ) -> None:
        self._read, self._size, self.close = read, size, close
        # By id, as threading.local forgets a thread that Python did not start between calls.
        self._positions: dict[int, int] = {}

    def tell(self) -> int:
        return self._positions.get(threading.get_ident(), 0)

    def seek(self, position: int, whence: int = os.SEEK_SET) -> None:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        self._positions[threading.get_ident()] = origin + position

    def read(self, size: int) -> bytes:
        data = self._read(self.tell(), min(self.tell() + size, self._size))
        self.seek(len(data), os.SEEK_CUR)
        return data
