"""Probing: read one layer, make the fits that the store lacks, score, and commit."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self

import numpy as np
import polars as pl
import torch

from farm.pipeline.fit_keys import fit_key, input_key
from farm.pipeline.stored_sequences import SequencePlaces, StoredSequences
from farm.probes.batch import Training, fit_layers
from farm.probes.kinds import probe_of
from farm.probes.probe import Candidate, Labels, RowProbe, Vectors
from farm.probes.sequences import SequenceFitter, Sequences, SomeSequences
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
    sequences: Mapping[Any, SequencePlaces]

    @classmethod
    def plan(cls, request: ProbeLayer[Summary], index: Index) -> Self:
        fits: dict[str, dict[Any, Fit]] = {}
        inputs: dict[Hashable, str] = {}
        for name, fit in request.fits.items():
            if (rows := (fit.sides, fit.rows)) not in inputs:
                inputs[rows] = input_key(request.layer, request.training_rows(fit))
            fits.setdefault(inputs[rows], {})[name] = fit
        plain = {name: rows.keys for name, rows in request.slices.items() if rows.lengths is None}
        sequences = {
            name: SequencePlaces(index.locate(rows.keys, request.layer), rows.lengths)
            for name, rows in request.slices.items()
            if rows.lengths is not None
        }
        locations = index.locate(pl.concat([Slice([]).keys, *plain.values()]), request.layer)
        sizes = {name: len(keys) for name, keys in plain.items()}
        return cls(request.layer, sizes, locations, fits, request.score, sequences)


def probe_layer(writer: PartWriter, task: LayerTask[Summary]) -> tuple[Summary, Counts]:
    keep_freed_memory()
    storage = writer.storage
    matrix = torch.from_numpy(read_vectors(storage, task.locations))
    slices = dict(zip(task.sizes, matrix.split([*task.sizes.values(), 0]), strict=False))
    sequences = {name: StoredSequences(storage, at) for name, at in task.sequences.items()}
    fitted: dict[Any, list[Candidate]] = {}
    counts = Counts()
    # Before any fit, as a fitter may keep what it has learned.
    keys = {name: fit_key(fit) for fits in task.fits.values() for name, fit in fits.items()}
    for rows_key, fits in task.fits.items():
        stored = read_fits(storage, rows_key)
        lacking = {n: fit for n, fit in fits.items() if keys[n] not in stored}
        made = dict(_fit(lacking, slices, sequences, seed(rows_key)))
        counts += Counts(probes_fitted=len(made), probes_reused=len(fits) - len(made))
        for name in fits:
            candidates = made[name] if name in made else stored[str(keys[name])]
            fitted[name] = [_candidate(columns) for columns in candidates]
        fresh = {key: candidates for name, candidates in made.items() if (key := keys[name])}
        if fresh:
            write_fits(storage, rows_key, fresh)
    sides = {name: fit.sides for fits in task.fits.values() for name, fit in fits.items()}
    tables, summary = task.score(Layer(task.layer, slices, fitted, sides, sequences))
    writer.write({**tables, "fit_inputs": pl.DataFrame({"input_key": list(task.fits)})})
    return summary, counts


def _fit(
    fits: Mapping[Any, Fit],
    slices: Mapping[Any, Vectors],
    sequences: Mapping[Any, Sequences],
    random_seed: int,
) -> Iterator[tuple[Any, Candidates]]:
    """Makes fits that have the same vectors. Those with the same labels may share their work."""
    by_labels: dict[tuple[int, ...], list[Any]] = defaultdict(list)
    for name, fit in fits.items():
        if fit.sides[0] in sequences and isinstance(fit.fitter, SequenceFitter):
            rows, labels = _rows(fit, sequences[fit.sides[0]]), torch.tensor(fit.labels)
            yield name, columns_of(fit.fitter.fit_rows(rows, labels, random_seed))
        else:
            by_labels[tuple(fit.labels)].append(name)
    for names in by_labels.values():
        training = Training(*_examples(fits[names[0]], slices, sequences), random_seed)
        (fitted,) = fit_layers([fits[name].fitter for name in names], [training])
        yield from zip(names, map(columns_of, fitted), strict=True)


def columns_of(candidates: Sequence[Candidate[RowProbe]]) -> Candidates:
    return [vars(c) | {"probe": c.probe.columns()} for c in candidates]


def _examples(
    fit: Fit, slices: Mapping[Any, Vectors], sequences: Mapping[Any, Sequences]
) -> tuple[list[Vectors], Labels]:
    """Gives a fit's vectors and labels. Each token of a sequence gets its row's label."""
    if fit.sides[0] in sequences:
        sides = [_rows(fit, sequences[side]) for side in fit.sides]
        labels = torch.from_numpy(np.repeat(fit.labels, sides[0].lengths))
        return [side.read(np.arange(len(side))) for side in sides], labels
    rows = slice(None) if fit.rows is None else torch.tensor(fit.rows, dtype=torch.long)
    return [slices[side][rows] for side in fit.sides], torch.tensor(fit.labels)


def _rows(fit: Fit, sequences: Sequences) -> Sequences:
    return sequences if fit.rows is None else SomeSequences(sequences, np.array(fit.rows))


def _candidate(columns: dict[str, Any]) -> Candidate:
    fields: dict[str, Any] = columns | {"probe": probe_of(columns["probe"])}
    return Candidate(**fields)
