"""All that is worked out from one layer: transfers, agreement and the random baseline."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import numpy as np
import torch

from farm.models.edits import Edit
from farm.probes.probe import is_constant
from farm.probes.random_directions import auroc_counts
from farm.requests import Layer, Tables
from farm.stats.bootstrap import Estimate, Values
from farm.stats.evaluator import Evaluator, ProbeName, Row, ScoredProbe
from farm.studies.quirky.items import QUESTION_END, READ
from farm.studies.quirky.recipe import SINGLE, sides_of
from farm.studies.quirky.resampling import LayerDraws, resample_layer
from farm.studies.quirky.slices import Slices
from farm.studies.quirky.transfers import transfer_row, transfer_rows
from farm.util.hashing import seed

TAILS = [2.0**-power for power in range(16, 1, -1)]


def is_reflected(name: ProbeName) -> bool:
    return name.method in SINGLE and name.trained_on in ("A", "B")


def reflection(name: ProbeName, layer: int, direction: Values, centre: Values | None) -> Edit:
    """Makes the edit that mirrors the question's last token in a probe's hyperplane."""
    label = f"{name.method}/{name.trained_on}"
    return Edit(label, "reflect", (layer,), direction, 1.0, centre, QUESTION_END, "last")


@dataclass
class LayerSummary:
    reflections: dict[ProbeName, Edit] = field(default_factory=dict)
    transfers: list[Row] = field(default_factory=list)
    draws: LayerDraws = field(default_factory=LayerDraws)
    easy_scores: dict[str, Values] = field(default_factory=dict)
    """Of each method's AE probe, on all test rows."""


@dataclass(frozen=True)
class LayerScorer:
    """Scores a layer whose fits have `ProbeName`s, and whose slices are named by split and side.

    Probes are fitted on the validation split, as the model was fine-tuned on the training split.
    """

    evaluator: Evaluator
    train: Slices
    test: Slices
    random_directions: int
    reflect: bool

    def __call__(self, layer: Layer) -> tuple[Tables, LayerSummary]:
        evaluator, train, test = self.evaluator, self.train, self.test
        summary, probes, trials = LayerSummary(), [], []
        for name, candidates in layer.fits.items():
            method, trained_on, _ = name
            if not candidates:
                is_mixed = len(set(train.targets(trained_on)[train[trained_on]])) == 2
                flag = "constant-input" if is_mixed else "one-class"
                probes.append(ScoredProbe.unfitted(name, layer.number, flag))
                continue
            best, *losers = candidates
            sides = [layer.slices["test", side].double() for side in sides_of(method)]
            scores, naming = best.probe(*sides).numpy(), evaluator.naming(name, layer.number)
            probes.append(ScoredProbe.of(name, layer.number, best, scores))
            if trained_on == "AE":
                summary.easy_scores[method] = scores
            if self.reflect and is_reflected(name):
                centre = layer.slices["validation", "single"][train[trained_on]].double().mean(0)
                plane = best.probe.direction.numpy(), centre.float().numpy()
                summary.reflections[name] = reflection(name, layer.number, *plane)
            for loser in losers:
                cosine = torch.cosine_similarity(loser.probe.direction, best.probe.direction, dim=0)
                outcome = {"seed": loser.seed, "loss": loser.loss, "cosine": float(cosine)}
                trials.append(naming | outcome | {"purpose": "restart"})
        summary.transfers += transfer_rows(evaluator, test, probes)
        summary.draws = resample_layer(evaluator.rows, train, test, layer, probes)
        agreement = self._agreement(layer.number, probes)
        random = self._random_baseline(layer, summary)
        return evaluator.tables(probes, trials=trials, agreement=agreement, **random), summary

    def _agreement(self, layer: int, probes: list[ScoredProbe]) -> Iterator[Row]:
        """Measures how often Alice's probe and Bob's give one verdict, where Alice and Bob do."""
        scores = {probe.name[:2]: probe.scores for probe in probes}
        for (method, trained_on), alice in scores.items():
            if trained_on == "A" and alice is not None and (bob := scores[method, "B"]) is not None:
                for tested_on in ("A", "B"):
                    indices = np.setdiff1d(self.test[tested_on], self.test.disagreements(tested_on))
                    share = self.evaluator.estimate("accuracy", alice, indices, bob > 0)
                    where = {"dataset": self.evaluator.dataset, "method": method, "layer": layer}
                    yield where | {"tested_on": tested_on, "n": len(indices), **asdict(share)}

    def _random_baseline(self, layer: Layer, summary: LayerSummary) -> dict[str, list[Row]]:
        """Gives its rows by table, and adds its transfer to `summary`."""
        evaluator, train, test = self.evaluator, self.train, self.test
        count = self.random_directions
        easy, hard = train.alice[train["AE"]], test.alice[test["BH"]]
        vectors = layer.slices["test", "single"][test["BH"]]
        if not count or len(set(easy)) < 2 or len(set(hard)) < 2 or is_constant(vectors):
            return {}
        fitted = layer.slices["validation", "single"][train["AE"]], torch.tensor(easy).long()
        tested = vectors, torch.tensor(hard).long()
        counts = auroc_counts(fitted, tested, count, seed("random", layer.number)).numpy()
        aurocs = np.linspace(0, 1, len(counts))

        def at(quantile: float) -> float:
            return float(aurocs[counts.cumsum().searchsorted(quantile * count)])

        naming = evaluator.naming(ProbeName("random", "AE", READ.name), layer.number)
        spread = Estimate(float(aurocs @ counts / count), at(0.025), at(0.975))
        summary.transfers.append(transfer_row(naming, "BH", "all", spread, len(hard)))
        tails = [tail for tail in TAILS if tail >= 1 / count]
        quantiles = [*tails, 0.5, *(1 - tail for tail in reversed(tails))]
        where = {"dataset": evaluator.dataset, "layer": layer.number, "directions": count}
        return {
            "probes": [naming | {"recipe": evaluator.recipe}],
            "random_baseline": [where | {"quantile": q, "auroc": at(q)} for q in quantiles],
        }
