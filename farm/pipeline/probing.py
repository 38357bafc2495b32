"""Probing: read one layer, make the fits that the store lacks, score, and commit."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Self

import torch

from farm.pipeline.fit_keys import fit_key
from farm.probes.probe import Candidate, Probe, Vectors
from farm.requests import Fit, Layer, ProbeLayer, Summary, Tables
from farm.store.caches import Candidates, read_fits, write_fits
from farm.store.runs import Counts
from farm.store.shards import Index, Location, read_vectors
from farm.store.tables import PartWriter
from farm.util.hashing import digest, seed
from farm.util.malloc import keep_freed_memory


@dataclass(frozen=True)
class LayerTask(Generic[Summary]):
    """A request with its keys turned into places, so that a worker needs no index."""

    layer: int
    sizes: Mapping[Any, int]
    """The rows of each slice, in the order that `locations` lays them out."""
    locations: Sequence[Location]
    fits: Mapping[str, Mapping[Any, Fit]]
    """By the key of their input, then by name."""
    score: Callable[[Layer], tuple[Tables, Summary]]

    @staticmethod
    def cost(request: ProbeLayer[Any]) -> int:
        """Counts the rows that it reads and fits on, as a guess at how long it takes."""
        sizes = {name: len(rows.keys) for name, rows in request.slices.items()}
        fitted = (len(fit.labels) * len(fit.sides) for fit in request.fits.values())
        return sum(sizes.values()) + sum(fitted)

    @classmethod
    def plan(cls, request: ProbeLayer[Summary], index: Index) -> Self:
        fits: dict[str, dict[Any, Fit]] = {}

        @cache
        def input_key(sides: tuple[Hashable, ...], rows: tuple[int, ...] | None) -> str:
            whole = [request.slices[side] for side in sides]
            keys = [(side if rows is None else side.take(rows)).keys for side in whole]
            return digest(request.layer, keys)

        for name, fit in request.fits.items():
            fits.setdefault(input_key(fit.sides, fit.rows), {})[name] = fit
        sizes = {name: len(rows.keys) for name, rows in request.slices.items()}
        keys = [key for rows in request.slices.values() for key in rows.keys]
        return cls(request.layer, sizes, index.locate(keys, request.layer), fits, request.score)


def probe_layer(writer: PartWriter, task: LayerTask[Summary]) -> tuple[Summary, Counts]:
    keep_freed_memory()
    storage = writer.storage
    matrix = torch.from_numpy(read_vectors(storage, task.locations))
    slices = dict(zip(task.sizes, matrix.split([*task.sizes.values(), 0]), strict=False))
    fitted: dict[Any, list[Candidate]] = {}
    counts = Counts()
    # Before any fit, as a fitter may keep what it has learned.
    keys = {name: fit_key(fit) for fits in task.fits.values() for name, fit in fits.items()}
    for input_key, fits in task.fits.items():
        stored = read_fits(storage, input_key)
        fresh = {}
        for name, fit in fits.items():
            if (key := keys[name]) and key in stored:
                candidates = stored[key]
                counts += Counts(probes_reused=1)
            else:
                candidates = _fit(fit, slices, seed(input_key))
                counts += Counts(probes_fitted=1)
                if key:
                    stored[key] = fresh[key] = candidates
            fitted[name] = [_candidate(columns) for columns in candidates]
        if fresh:
            write_fits(storage, input_key, fresh)
    sides = {name: fit.sides for fits in task.fits.values() for name, fit in fits.items()}
    tables, summary = task.score(Layer(task.layer, slices, fitted, sides))
    writer.write(tables)
    return summary, counts


def _fit(fit: Fit, slices: Mapping[Any, Vectors], random_seed: int) -> Candidates:
    rows = slice(None) if fit.rows is None else list(fit.rows)
    sides = [slices[side][rows] for side in fit.sides]
    candidates = fit.fitter(sides, torch.tensor(fit.labels), random_seed)
    return [vars(candidate) | {"probe": candidate.probe.columns()} for candidate in candidates]


def _candidate(columns: dict[str, Any]) -> Candidate:
    fields: dict[str, Any] = columns | {"probe": Probe.from_columns(columns["probe"])}
    return Candidate(**fields)
