"""Shards of vectors: one file each, with the same keys in a row group for each layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import methodcaller

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from farm.store.storage import Storage
from farm.util.hashing import digest

_VECTOR = pa.list_(pa.field("element", pa.float32(), nullable=False))
_COLUMNS = {"layer": pa.int32(), "key": pa.string(), "vector": _VECTOR}
SCHEMA = pa.schema([pa.field(name, kind, nullable=False) for name, kind in _COLUMNS.items()])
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
    """Some rows of a shard, and where they go in the matrix that is being read."""

    shard: str
    row_group: int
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
            writer.write_table(pa.table(columns, schema=SCHEMA), row_group_size=len(keys))
    return Shard(name, keys, layers)


def read_vectors(storage: Storage, locations: Sequence[Location]) -> Float[np.ndarray, "row width"]:
    """Reads the vectors that `Index.locate` found, in the order of its keys."""
    vectors, count = np.empty((0, 0), np.float32), sum(len(place.rows) for place in locations)
    for location in locations:
        # With its keys, so that their checksums are tried before SQL relies on them.
        read = methodcaller("read_row_group", location.row_group, use_threads=False)
        lists = storage.read_or_discard(location.shard, read)["vector"]
        # Joining chunks copies them, even if there is only one.
        values = (lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()).values
        matrix = values.to_numpy().reshape(len(lists), -1)
        if not vectors.size:
            vectors = np.empty((count, matrix.shape[1]), np.float32)
        is_whole = np.array_equal(location.rows, np.arange(len(matrix)))
        vectors[location.targets] = matrix if is_whole else matrix[location.rows]
    return vectors


def is_mislabelled(storage: Storage, name: str) -> bool:
    """Tells whether a shard's name differs from the hash of its keys and its footer's layers."""
    with storage.parquet(name) as file:
        return not name.endswith(file_name(*keys_and_layers(file)))


def file_name(keys: Sequence[str], layers: Sequence[int]) -> str:
    # By content, so that a retry replaces the shard and does not add a second.
    return f"{digest(keys, layers)}.parquet"


def keys_and_layers(file: pq.ParquetFile) -> tuple[list[str], tuple[int, ...]]:
    if file.schema_arrow != SCHEMA:
        return [], ()
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    # pyarrow aborts the process if asked for statistics that are not of their column's type.
    kind, chunks = file.schema.column(0).physical_type, (group.column(0) for group in groups)
    statistics = (chunk.physical_type == kind and chunk.statistics for chunk in chunks)
    layers = tuple(s.min if s and s.min == s.max else -1 for s in statistics)
    return file.read_row_group(0, ["key"], use_threads=False)["key"].to_pylist(), layers
