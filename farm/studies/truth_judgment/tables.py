"""Turns a probe's scores into rows of `probes`, `scores`, `metrics` and `coherence`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from farm.models.model import Model
from farm.prompts import Split
from farm.requests import Scope, Tables, frame_of
from farm.stats.bootstrap import Bootstrap, Estimate, Mask, Values
from farm.studies.truth_judgment.coherence import coherence
from farm.studies.truth_judgment.recipe import RECIPE
from farm.studies.truth_judgment.samples import VARIANTS, Sample

Scores = Mapping[tuple[str, Split], Values]
"""Log-odds by variant and split."""


@dataclass(frozen=True)
class Rows:
    """The samples of one split, in the order of its slices."""

    example_ids: Sequence[str]
    groups: Sequence[str]
    labels: tuple[int, ...]

    @classmethod
    def of(cls, samples: Sequence[Sample], split: Split) -> Self:
        chosen = [sample for sample in samples if sample.split == split]
        return cls(
            example_ids=[sample.example_id for sample in chosen],
            groups=[sample.group_id for sample in chosen],
            labels=tuple(sample.label for sample in chosen),
        )

    def head(self, count: int) -> Self:
        return type(self)(self.example_ids[:count], self.groups[:count], self.labels[:count])

    @property
    def entailed(self) -> Mask:
        return np.array(self.labels, dtype=bool)

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap.over(self.groups)

    def __getstate__(self) -> dict[str, Any]:
        # The draws are large, and a worker makes the same ones again.
        return {each.name: getattr(self, each.name) for each in fields(self)}


@dataclass(frozen=True)
class Context:
    """What all of a study's probes on one model have in common."""

    scope: Scope
    model: Model
    dataset: str
    position: str
    splits: Mapping[Split, Rows]

    def naming(self, method: str, trained_on: str, layer: int | None) -> dict[str, Any]:
        position = None if layer is None else self.position
        return self.scope.naming(self.model, self.dataset, method, trained_on, position, layer)


@dataclass(frozen=True)
class Judged:
    """A probe or a baseline with its scores, of which a constant input gives none."""

    naming: Mapping[str, Any]
    scores: Scores | None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """What it has to say in `probes`."""


def tabulate(context: Context, judged: Sequence[Judged]) -> tuple[Tables, list[dict[str, Any]]]:
    """The finished tables, and the rows of `coherence`, whose ranks must wait for all layers."""
    probes = [{**one.naming, "recipe": RECIPE, **one.columns} for one in judged]
    metrics = [row for one in judged for row in _metrics(context, one)]
    scores = [frame for one in judged for frame in _scores(context, one)]
    tables = {
        "probes": frame_of(probes),
        "metrics": frame_of(metrics),
        "scores": pl.concat(scores) if scores else pl.DataFrame(),
    }
    return tables, [row for one in judged for row in _coherence(context, one)]


def _scores(context: Context, one: Judged) -> Iterator[pl.DataFrame]:
    for (variant, split), scores in (one.scores or {}).items():
        rows = context.splits[split]
        yield pl.DataFrame(
            {
                "probe_id": one.naming["probe_id"],
                "dataset": context.dataset,
                "example_id": rows.example_ids,
                "variant": variant,
                "split": split,
                "label": rows.labels,
                "score": scores,
            }
        )


def _metrics(context: Context, one: Judged) -> Iterator[dict[str, Any]]:
    for split, rows in context.splits.items():
        for variant in VARIANTS:
            estimates = dict.fromkeys(["accuracy", "auroc"], Estimate(None, None, None))
            if one.scores:
                scores, entailed = one.scores[variant, split], rows.entailed
                estimates["accuracy"] = Estimate.of(rows.bootstrap.mean((scores > 0) == entailed))
                estimates["auroc"] = Estimate.of(rows.bootstrap.auroc(scores, entailed))
            where = {"tested_on": context.dataset, "variant": variant, "split": split}
            for metric, estimate in estimates.items():
                found = {"metric": metric, **asdict(estimate), "n": len(rows.labels)}
                yield {**one.naming, **where, **found}


def _coherence(context: Context, one: Judged) -> Iterator[dict[str, Any]]:
    for split, rows in context.splits.items():
        row = {**one.naming, "split": split, "n": len(rows.labels)}
        if one.scores:
            by_variant = {variant: one.scores[variant, split] for variant in VARIANTS}
            row |= coherence(by_variant, rows.entailed, rows.bootstrap)
        yield row
