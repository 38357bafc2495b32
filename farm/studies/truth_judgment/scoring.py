"""Scores every variant and split: with a layer's probes, and with the model's own answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from farm.probes.probe import Probe, Vectors
from farm.prompts import SPLITS, Split
from farm.requests import Layer, Tables, frame_of
from farm.studies.truth_judgment.recipe import calibration, rescaled_log_odds, softmax_log_odds
from farm.studies.truth_judgment.samples import AFFIRMED, NO_PREMISE, SIDES, VARIANTS
from farm.studies.truth_judgment.tables import Context, Judged, Scores, tabulate

TRAINING_VARIANTS = {"no-prem": NO_PREMISE, "pos-prem": AFFIRMED}
BASELINES = {"lm-head": softmax_log_odds, "lm-head-rescaled": rescaled_log_odds}


class FitName(NamedTuple):
    method: str
    trained_on: str
    purpose: str = "probe"
    """Or "stability", for a fit of which no candidate is reported as a probe."""


@dataclass(frozen=True)
class LayerSummary:
    coherence: list[dict[str, Any]]
    pos_prem: Mapping[str, Probe]
    """That setting's calibrated probes, by method."""


def side_names(*where: object) -> tuple[str, ...]:
    """The names of the two slices of a set of contrast pairs."""
    return tuple("/".join(map(str, [*where, side])) for side in SIDES)


def pairs(layer: Layer, *where: object) -> list[Vectors]:
    return [layer.slices[name].double() for name in side_names(*where)]


def recentred(probe: Probe, pos: Vectors, neg: Vectors) -> torch.Tensor:
    """Log-odds with each side centred on its own mean over these very rows, as published."""
    return Probe.centred(probe.direction, pos, neg, probe.scale)(pos, neg)


@dataclass(frozen=True)
class LayerScorer:
    """For a layer whose fits have `FitName`s."""

    context: Context

    def __call__(self, layer: Layer) -> tuple[Tables, LayerSummary]:
        yardstick = pairs(layer, NO_PREMISE, "train")
        names = [name for name in layer.fits if name.purpose == "probe"]
        best = {name: layer.fits[name][0] for name in names if layer.fits[name]}
        probes = {
            name: replace(each.probe, scale=calibration(recentred(each.probe, *yardstick)))
            for name, each in best.items()
        }
        scores: dict[FitName, dict[tuple[str, Split], np.ndarray]] = {name: {} for name in probes}
        for variant in VARIANTS:
            for split in SPLITS:
                pos, neg = pairs(layer, variant, split)
                for name, probe in probes.items():
                    scores[name][variant, split] = recentred(probe, pos, neg).numpy()

        judged = []
        for name in names:
            naming = self.context.naming(name.method, name.trained_on, layer.number)
            if name in probes:
                columns = probes[name].columns() | {"seed": best[name].seed}
                judged.append(Judged(naming, scores[name], columns))
            else:
                judged.append(Judged(naming, None, {"flag": "constant-input"}))
        tables, coherence = tabulate(self.context, judged)
        pos_prem = {name.method: p for name, p in probes.items() if name.trained_on == "pos-prem"}
        trials = frame_of(list(self._trials(layer, probes)))
        return {**tables, "trials": trials}, LayerSummary(coherence, pos_prem)

    def _trials(self, layer: Layer, reported: Mapping[FitName, Probe]) -> Iterator[dict[str, Any]]:
        """Losing restarts and seed-stability fits, on the test rows with premises affirmed."""
        pos, neg = pairs(layer, AFFIRMED, "test")
        entailed = self.context.splits["test"].entailed
        for name, candidates in layer.fits.items():
            is_probe = name.purpose == "probe"
            for each in candidates[1:] if is_probe else candidates:
                winner = reported[FitName(name.method, name.trained_on)]
                right = (recentred(each.probe, pos, neg).numpy() > 0) == entailed
                yield self.context.naming(name.method, name.trained_on, layer.number) | {
                    "purpose": "restart" if is_probe else name.purpose,
                    "seed": each.seed,
                    "steps": each.steps,
                    "loss": each.loss,
                    "accuracy": float(right.mean()),
                    "cosine": float(each.probe.direction @ winner.direction),
                }


def judge_baselines(context: Context, methods: Sequence[str], gaps: Scores) -> list[Judged]:
    """`gaps` hold the log-probability of "correct" less that of "incorrect"."""
    judged = []
    for method in methods:
        raw = {where: BASELINES[method](torch.from_numpy(gap)) for where, gap in gaps.items()}
        for trained_on, variant in TRAINING_VARIANTS.items():
            scale = calibration(raw[NO_PREMISE, "train"])
            right = (raw[variant, "train"].numpy() > 0) == context.splits["train"].entailed
            if method == "lm-head-rescaled" and right.mean() < 0.5:
                scale = -scale
            scores = {where: scale * log_odds.numpy() for where, log_odds in raw.items()}
            judged.append(
                Judged(context.naming(method, trained_on, None), scores, {"scale": scale})
            )
    return judged
