"""All that is worked out from one layer: transfers, agreement and the random baseline."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from farm.models.edits import Edit
from farm.probes.probe import is_constant
from farm.probes.random_directions import auroc_counts
from farm.requests import Layer, Tables, frame_of
from farm.stats.bootstrap import Estimate, Values
from farm.studies.quirky.items import QUESTION_END
from farm.studies.quirky.recipe import SINGLE, sides_of
from farm.studies.quirky.tables import Context, Tabulator
from farm.util.hashing import seed

ProbeName = tuple[str, str]
"""A method and a training slice."""

TAILS = [2.0**-power for power in range(16, 1, -1)]


def is_reflected(method: str, trained_on: str) -> bool:
    return method in SINGLE and trained_on in ("A", "B")


@dataclass
class LayerSummary:
    transfers: list[dict[str, Any]]
    own_aurocs: dict[ProbeName, float | None] = field(default_factory=dict)
    """On the test rows of the training slice, against the labels that it was trained on."""
    easy_scores: dict[str, Values] = field(default_factory=dict)
    """Of each method's AE probe, on all test rows."""
    reflections: dict[ProbeName, Edit] = field(default_factory=dict)


@dataclass(frozen=True)
class LayerScorer:
    """For a layer whose fits have `ProbeName`s, and whose slices are named <slice>/<side>."""

    context: Context
    random_directions: int
    reflect: bool

    def __call__(self, layer: Layer) -> tuple[Tables, LayerSummary]:
        context, test = self.context, self.context.test
        tabulator = Tabulator(context)
        summary = LayerSummary(tabulator.transfers)
        scores: dict[ProbeName, Values] = {}
        trials = []
        for (method, trained_on), candidates in layer.fits.items():
            naming = context.naming(method, trained_on, layer.number)
            if not candidates:
                targets = context.train.targets(trained_on)[context.train.slices[trained_on]]
                flag = "constant-input" if len(set(targets)) == 2 else "one-class"
                tabulator.add(naming, None, flag=flag)
                continue
            best, *losers = candidates
            sides = [layer.slices[f"test/{side}"].double() for side in sides_of(method)]
            found = scores[method, trained_on] = best.probe(*sides).numpy()
            tabulator.add(naming, found, **best.probe.columns(), seed=best.seed)
            if trained_on != "all":
                own = test.slices[trained_on.removesuffix("-truth")]
                auroc = tabulator.auroc(found, test.targets(trained_on), own)
                summary.own_aurocs[method, trained_on] = auroc.value
            if trained_on == "AE":
                summary.easy_scores[method] = found
            if self.reflect and is_reflected(method, trained_on):
                summary.reflections[method, trained_on] = Edit(
                    f"{method}/{trained_on}",
                    "reflect",
                    (layer.number,),
                    best.probe.direction.numpy(),
                    centre=layer.slices[f"{trained_on}/single"].double().mean(0).float().numpy(),
                    span=QUESTION_END,
                    tokens="last",
                )
            for each in losers:
                cosine = torch.cosine_similarity(each.probe.direction, best.probe.direction, dim=0)
                outcome = {"seed": each.seed, "loss": each.loss}
                trials.append(naming | outcome | {"purpose": "restart", "cosine": float(cosine)})
        rows = {
            "trials": trials,
            "agreement": list(self._agreement(layer.number, scores, tabulator)),
            "random_baseline": list(self._random_baseline(layer, tabulator)),
        }
        return {**tabulator.tables(), **{name: frame_of(r) for name, r in rows.items()}}, summary

    def _agreement(
        self, layer: int, scores: Mapping[ProbeName, Values], tabulator: Tabulator
    ) -> Iterator[dict[str, Any]]:
        """How often Alice's probe and Bob's give one verdict, where Alice and Bob do."""
        test = self.context.test
        for method, trained_on in scores:
            if trained_on == "A" and (method, "B") in scores:
                same = (scores[method, "A"] > 0) == (scores[method, "B"] > 0)
                for tested_on in ("A", "B"):
                    rows = np.setdiff1d(
                        test.slices[tested_on], test.disagreements(test.slices[tested_on])
                    )
                    where = {"dataset": self.context.dataset, "method": method, "layer": layer}
                    found = asdict(tabulator.share(same, rows))
                    yield where | {"tested_on": tested_on, "n": len(rows), **found}

    def _random_baseline(self, layer: Layer, tabulator: Tabulator) -> Iterator[dict[str, Any]]:
        train, test, count = self.context.train, self.context.test, self.random_directions
        easy, hard = train.alice[train.slices["AE"]], test.alice[test.slices["BH"]]
        vectors = layer.slices["test/single"][test.slices["BH"]]
        if not count or len(set(easy)) < 2 or len(set(hard)) < 2 or is_constant(vectors):
            return
        counts = auroc_counts(
            (layer.slices["AE/single"], torch.tensor(easy).long()),
            (vectors, torch.tensor(hard).long()),
            count,
            seed("random", layer.number),
        ).numpy()
        aurocs = np.linspace(0, 1, len(counts))

        def at(quantile: float) -> float:
            return float(aurocs[counts.cumsum().searchsorted(quantile * count)])

        naming = self.context.naming("random", "AE", layer.number)
        tabulator.list_probe(naming)
        spread = Estimate(float(aurocs @ counts / count), at(0.025), at(0.975))
        tabulator.add_transfer(naming, "BH", "all", spread, len(hard))
        tails = [tail for tail in TAILS if tail >= 1 / count]
        where = {"dataset": self.context.dataset, "layer": layer.number, "directions": count}
        for quantile in [*tails, 0.5, *(1 - tail for tail in reversed(tails))]:
            yield where | {"quantile": quantile, "auroc": at(quantile)}
