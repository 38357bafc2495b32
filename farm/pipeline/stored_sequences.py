"""Sequences that stay in the store, and of which a worker reads a few rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from farm.probes.probe import Vectors
from farm.probes.sequences import Numbers, Sequences
from farm.store.shards import Location, read_vectors
from farm.store.storage import Storage
from farm.util.ragged import ranges


@dataclass(frozen=True, eq=False)
class SequencePlaces:
    locations: Sequence[Location]
    """Of each row's first token."""
    lengths: Numbers


class StoredSequences(Sequences):
    def __init__(self, storage: Storage, places: SequencePlaces) -> None:
        self._storage, self._locations, self.lengths = storage, places.locations, places.lengths
        self._shards, self._starts = np.empty((2, len(self)), int)
        for number, location in enumerate(self._locations):
            self._shards[location.targets], self._starts[location.targets] = number, location.rows
        self.width = self.read(np.array([self.lengths.argmin()])).shape[1]

    def read(self, rows: Numbers) -> Vectors:
        lengths, shards = self.lengths[rows], self._shards[rows]
        targets, locations = lengths.cumsum() - lengths, []
        for number in np.unique(shards):
            own, whole = shards == number, self._locations[number]
            tokens = ranges(self._starts[rows[own]], lengths[own])
            order = tokens.argsort(kind="stable")
            moves = tokens[order], ranges(targets[own], lengths[own])[order]
            locations.append(Location(whole.shard, whole.layer, *moves))
        return torch.from_numpy(read_vectors(self._storage, locations))
