"""Scores every variant and split: with a layer's probes, and with the model's own answer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from farm.probes.probe import Direction, Probe, Vectors, mean_probability, project
from farm.prompts import PAIR_SIDES
from farm.requests import Layer, Tables
from farm.stats.bootstrap import Values
from farm.stats.evaluator import Evaluator, ProbeName, Row, ScoredProbe
from farm.studies.truth_judgment.coherence import coherence_rows
from farm.studies.truth_judgment.recipe import BASELINES, TRAINING_VARIANTS, calibration
from farm.studies.truth_judgment.samples import AFFIRMED, NO_PREMISE


@dataclass(frozen=True)
class LayerSummary:
    coherence: list[Row]
    pos_prem: Mapping[str, Probe]
    """That setting's calibrated probes, by method."""


def unit(direction: Direction) -> Direction:
    scaled: Direction = direction / direction.norm()
    return scaled


def recentred(pos: torch.Tensor, neg: torch.Tensor) -> torch.Tensor:
    """Gives log-odds from projections, each side centred on its mean over these very rows.

    That is the published form. Several probes' projections may stand side by side.
    """
    return mean_probability(pos - pos.mean(dim=0), neg - neg.mean(dim=0))


@dataclass(frozen=True)
class LayerScorer:
    """Scores a layer whose slices are the two sides of all rows.

    A fit is named by a `ProbeName` and a purpose: "restart" for the one whose best start is
    reported, or "stability".
    """

    evaluator: Evaluator
    wording: Mapping[str, Values]
    """The wording control's score of each sample, by variant."""

    def __call__(self, layer: Layer) -> tuple[Tables, LayerSummary]:
        evaluator, rows = self.evaluator, self.evaluator.rows
        fits = {name: fit for (name, purpose), fit in layer.fits.items() if purpose == "restart"}
        best = {name: fit[0].probe for name, fit in fits.items() if fit}
        pos, neg = _projections([layer.slices[side] for side in PAIR_SIDES], best.values())
        raw = torch.empty_like(pos)
        for subset in evaluator.subsets["pos-prem"]:
            raw[subset.indices] = recentred(pos[subset.indices], neg[subset.indices])
        no_premise, probes, scores = rows.where(variant=NO_PREMISE, split="train"), {}, {}
        for (name, probe), column in zip(best.items(), raw.T, strict=True):
            probes[name] = replace(probe, scale=calibration(column[no_premise]))
            scores[name] = (probes[name].scale * column).numpy()

        scored = [
            ScoredProbe.of(name, layer.number, replace(fit[0], probe=probes[name]), scores[name])
            if fit
            else ScoredProbe.unfitted(name, layer.number)
            for name, fit in fits.items()
        ]
        pos_prem = {name.method: p for name, p in probes.items() if name.trained_on == "pos-prem"}
        summary = LayerSummary(list(coherence_rows(evaluator, scored, self.wording)), pos_prem)
        return evaluator.tables(scored, trials=self._trials(layer, probes)), summary

    def _trials(self, layer: Layer, reported: Mapping[ProbeName, Probe]) -> Iterator[Row]:
        """Measures losing restarts and stability fits on the test rows with premises affirmed."""
        tested = self.evaluator.rows.where(variant=AFFIRMED, split="test")
        sides = [layer.slices[side][tested] for side in PAIR_SIDES]
        entailed = self.evaluator.rows.labels[tested]
        for (name, purpose), candidates in layer.fits.items():
            tried = candidates[1:] if purpose == "restart" else candidates
            scores = recentred(*_projections(sides, (candidate.probe for candidate in tried)))
            for candidate, right in zip(tried, (scores.T.numpy() > 0) == entailed, strict=True):
                directions = candidate.probe.direction, reported[name].direction
                yield self.evaluator.naming(name, layer.number) | {
                    "purpose": purpose,
                    "seed": candidate.seed,
                    "steps": candidate.steps,
                    "loss": candidate.loss,
                    "accuracy": float(right.mean()),
                    "cosine": float(unit(directions[0]) @ unit(directions[1])),
                }


def baselines(evaluator: Evaluator, gaps: Values, methods: Sequence[str]) -> Iterator[ScoredProbe]:
    """Calibrates the LM head. `gaps` are the log-probabilities of "correct" less "incorrect"."""
    rows = evaluator.rows
    for method in (name for name in BASELINES if name in ("lm-head", *methods)):
        raw = np.empty(len(gaps))
        for subset in evaluator.subsets["pos-prem"]:
            raw[subset.indices] = BASELINES[method](torch.from_numpy(gaps[subset.indices])).numpy()
        scale = calibration(torch.from_numpy(raw[rows.where(variant=NO_PREMISE, split="train")]))
        for trained_on, variant in TRAINING_VARIANTS.items():
            train = rows.where(variant=variant, split="train")
            is_reversed = ((raw[train] > 0) == rows.labels[train]).mean() < 0.5
            signed = -scale if is_reversed and method == "lm-head-rescaled" else scale
            yield ScoredProbe.lm_head(trained_on, signed * raw, method, scale=signed)


def _projections(sides: Sequence[Vectors], probes: Iterable[Probe]) -> list[torch.Tensor]:
    """Projects each side onto all the probes' directions, in one pass."""
    columns = [probe.direction[:, None] for probe in probes]
    directions = torch.cat([torch.empty(sides[0].shape[1], 0), *columns], dim=1)
    return [project(side, directions) for side in sides]
