"""Which of a round's fits a GPU makes, and in which batches of layers.

A batch only fills the cache of fits. A layer's CPU task then finds them there, makes the rest, and
scores. Batches follow from the requests alone, so neither timing nor the store changes them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Int

from farm.pipeline.fit_keys import fit_key, input_key
from farm.pipeline.probe_costs import COPIES_IN_A_FIT, vectors_of
from farm.probes.probe import Fitter
from farm.probes.sequences import SequenceFitter
from farm.requests import Fit, ProbeLayer, Request, Slice
from farm.store.caches import fit_keys
from farm.store.index import Index
from farm.store.shards import Location
from farm.store.storage import Storage

BATCH_BYTES = 2**32
"""Of a GPU's memory, beside the model's."""
MOST_LAYER_BYTES = 2**31
"""Larger training sets stay in the CPU pool, which reserves memory for them."""
LEAST_WORK = 5e9
"""In values read. A core does this in the second that a batch takes on a GPU however small."""


class BatchLayer(NamedTuple):
    input_key: str
    locations: Sequence[Location]
    """Of the training rows, one side after the other."""
    lacking: Sequence[str]
    """The keys of the fits that are not stored."""


@dataclass(frozen=True)
class BatchTask:
    fitters: Mapping[str, Fitter]
    """By the key of their fit."""
    sides: int
    labels: tuple[int, ...]
    layers: Sequence[BatchLayer]
    lengths: Int[np.ndarray, " row"] | None
    """Of the training rows, if they are sequences."""


@dataclass(frozen=True, eq=False)
class FitBatch:
    """The same fits on the same rows, at several layers."""

    fits: Mapping[str, Fit]
    sides: Sequence[Slice]
    """The training rows."""
    layers: Mapping[int, int]
    """The layer of each request that it serves, by its place in the round."""

    def task(self, storage: Storage, index: Index) -> BatchTask | None:
        """Gives None if all is stored. Otherwise all is fitted, as it would be in a new store."""
        inputs = {layer: input_key(layer, self.sides) for layer in self.layers.values()}
        lacking = {n: sorted(self.fits.keys() - fit_keys(storage, inputs[n])) for n in inputs}
        if not any(lacking.values()):
            return None
        keys = pl.concat(side.keys for side in self.sides)
        layers = [BatchLayer(inputs[n], index.locate(keys, n), lacking[n]) for n in inputs]
        fitters, labels = {k: fit.fitter for k, fit in self.fits.items()}, _first(self.fits).labels
        return BatchTask(fitters, len(self.sides), labels, layers, self.sides[0].lengths)


def plan_batches(requests: Sequence[Request[Any]], width: int) -> Iterator[FitBatch]:
    alike: dict[Hashable, list[tuple[int, ProbeLayer[Any], dict[str, Fit]]]] = defaultdict(list)
    keys: dict[int, str | None] = {}  # By id, as the layers of a round often share their fits.
    for number, request in enumerate(requests):
        if not isinstance(request, ProbeLayer):
            continue
        by_rows: dict[Hashable, dict[str, Fit]] = defaultdict(dict)
        for fit in (fit for fit in request.fits.values() if _work(request, fit, width)):
            if id(fit) not in keys:
                keys[id(fit)] = fit_key(fit)
            if key := keys[id(fit)]:
                sides = tuple(request.slices[side] for side in fit.sides)
                by_rows[sides, fit.rows, tuple(fit.labels)][key] = fit
        for rows, fits in by_rows.items():
            alike[rows, *fits].append((number, request, fits))
    for members in alike.values():
        _, request, fits = members[0]
        first = _first(fits)
        # Sequences are streamed, a layer at a time.
        is_streamed = isinstance(first.fitter, SequenceFitter)
        size = MOST_LAYER_BYTES if is_streamed else 4 * len(first.labels) * len(first.sides) * width
        count = -(-len(members) // max(1, BATCH_BYTES // (COPIES_IN_A_FIT * size)))
        work = sum(_work(request, fit, width) for fit in fits.values()) * (len(members) // count)
        if work >= LEAST_WORK and size <= MOST_LAYER_BYTES:
            training = request.training_rows(first)
            for part in np.array_split(range(len(members)), count):
                yield FitBatch(fits, training, {members[n][0]: members[n][1].layer for n in part})


def _work(request: ProbeLayer[Any], fit: Fit, width: int) -> float:
    if (request.slices[fit.sides[0]].lengths is None) == isinstance(fit.fitter, SequenceFitter):
        return 0
    return fit.fitter.gpu_work(vectors_of(request, fit), len(fit.sides) * width)


def _first(fits: Mapping[str, Fit]) -> Fit:
    return next(iter(fits.values()))
