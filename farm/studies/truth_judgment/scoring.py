"""Scores every variant and split: with a layer's probes, and with the model's own answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from farm.probes.probe import Direction, Probe, Vectors
from farm.prompts import PAIR_SIDES
from farm.requests import Layer, Tables
from farm.stats.bootstrap import Values
from farm.stats.evaluator import Evaluator, ProbeName, Row, ScoredProbe
from farm.stats.rows import Indices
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


def recentred(probe: Probe, pos: Vectors, neg: Vectors) -> torch.Tensor:
    """Gives log-odds with each side centred on its own mean over these very rows, as published."""
    return Probe.centred(probe.direction, pos, neg, probe.scale)(pos, neg)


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
        no_premise = _sides(layer, rows.where(variant=NO_PREMISE, split="train"))
        probes = {
            name: replace(fit[0].probe, scale=calibration(recentred(fit[0].probe, *no_premise)))
            for name, fit in fits.items()
            if fit
        }
        scores = {name: np.empty(len(rows.labels)) for name in probes}
        for subset in evaluator.subsets["pos-prem"]:
            sides = _sides(layer, subset.indices)
            for name, probe in probes.items():
                scores[name][subset.indices] = recentred(probe, *sides).numpy()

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
        sides, entailed = _sides(layer, tested), self.evaluator.rows.labels[tested]
        for (name, purpose), candidates in layer.fits.items():
            for candidate in candidates[1:] if purpose == "restart" else candidates:
                right = (recentred(candidate.probe, *sides).numpy() > 0) == entailed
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


def _sides(layer: Layer, indices: Indices) -> Sequence[Vectors]:
    return [layer.slices[side][indices].double() for side in PAIR_SIDES]
