"""Shards of vectors: one file each, with the same keys at each layer in turn.

In a shard of sequences, a key has a row for each of its tokens.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from farm.store.checksums import MismatchError
from farm.store.storage import Storage
from farm.util.hashing import digest
from farm.util.ragged import ranges

_VECTOR = pa.list_(pa.field("element", pa.float32(), nullable=False))
_COLUMNS = {"layer": pa.int32(), "key": pa.string(), "vector": _VECTOR}
SCHEMA = pa.schema([pa.field(name, kind, nullable=False) for name, kind in _COLUMNS.items()])
SEQUENCE_SCHEMA = SCHEMA.append(pa.field("token", pa.int32(), nullable=False))
SEQUENCES = "tokens-"
"""Starts the name of a shard of sequences."""
ROW_GROUP_BYTES = 2**22
"""Each of DuckDB's threads holds many copies of a row group. A larger layer takes several."""
_WRITER_OPTIONS = {
    "compression": "zstd",
    "compression_level": 1,
    "use_dictionary": ["layer"],
    "use_byte_stream_split": ["vector.list.element"],
    "write_statistics": ["layer"],
    "write_page_checksum": True,
}


@dataclass(frozen=True)
class Shard:
    name: str
    keys: Sequence[str]
    layers: tuple[int, ...]
    lengths: Sequence[int] | None = None
    """The tokens of each key, if it holds sequences."""

    @classmethod
    def of(cls, file: pq.ParquetFile) -> Self:
        """Reads a file's keys and layers. Its name is the one that these should give it."""
        keys, layers = _keys_and_layers(file)
        if "token" not in file.schema_arrow.names:
            return cls.named(keys.to_pylist(), layers)
        runs = pc.run_end_encode(keys)
        return cls.named(
            runs.values.to_pylist(), layers, np.diff(runs.run_ends, prepend=0).tolist()
        )

    @classmethod
    def named(
        cls, keys: Sequence[str], layers: tuple[int, ...], lengths: Sequence[int] | None = None
    ) -> Self:
        # By content, so that a retry replaces the shard and does not add a second.
        name = SEQUENCES + digest(keys, layers, lengths) if lengths else digest(keys, layers)
        return cls(f"{name}.parquet", keys, layers, lengths)


@dataclass(frozen=True, eq=False)
class Location:
    """Some rows of a shard, in rising order, and where they go in the matrix that is being read."""

    shard: str
    layer: int
    rows: Int[np.ndarray, " row"]
    targets: Int[np.ndarray, " row"]


def write_shard(
    storage: Storage,
    model_key: str,
    keys: Sequence[str],
    layers: tuple[int, ...],
    vectors: Iterable[Float[np.ndarray, "row width"]],
    lengths: Sequence[int] | None = None,
) -> Shard:
    """Commits a shard. `vectors` gives a matrix for each layer. Sequences have `lengths`."""
    shard, counts = Shard.named(keys, layers, lengths), np.array(lengths or [1] * len(keys))
    name, schema = f"activations/{model_key}/{shard.name}", SEQUENCE_SCHEMA if lengths else SCHEMA
    key_column = pa.array(keys, pa.string()).take(np.arange(len(keys)).repeat(counts))
    tokens = [ranges(0 * counts, counts).astype(np.int32)] if lengths else []
    with storage.commit(name) as file, pq.ParquetWriter(file, schema, **_WRITER_OPTIONS) as writer:
        for layer, matrix in zip(layers, vectors, strict=True):
            offsets = np.arange(len(key_column) + 1, dtype=np.int32) * matrix.shape[1]
            lists = pa.ListArray.from_arrays(offsets, matrix.ravel(), _VECTOR)
            columns = [np.full(len(key_column), layer, np.int32), key_column, lists, *tokens]
            rows = max(1, ROW_GROUP_BYTES // (4 * matrix.shape[1]))
            writer.write_table(pa.table(columns, schema=schema), row_group_size=rows)
    return replace(shard, name=name)


def read_vectors(storage: Storage, locations: Sequence[Location]) -> Float[np.ndarray, "row width"]:
    """Reads the vectors that `Index.locate` found, in the order of its keys."""
    vectors, count = np.empty((0, 0), np.float32), sum(len(place.rows) for place in locations)
    for location in locations:
        read = partial(_read_layer, location=location)
        for start, matrix in storage.read_or_discard(location.shard, read):
            if not vectors.size:
                vectors = np.empty((count, matrix.shape[1]), np.float32)
            among = slice(*location.rows.searchsorted([start, start + len(matrix)]))
            rows = location.rows[among] - start
            is_whole = np.array_equal(rows, np.arange(len(matrix)))
            vectors[location.targets[among]] = matrix if is_whole else matrix[rows]
    return vectors


def _read_layer(
    file: pq.ParquetFile, location: Location
) -> list[tuple[int, Float[np.ndarray, "row width"]]]:
    """Reads the row groups that hold any of the rows. Gives each with its first row's number."""
    groups = [n for n, held in enumerate(_layers_by_group(file)) if held == location.layer]
    if not groups:
        raise MismatchError(f"it has no layer {location.layer}")
    matrices, start = [], 0
    for group in groups:
        size = file.metadata.row_group(group).num_rows
        if len(groups) == 1 or np.diff(location.rows.searchsorted([start, start + size])):
            # With their keys, so that those checksums are tried before SQL relies on them.
            lists = file.read_row_group(group, use_threads=False)["vector"]
            lists = lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()
            matrices.append((start, lists.flatten().to_numpy().reshape(len(lists), -1)))
        start += size
    return matrices


def is_mislabelled(storage: Storage, name: str) -> bool:
    """Tells whether a shard's name differs from the hash of its keys and its footer's layers."""
    with storage.parquet(name) as file:
        return not name.endswith(f"/{Shard.of(file).name}")


def holds_sequences(name: str) -> bool:
    return name.rpartition("/")[2].startswith(SEQUENCES)


def _keys_and_layers(file: pq.ParquetFile) -> tuple[pa.Array, tuple[int, ...]]:
    is_shard = file.schema_arrow in (SCHEMA, SEQUENCE_SCHEMA)
    by_group = _layers_by_group(file) if is_shard else []
    layers = tuple(dict.fromkeys(by_group))
    first = range(by_group.count(layers[0]) if layers else 0)
    if not first or by_group != [layer for layer in layers for _ in first]:
        return pa.array([], pa.string()), ()
    return file.read_row_groups(first, ["key"], use_threads=False)["key"].combine_chunks(), layers


def _layers_by_group(file: pq.ParquetFile) -> list[int]:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    # pyarrow aborts the process if asked for statistics that are not of their column's type.
    kind, chunks = file.schema.column(0).physical_type, (group.column(0) for group in groups)
    statistics = (chunk.physical_type == kind and chunk.statistics for chunk in chunks)
    return [s.min if s and s.min == s.max else -1 for s in statistics]
