"""Chooses among a fit's candidates on validation rows, and turns its scores into tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from farm.models.model import Model
from farm.probes.probe import Candidate
from farm.prompts import Split
from farm.requests import Layer, Scope, Tables, frame_of
from farm.stats.bootstrap import Bootstrap, Draws, Estimate, Values
from farm.studies.classify.recipe import RECIPE
from farm.studies.classify.sets import Indices, Rows

LAYER_CONTROLS = ("shuffled-labels", "random")
FALSE_POSITIVE_RATE = 0.01


class Name(NamedTuple):
    """A probe, but for its layer."""

    method: str
    trained_on: str
    position: str | None


@dataclass(frozen=True)
class Context:
    scope: Scope
    model: Model
    rows: Rows

    def naming(self, name: Name, layer: int | None) -> dict[str, Any]:
        method, trained_on, position = name
        return self.scope.naming(self.model, trained_on, method, trained_on, position, layer)


@dataclass(frozen=True, eq=False)
class Result:
    name: Name
    layer: int | None
    merit: tuple[float, float]
    test_scores: Values
    """Of all test rows, in order."""


class Tabulator:
    """Gathers rows. Probes share the resamples of each set of rows, which are drawn once."""

    def __init__(self, context: Context) -> None:
        self.results: list[Result] = []
        self._context, self._rows = context, context.rows
        self._draws: dict[tuple[str, Split], tuple[Indices, Bootstrap]] = {}
        self._tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._scores: list[pl.DataFrame] = []

    def tables(self) -> Tables:
        scores = {"scores": pl.concat(self._scores)} if self._scores else {}
        return scores | {name: frame_of(rows) for name, rows in self._tables.items()}

    def add(
        self, name: Name, layer: int | None, options: Sequence[tuple[Values, dict[str, Any]]]
    ) -> None:
        """Each option is the scores of all rows, with its columns of `probes`."""
        naming = self._context.naming(name, layer)
        probe = naming | {"recipe": RECIPE}
        if not options:
            self._tables["probes"].append(probe | {"flag": "constant-input"})
            self._tables["metrics"] += (naming | m for m in self._metrics(name.trained_on, None))
            return
        merits = [self._merit(name.trained_on, scores) for scores, _ in options]
        best = merits.index(max(merits))
        scores, columns = options[best]
        self._tables["probes"].append(probe | columns)
        self._tables["metrics"] += (naming | m for m in self._metrics(name.trained_on, scores))
        self._tables["trials"] += (
            naming | {"purpose": "penalty", "penalty": each["penalty"], "auroc": merit[0]}
            for (_, each), merit in zip(options, merits, strict=True)
            if each is not columns
        )
        if name.method not in LAYER_CONTROLS:
            self._scores.append(
                self._samples.with_columns(probe_id=pl.lit(naming["probe_id"]), score=scores)
            )
        self.results.append(Result(name, layer, merits[best], scores[self._rows.splits == "test"]))

    def add_losers(self, name: Name, layer: int, losers: Sequence[Candidate]) -> None:
        naming = self._context.naming(name, layer) | {"purpose": "restart"}
        self._tables["trials"] += (naming | {"seed": c.seed, "loss": c.loss} for c in losers)

    def auroc(self, result: Result, tested_on: str) -> Draws | None:
        rows, bootstrap = self._resampled(tested_on, "test")
        scores = result.test_scores[np.flatnonzero(self._rows.splits == "test").searchsorted(rows)]
        return bootstrap.auroc(scores, self._rows.labels[rows]) if len(rows) else None

    @cached_property
    def _samples(self) -> pl.DataFrame:
        rows = self._rows
        columns = {"dataset": rows.datasets, "example_id": rows.example_ids, "split": rows.splits}
        return pl.DataFrame(columns | {"label": rows.labels.astype(int), "variant": "plain"})

    def _merit(self, trained_on: str, scores: Values) -> tuple[float, float]:
        """Validation AUROC; and, as that is often 1, the gap between the labels in deviations."""
        rows, _ = self._resampled(trained_on, "validation")
        scores, labels = scores[rows], self._rows.labels[rows]
        (auroc,) = Bootstrap(np.ones((len(rows), 1))).auroc(scores, labels)
        return auroc, (scores[labels].mean() - scores[~labels].mean()) / (scores.std() or 1)

    def _metrics(self, trained_on: str, scores: Values | None) -> Iterator[dict[str, Any]]:
        places: list[tuple[str, Split]] = [(trained_on, "validation")]
        places += ((name, "test") for name in self._rows.tested_on(trained_on))
        for tested_on, split in places:
            rows, bootstrap = self._resampled(tested_on, split)
            found = dict.fromkeys(
                ["auroc", "accuracy", "recall_at_1pct_fpr"], Estimate(None, None, None)
            )
            if scores is not None and len(rows):
                values, labels = scores[rows], self._rows.labels[rows]
                draws = (
                    bootstrap.auroc(values, labels),
                    bootstrap.mean((values > 0) == labels),
                    bootstrap.recall(values, labels, FALSE_POSITIVE_RATE),
                )
                found = dict(zip(found, map(Estimate.of, draws), strict=True))
            where = {"tested_on": tested_on, "variant": "plain", "split": split, "n": len(rows)}
            yield from (where | {"metric": metric} | asdict(each) for metric, each in found.items())

    def _resampled(self, name: str, split: Split) -> tuple[Indices, Bootstrap]:
        if (name, split) not in self._draws:
            rows = self._rows.where(name, split)
            groups = self._rows.groups[rows].tolist()
            self._draws[name, split] = (
                rows,
                Bootstrap.over(groups) if groups else Bootstrap(np.empty((0, 1))),
            )
        return self._draws[name, split]


@dataclass(frozen=True, eq=False)
class LayerScorer:
    """For a layer whose slices are the sides of all rows, and whose fits have `Name`s."""

    context: Context
    owners: Indices
    """The row of each vector. Where a row has several, its score is their mean."""

    def __call__(self, layer: Layer) -> tuple[Tables, list[Result]]:
        tabulator = Tabulator(self.context)
        sides, counts = list(layer.slices.values()), np.bincount(self.owners)
        for name, candidates in layer.fits.items():
            rivals = [each for each in candidates if each.penalty is not None] or candidates[:1]
            options = [
                (
                    np.bincount(self.owners, each.probe(*sides).numpy()) / counts,
                    each.probe.columns() | {"seed": each.seed, "penalty": each.penalty},
                )
                for each in rivals
            ]
            tabulator.add(name, layer.number, options)
            tabulator.add_losers(name, layer.number, candidates[len(rivals) :])
        return tabulator.tables(), tabulator.results
