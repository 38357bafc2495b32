"""Turns scores on the test rows into rows of `probes`, `scores`, `metrics` and `transfers`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from farm.models.model import Model
from farm.requests import Scope, Tables, frame_of
from farm.stats.bootstrap import Bootstrap, Estimate, Mask, Values
from farm.studies.quirky.recipe import RECIPE
from farm.studies.quirky.slices import TESTED_ON, Indices, Part


@dataclass(frozen=True)
class Context:
    """What all of a study's probes on one model have in common."""

    scope: Scope
    model: Model
    dataset: str
    train: Part
    test: Part

    def naming(self, method: str, trained_on: str, layer: int | None) -> dict[str, Any]:
        position = None if layer is None else "last"
        return self.scope.naming(self.model, self.dataset, method, trained_on, position, layer)


class Tabulator:
    """Gathers rows. Probes share each slice's resamples, which are drawn once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._test = context.test
        self._bootstraps: dict[bytes, Bootstrap] = {}
        self._rows: dict[str, list[dict[str, Any]]] = {"probes": [], "metrics": []}
        self._scores: list[pl.DataFrame] = []
        self.transfers: list[dict[str, Any]] = []
        """These wait for all layers, which give the earliest informative one and the bounds."""

    def tables(self) -> Tables:
        scores = pl.concat(self._scores) if self._scores else pl.DataFrame()
        return {"scores": scores, **{name: frame_of(rows) for name, rows in self._rows.items()}}

    def list_probe(self, naming: Mapping[str, Any], **columns: Any) -> None:
        self._rows["probes"].append({**naming, "recipe": RECIPE, **columns})

    def add(self, naming: Mapping[str, Any], scores: Values | None, **columns: Any) -> None:
        """A probe or a baseline, with its scores on all test rows if it has any."""
        self.list_probe(naming, **columns)
        test = self._test
        for tested_on in TESTED_ON[naming["trained_on"]]:
            where = {"tested_on": tested_on, "variant": None, "split": "test"}
            rows = test.slices[tested_on]
            self._rows["metrics"] += ({**naming, **where, **m} for m in self._metrics(scores, rows))
            subsets = {"all": rows}
            if {naming["trained_on"], tested_on} <= {"A", "B"}:
                subsets["disagreements"] = test.disagreements(rows)
            for subset, each in subsets.items():
                found = self.auroc(scores, test.alice, each)
                self.add_transfer(naming, tested_on, subset, found, len(each))
        if scores is not None:
            self._scores.append(score_frame(self._context, naming, range(len(scores)), scores))

    def add_transfer(
        self, naming: Mapping[str, Any], tested_on: str, subset: str, auroc: Estimate, n: int
    ) -> None:
        row = {key: value for key, value in naming.items() if key != "position"}
        row |= {"tested_on": tested_on, "transfer": f"{naming['trained_on']}->{tested_on}"}
        row |= {"subset": subset, "auroc": auroc.value, "low": auroc.low, "high": auroc.high}
        self.transfers.append(row | {"n": n})

    def auroc(self, scores: Values | None, labels: Mask, rows: Indices) -> Estimate:
        if scores is None or not len(rows):
            return Estimate(None, None, None)
        return Estimate.of(self._bootstrap(rows).auroc(scores[rows], labels[rows]))

    def share(self, holds: Mask | None, rows: Indices) -> Estimate:
        if holds is None or not len(rows):
            return Estimate(None, None, None)
        return Estimate.of(self._bootstrap(rows).mean(holds[rows]))

    def _metrics(self, scores: Values | None, rows: Indices) -> Iterator[dict[str, Any]]:
        labels = self._test.labels
        right = None if scores is None else (scores > 0) == labels
        found = {"auroc": self.auroc(scores, labels, rows), "accuracy": self.share(right, rows)}
        for metric, estimate in found.items():
            yield {"metric": metric, **asdict(estimate), "n": len(rows)}

    def _bootstrap(self, rows: Indices) -> Bootstrap:
        if (key := rows.tobytes()) not in self._bootstraps:
            self._bootstraps[key] = self._test.bootstrap(rows)
        return self._bootstraps[key]


def score_frame(
    context: Context, naming: Mapping[str, Any], rows: Sequence[int], scores: Values
) -> pl.DataFrame:
    test = context.test
    return pl.DataFrame(
        {
            "probe_id": naming["probe_id"],
            "dataset": context.dataset,
            "example_id": [test.example_ids[row] for row in rows],
            "variant": [test.characters[row] for row in rows],
            "split": "test",
            "label": test.labels[rows].astype(int),
            "score": scores,
        }
    )
