"""Probing: read one layer, make the fits that the store lacks, score, and commit."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self

import polars as pl
import torch

from farm.pipeline.fit_keys import fit_key, input_key
from farm.probes.batch import Training, fit_layers
from farm.probes.probe import Candidate, Probe, Vectors
from farm.requests import Fit, Layer, ProbeLayer, Slice, Summary, Tables
from farm.store.caches import Candidates, read_fits, write_fits
from farm.store.index import Index
from farm.store.runs import Counts
from farm.store.shards import Location, read_vectors
from farm.store.tables import PartWriter
from farm.util.hashing import seed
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

    @classmethod
    def plan(cls, request: ProbeLayer[Summary], index: Index) -> Self:
        fits: dict[str, dict[Any, Fit]] = {}
        inputs: dict[Hashable, str] = {}
        for name, fit in request.fits.items():
            if (rows := (fit.sides, fit.rows)) not in inputs:
                inputs[rows] = input_key(request.layer, request.training_rows(fit))
            fits.setdefault(inputs[rows], {})[name] = fit
        sizes = {name: len(rows.keys) for name, rows in request.slices.items()}
        keys = pl.concat(rows.keys for rows in [Slice([]), *request.slices.values()])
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
    for rows_key, fits in task.fits.items():
        stored = read_fits(storage, rows_key)
        lacking = {n: fit for n, fit in fits.items() if keys[n] not in stored}
        made = dict(_fit(lacking, slices, seed(rows_key)))
        counts += Counts(probes_fitted=len(made), probes_reused=len(fits) - len(made))
        for name in fits:
            candidates = made[name] if name in made else stored[str(keys[name])]
            fitted[name] = [_candidate(columns) for columns in candidates]
        fresh = {key: candidates for name, candidates in made.items() if (key := keys[name])}
        if fresh:
            write_fits(storage, rows_key, fresh)
    sides = {name: fit.sides for fits in task.fits.values() for name, fit in fits.items()}
    tables, summary = task.score(Layer(task.layer, slices, fitted, sides))
    writer.write({**tables, "fit_inputs": pl.DataFrame({"input_key": list(task.fits)})})
    return summary, counts


def _fit(
    fits: Mapping[Any, Fit], slices: Mapping[Any, Vectors], random_seed: int
) -> Iterator[tuple[Any, Candidates]]:
    """Makes fits that have the same vectors. Those with the same labels may share their work."""
    by_labels: dict[tuple[int, ...], list[Any]] = defaultdict(list)
    for name, fit in fits.items():
        by_labels[tuple(fit.labels)].append(name)
    for labels, names in by_labels.items():
        training = Training(_sides(fits[names[0]], slices), torch.tensor(labels), random_seed)
        (fitted,) = fit_layers([fits[name].fitter for name in names], [training])
        yield from zip(names, map(columns_of, fitted), strict=True)


def columns_of(candidates: Sequence[Candidate]) -> Candidates:
    return [vars(c) | {"probe": c.probe.columns()} for c in candidates]


def _sides(fit: Fit, slices: Mapping[Any, Vectors]) -> list[Vectors]:
    rows = slice(None) if fit.rows is None else torch.tensor(fit.rows, dtype=torch.long)
    return [slices[side][rows] for side in fit.sides]


def _candidate(columns: dict[str, Any]) -> Candidate:
    fields: dict[str, Any] = columns | {"probe": Probe.from_columns(columns["probe"])}
    return Candidate(**fields)
