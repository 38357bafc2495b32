"""Shards of vectors: one file each, with the same keys at each layer in turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from farm.store.checksums import MismatchError
from farm.store.storage import Storage
from farm.util.hashing import digest

_VECTOR = pa.list_(pa.field("element", pa.float32(), nullable=False))
_COLUMNS = {"layer": pa.int32(), "key": pa.string(), "vector": _VECTOR}
SCHEMA = pa.schema([pa.field(name, kind, nullable=False) for name, kind in _COLUMNS.items()])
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
    vectors: Iterable[Float[np.ndarray, "key width"]],
) -> Shard:
    """Commits a shard. `vectors` gives a matrix for each layer."""
    name = f"activations/{model_key}/{file_name(keys, layers)}"
    key_column = pa.array(keys, pa.string())
    with storage.commit(name) as file, pq.ParquetWriter(file, SCHEMA, **_WRITER_OPTIONS) as writer:
        for layer, matrix in zip(layers, vectors, strict=True):
            offsets = np.arange(len(keys) + 1, dtype=np.int32) * matrix.shape[1]
            lists = pa.ListArray.from_arrays(offsets, matrix.ravel(), _VECTOR)
            columns = [np.full(len(keys), layer, np.int32), key_column, lists]
            rows = max(1, ROW_GROUP_BYTES // (4 * matrix.shape[1]))
            writer.write_table(pa.table(columns, schema=SCHEMA), row_group_size=rows)
    return Shard(name, keys, layers)


def read_vectors(storage: Storage, locations: Sequence[Location]) -> Float[np.ndarray, "row width"]:
    """Reads the vectors that `Index.locate` found, in the order of its keys."""
    vectors, count = np.empty((0, 0), np.float32), sum(len(place.rows) for place in locations)
    for location in locations:
        start, read = 0, partial(_read_layer, layer=location.layer)
        for matrix in storage.read_or_discard(location.shard, read):
            if not vectors.size:
                vectors = np.empty((count, matrix.shape[1]), np.float32)
            among = slice(*location.rows.searchsorted([start, start + len(matrix)]))
            rows, start = location.rows[among] - start, start + len(matrix)
            is_whole = np.array_equal(rows, np.arange(len(matrix)))
            vectors[location.targets[among]] = matrix if is_whole else matrix[rows]
    return vectors


def _read_layer(file: pq.ParquetFile, layer: int) -> list[Float[np.ndarray, "row width"]]:
    groups = [number for number, held in enumerate(_layers_by_group(file)) if held == layer]
    if not groups:
        raise MismatchError(f"it has no layer {layer}")
    # With their keys, so that those checksums are tried before SQL relies on them.
    tables = (file.read_row_group(group, use_threads=False) for group in groups)
    lists = (chunk for table in tables for chunk in table["vector"].chunks)
    return [chunk.flatten().to_numpy().reshape(len(chunk), -1) for chunk in lists]


def is_mislabelled(storage: Storage, name: str) -> bool:
    """Tells whether a shard's name differs from the hash of its keys and its footer's layers."""
    with storage.parquet(name) as file:
        return not name.endswith(file_name(*keys_and_layers(file)))


def file_name(keys: Sequence[str], layers: Sequence[int]) -> str:
    # By content, so that a retry replaces the shard and does not add a second.
    return f"{digest(keys, layers)}.parquet"


def keys_and_layers(file: pq.ParquetFile) -> tuple[list[str], tuple[int, ...]]:
    if file.schema_arrow != SCHEMA or not (by_group := _layers_by_group(file)):
        return [], ()
    layers = tuple(dict.fromkeys(by_group))
    first = range(by_group.count(layers[0]))
    if by_group != [layer for layer in layers for _ in first]:
        return [], ()
    return file.read_row_groups(first, ["key"], use_threads=False)["key"].to_pylist(), layers


def _layers_by_group(file: pq.ParquetFile) -> list[int]:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    # pyarrow aborts the process if asked for statistics that are not of their column's type.
    kind, chunks = file.schema.column(0).physical_type, (group.column(0) for group in groups)
    statistics = (chunk.physical_type == kind and chunk.statistics for chunk in chunks)
    return [s.min if s and s.min == s.max else -1 for s in statistics]
