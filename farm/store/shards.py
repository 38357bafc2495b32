"""Shards of vectors: one file each, with the same keys in a row group for each layer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import methodcaller

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from farm.store.storage import Storage
from farm.util.hashing import digest

SCHEMA = pa.schema(
    [
        pa.field("layer", pa.int32(), nullable=False),
        pa.field("key", pa.string(), nullable=False),
        pa.field("vector", pa.list_(pa.field("element", pa.float32(), False)), nullable=False),
    ]
)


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
    folder: Storage,
    model_key: str,
    keys: Sequence[str],
    layers: tuple[int, ...],
    vectors: Iterable[Float[np.ndarray, "key width"]],
) -> Shard:
    """`vectors` gives a matrix for each layer."""
    name = f"activations/{model_key}/{_file_name(keys, layers)}"
    key_column = pa.array(keys, pa.string())
    with (
        folder.commit(name) as file,
        pq.ParquetWriter(
            file,
            SCHEMA,
            compression="zstd",
            compression_level=1,
            use_dictionary=["layer"],
            use_byte_stream_split=["vector.list.element"],
            write_statistics=["layer"],
            write_page_checksum=True,
        ) as writer,
    ):
        for layer, matrix in zip(layers, vectors, strict=True):
            offsets = np.arange(len(keys) + 1, dtype=np.int32) * matrix.shape[1]
            lists = pa.ListArray.from_arrays(offsets, matrix.ravel(), SCHEMA.field("vector").type)
            table = pa.table(
                [np.full(len(keys), layer, np.int32), key_column, lists], schema=SCHEMA
            )
            writer.write_table(table, row_group_size=len(keys))
    return Shard(name, keys, layers)


def read_vectors(folder: Storage, locations: Sequence[Location]) -> Float[np.ndarray, "row width"]:
    """The vectors that `Index.locate` found, in the order of its keys."""
    vectors = np.empty((0, 0), np.float32)
    for location in locations:
        # With its keys, so that their checksums are tried before SQL relies on them.
        read = methodcaller("read_row_group", location.row_group, use_threads=False)
        lists = folder.read_or_discard(location.shard, read)["vector"]
        matrix = lists.combine_chunks().values.to_numpy().reshape(len(lists), -1)
        if not vectors.size:
            count = sum(len(each.rows) for each in locations)
            vectors = np.empty((count, matrix.shape[1]), np.float32)
        vectors[location.targets] = matrix[location.rows]
    return vectors


def is_mislabelled(folder: Storage, name: str) -> bool:
    """A shard's name covers its keys, and the layers that its footer tells."""
    with folder.parquet(name) as file:
        return not name.endswith(_file_name(*_contents(file)))


def _file_name(keys: Sequence[str], layers: Sequence[int]) -> str:
    # By content, so that a retry replaces the shard and does not add a second.
    return f"{digest(keys, layers)}.parquet"


def _contents(file: pq.ParquetFile) -> tuple[list[str], tuple[int, ...]]:
    if file.schema_arrow != SCHEMA:
        return [], ()
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    # pyarrow aborts the process if asked for statistics that are not of their column's type.
    kind, chunks = file.schema.column(0).physical_type, (group.column(0) for group in groups)
    told = (chunk.physical_type == kind and chunk.statistics for chunk in chunks)
    layers = tuple(each.min if each and each.min == each.max else -1 for each in told)
    return file.read_row_group(0, ["key"], use_threads=False)["key"].to_pylist(), layers


class Index:
    """Which shard holds each key of a model at each layer, read from the shards themselves."""

    def __init__(self, folder: Storage, model_key: str) -> None:
        self._places: dict[str, list[tuple[Shard, int]]] = {}
        for name, contents in folder.intact(f"activations/{model_key}", _contents).items():
            if name.endswith(_file_name(*contents)):
                self.add(Shard(name, *contents))

    def add(self, shard: Shard) -> None:
        for row, key in enumerate(shard.keys):
            self._places.setdefault(key, []).append((shard, row))

    def missing(self, key: str, layers: Iterable[int]) -> tuple[int, ...]:
        stored = (shard.layers for shard, _ in self._places.get(key, ()))
        return tuple(sorted(set(layers).difference(*stored)))

    def sources(self, key: str, layers: Iterable[int]) -> dict[str, list[int]]:
        """The layers to take from each shard. Where shards overlap, the first one counts."""
        wanted, sources = set(layers), {}
        for shard, _ in self._places[key]:
            if found := wanted.intersection(shard.layers):
                sources[shard.name] = sorted(found)
                wanted -= found
        return sources

    def locate(self, keys: Sequence[str], layer: int) -> list[Location]:
        moves: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
        for target, key in enumerate(keys):
            for shard, row in self._places.get(key, ()):
                if layer in shard.layers:
                    moves[shard.name, shard.layers.index(layer)].append((row, target))
                    break
            else:
                raise KeyError(f"Layer {layer} of {key} was never extracted.")
        return [Location(*place, *np.array(pairs, np.int32).T) for place, pairs in moves.items()]
