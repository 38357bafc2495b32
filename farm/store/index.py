"""Which shard holds each vector of a model, as a table that is joined to the wanted keys."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from jaxtyping import Int

from farm.store.shards import Location, Shard
from farm.store.storage import Storage

Layers = tuple[int, ...]
Keys = pl.Series | Sequence[str]

_NO_ROWS = pl.DataFrame(schema={"key": pl.String, "row": pl.UInt32})


class _Entry(NamedTuple):
    name: str
    layers: Layers
    rows: pl.DataFrame
    """Each key, and its first row in a layer."""

    @classmethod
    def of(cls, shard: Shard) -> Self:
        counts = np.array(shard.lengths or np.ones(len(shard.keys)), np.uint32)
        firsts = counts.cumsum(dtype=np.uint32) - counts
        return cls(
            shard.name, shard.layers, _series(shard.keys).to_frame().with_columns(row=firsts)
        )


class Index:
    """It is built by reading the shards' keys. Where shards overlap, the first counts.

    One thread may add shards while others look keys up.
    """

    def __init__(self, storage: Storage, model_key: str) -> None:
        found = storage.read_intact(f"activations/{model_key}", lambda f: _Entry.of(Shard.of(f)))
        self._entries = [e._replace(name=n) for n, e in found.items() if n.endswith(f"/{e.name}")]

    def add(self, shard: Shard) -> None:
        self._entries.append(_Entry.of(shard))

    def joined(self, others: Iterable[Self]) -> Self:
        """Gives an index of the shards that it and those of other models have now."""
        both = copy(self)
        both._entries = [entry for index in (self, *others) for entry in index._entries[:]]
        return both

    def missing(
        self, keys: Keys, layers: Iterable[int]
    ) -> tuple[list[Layers], Int[np.ndarray, " key"]]:
        """Gives the sets of layers that keys lack, and the number of each key's set."""
        sets, numbers = list[Layers]([()]), np.zeros(len(keys), int)
        for alike in self._held_together(layers):
            is_absent = self._places(keys, alike[0])["shard"].is_null().to_numpy()
            found, numbers = np.unique(2 * numbers + is_absent, return_inverse=True)
            sets = [tuple(sorted([*sets[n // 2], *alike * (n % 2)])) for n in found.tolist()]
        return sets, numbers

    def sources(self, keys: Keys, layers: Iterable[int]) -> pl.DataFrame:
        """Gives the layers to take from each shard. `target` is a key's place in `keys`."""
        names, frames = _series([entry.name for entry in self._entries[:]]), []
        for alike in self._held_together(layers):
            places = self._places(keys, alike[0]).drop_nulls("shard")
            shard, taken = names.gather(places["shard"]), pl.lit(alike, pl.List(pl.Int32))
            frames.append(places.select("target", shard=shard, layers=taken))
        return pl.concat(frames)

    def locate(self, keys: Keys, layer: int) -> list[Location]:
        places = self._places(keys, layer)
        if len(absent := places.filter(pl.col("shard").is_null())):
            raise KeyError(f"Layer {layer} of {absent['key'][0]} was never extracted.")
        locations = []
        for rows in places.drop("key").sort("shard", "row", "target").partition_by("shard"):
            moves = (rows[column].to_numpy().astype(np.int32) for column in ("row", "target"))
            locations.append(Location(self._entries[rows["shard"][0]].name, layer, *moves))
        return locations

    def _held_together(self, layers: Iterable[int]) -> list[list[int]]:
        """Groups layers so that any shard has all of a group, or none of it."""
        stored, groups = {entry.layers for entry in self._entries[:]}, defaultdict(list)
        for layer in sorted(layers):
            groups[tuple(layer in held for held in stored)].append(layer)
        return list(groups.values())

    def _places(self, keys: Keys, layer: int) -> pl.DataFrame:
        """Gives each key's shard and row, which are null if it is not stored at that layer."""
        wanted = _series(keys).to_frame().with_row_index("target")
        frames = {n: e.rows for n, e in enumerate(self._entries[:]) if layer in e.layers}
        shards = np.array([*frames], np.uint32).repeat([*map(len, frames.values())])
        held = pl.concat([_NO_ROWS, *frames.values()]).with_columns(shard=shards)
        # A store may hold far more than is wanted.
        held = held.join(wanted, "key", "semi", maintain_order="left").unique("key", keep="first")
        return wanted.join(held, "key", "left", maintain_order="left")


def _series(keys: Keys) -> pl.Series:
    return pl.Series("key", keys, pl.String)
