"""Joins a run's small parts, since a query pays for each file that it opens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from farm.store.manifest import table_of
from farm.store.parquet_reader import open_parquet
from farm.store.storage import WRITER_OPTIONS, Entry, Storage

MERGED_BYTES = 2**26
ROW_GROUP_BYTES = 2**25
"""In memory, where a part's repeated names make it many times larger than its file."""


def merge_parts(storage: Storage, run: str) -> None:
    """Merges the tables of a run that has yet to finish, and that no view therefore shows."""
    by_table = defaultdict(list)
    for entry in storage.walk(f"runs/{run}"):
        if entry.name.endswith(".parquet") and not entry.is_hidden:
            by_table[table_of(entry.name)].append(entry)
    by_table.pop("runs", None)
    with ThreadPoolExecutor(storage.read_threads) as threads:
        for first, *others in chain.from_iterable(map(_batches, by_table.values())):
            if others:
                _write(storage, first, threads.map(storage.read_bytes, [first, *others]))
                list(threads.map(storage.delete, others))


def _write(storage: Storage, name: str, files: Iterator[bytes]) -> None:
    tables = (open_parquet(pa.BufferReader(data), name).read(use_threads=False) for data in files)
    with storage.commit(name) as file:
        group = [next(tables)]
        size = group[0].nbytes
        with pq.ParquetWriter(file, group[0].schema, **WRITER_OPTIONS) as writer:
            for table in tables:
                if size > ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(group))
                    group, size = [], 0
                group.append(table)
                size += table.nbytes
            writer.write_table(pa.concat_tables(group))


def _batches(parts: Sequence[Entry]) -> Iterator[list[str]]:
    names, size = list[str](), 0
    for part in parts:
        if names and size + part.size > MERGED_BYTES:
            yield names
            names, size = [], 0
        names.append(part.name)
        size += part.size
    yield names
