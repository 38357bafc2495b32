"""Streams Parquet, and the Arrow batches that `save_to_disk` writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from farm.data.input_file import InputFile
from farm.data.table import Record, Table
from farm.errors import FarmError, first_line

ROWS_AT_ONCE = 1024


def read_columnar(path: InputFile, source: str, *, is_parquet: bool) -> Table:
    kind, batches = ("Parquet", _parquet_batches) if is_parquet else ("Arrow", _arrow_batches)
    explaining = partial(_explaining_errors, source, kind)

    def records(start: int) -> Iterator[Record]:
        with explaining():
            for first, batch in batches(path, start):
                skipped = max(0, start - first)
                for n, row in enumerate(batch.slice(skipped).to_pylist(), first + skipped + 1):
                    yield Record(f"{source}, row {n}", row, pads_keys=True)

    with explaining():
        if is_parquet:
            with path.open() as opened, pq.ParquetFile(opened) as file:
                columns, size = file.schema_arrow.names, file.metadata.num_rows
        else:
            with path.open() as file:
                stream = pa.ipc.open_stream(file)
                columns, size = stream.schema.names, sum(map(len, stream))
    return Table(source, list(dict.fromkeys(columns)), size, records)


def _parquet_batches(path: InputFile, start: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields batches with their first rows' numbers, from the row group that holds `start`."""
    with path.open() as opened:
        file = pq.ParquetFile(opened, buffer_size=2**20, pre_buffer=False)
        first = 0
        for group in range(file.num_row_groups):
            if first + (rows := file.metadata.row_group(group).num_rows) <= start:
                first += rows
                continue
            for batch in file.iter_batches(ROWS_AT_ONCE, [group], use_threads=False):
                yield first, batch
                first += len(batch)


def _arrow_batches(path: InputFile, _start: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    with path.open() as file:
        first = 0
        for whole in pa.ipc.open_stream(file):
            for at in range(0, len(whole), ROWS_AT_ONCE):
                yield first + at, whole.slice(at, ROWS_AT_ONCE)
            first += len(whole)


@contextmanager
def _explaining_errors(source: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise FarmError(f"{source} does not read as {kind} ({first_line(error)}).") from error
