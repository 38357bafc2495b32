"""The one writer of the tables `probes`, `scores` and `metrics`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import polars as pl

from farm.models.model import Model
from farm.probes.probe import Candidate, RowProbe
from farm.requests import Scope, frame_of
from farm.stats.bootstrap import Estimate, Mask, Values
from farm.stats.metrics import METRICS
from farm.stats.rows import Indices, Rows, Subset

Row = Mapping[str, Any]


class ProbeName(NamedTuple):
    """Names a probe, apart from its layer."""

    method: str
    trained_on: str
    position: str | None = None


@dataclass(frozen=True, eq=False)
class ScoredProbe:
    name: ProbeName
    layer: int | None
    scores: Values | None
    """The log-odds of every row; None if no probe could be fitted."""
    columns: Row = field(default_factory=dict)
    """The rest of its row in `probes`."""
    probe: RowProbe | None = None

    @classmethod
    def of(
        cls, name: ProbeName, layer: int, candidate: Candidate[RowProbe], scores: Values
    ) -> Self:
        columns = candidate.probe.columns() | {"seed": candidate.seed, "penalty": candidate.penalty}
        return cls(name, layer, scores, columns, candidate.probe)

    @classmethod
    def unfitted(cls, name: ProbeName, layer: int, flag: str = "constant-input") -> Self:
        return cls(name, layer, None, {"flag": flag})

    @classmethod
    def lm_head(cls, trained_on: str, scores: Values, method: str = "lm-head", **row: Any) -> Self:
        """Makes the baseline that is the model's own answer. It has no layer and no position."""
        return cls(ProbeName(method, trained_on), None, scores, row)


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Measures the probes of one study on one model."""

    scope: Scope
    model: Model
    rows: Rows
    subsets: Mapping[str, Sequence[Subset]]
    """By `trained_on`, the rows that such a probe is measured on."""
    recipe: str | None = None
    dataset: str | None = None
    """By default, a probe's dataset is its `trained_on`."""
    metrics: Sequence[str] = ("auroc", "accuracy")
    prompt_formats: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    """By `trained_on`, rows for the table of that name. A probe that has some can be exported."""
    controls: Collection[str] = ()
    """Methods that are never exported."""
    without_scores: Collection[str] = ()
    """Methods that get no rows in `scores`."""

    def naming(self, name: ProbeName, layer: int | None) -> dict[str, Any]:
        return self.scope.naming(self.model, self.dataset or name.trained_on, *name, layer)

    def is_exportable(self, name: ProbeName) -> bool:
        return name.method not in self.controls and name.trained_on in self.prompt_formats

    def estimate(
        self, metric: str, scores: Values | None, indices: Indices, labels: Mask | None = None
    ) -> Estimate:
        """Measures the scores of all rows on some of them; by default, against their own labels."""
        if scores is None or not len(indices):
            return Estimate(None, None, None)
        labels = self.rows.labels if labels is None else labels
        bootstrap = self.rows.bootstrap(indices)
        return METRICS[metric](bootstrap, scores[indices], labels[indices])

    def tables(
        self, probes: Iterable[ScoredProbe], /, **more: Iterable[Row]
    ) -> dict[str, pl.DataFrame]:
        """Makes the probes' tables. `more` has further rows, by the name of their table."""
        rows: dict[str, list[Row]] = {"probes": [], "metrics": [], "prompt_formats": []}
        rows |= {table: list(given) for table, given in more.items()}
        scores = []
        for probe in probes:
            naming, (method, trained_on, _) = self.naming(probe.name, probe.layer), probe.name
            rows["probes"].append({**naming, "recipe": self.recipe, **probe.columns})
            rows["metrics"] += (naming | row for row in self._metrics(probe))
            if probe.scores is not None and method not in self.without_scores:
                scores.append(self.score_frame(naming["probe_id"], score=probe.scores))
            if probe.scores is not None and self.is_exportable(probe.name):
                formats = self.prompt_formats[trained_on]
                rows["prompt_formats"] += ({"probe_id": naming["probe_id"], **f} for f in formats)
        tables = {table: frame_of(given) for table, given in rows.items()}
        return tables | {"scores": pl.concat(scores or [pl.DataFrame()])}

    def score_frame(
        self, probe_id: str, indices: Indices | None = None, **scores: Values
    ) -> pl.DataFrame:
        """Makes rows of `scores` or `edited_scores`, for some rows or for all."""
        frame = self.rows.frame if indices is None else self.rows.frame[indices]
        return frame.drop("group_id").with_columns(probe_id=pl.lit(probe_id), **scores)

    def choices(
        self, layers: Mapping[ProbeName, int | None], chosen_by: str, is_main: bool = True
    ) -> pl.DataFrame:
        """Makes the table that marks the layer which a rule chose for each probe."""
        ids = [self.naming(name, layer)["probe_id"] for name, layer in layers.items()]
        frame = pl.DataFrame({"probe_id": ids}, {"probe_id": pl.String})
        return frame.with_columns(chosen_by=pl.lit(chosen_by), is_main=is_main)

    def _metrics(self, probe: ScoredProbe) -> Iterator[dict[str, Any]]:
        for tested_on, variant, split, indices in self.subsets[probe.name.trained_on]:
            where = {"tested_on": tested_on, "variant": variant, "split": split, "n": len(indices)}
            for metric in self.metrics:
                estimate = self.estimate(metric, probe.scores, indices)
                yield where | {"metric": metric} | asdict(estimate)
