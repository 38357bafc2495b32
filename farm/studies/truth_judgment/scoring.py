"""Scores every variant and split: with a layer's probes, and with the model's own answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from farm.probes.probe import Probe, Vectors
from farm.prompts import SPLITS, Split
from farm.requests import Layer, Tables
from farm.studies.truth_judgment.recipe import calibration, rescaled_log_odds, softmax_log_odds
from farm.studies.truth_judgment.samples import AFFIRMED, NO_PREMISE, SIDES, VARIANTS
from farm.studies.truth_judgment.tables import Context, Judged, Scores, tabulate

TRAINING_VARIANTS = {"no-prem": NO_PREMISE, "pos-prem": AFFIRMED}
BASELINES = {"lm-head": softmax_log_odds, "lm-head-rescaled": rescaled_log_odds}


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
    context: Context
    probes: Mapping[str, tuple[str, str]]
    """The method and setting of each fit, by its name."""

    def __call__(self, layer: Layer) -> tuple[Tables, list[dict[str, Any]]]:
        yardstick = pairs(layer, NO_PREMISE, "train")
        best = {name: layer.fits[name][0] for name in self.probes if layer.fits[name]}
        probes = {
            name: replace(each.probe, scale=calibration(recentred(each.probe, *yardstick)))
            for name, each in best.items()
        }
        scores: dict[str, dict[tuple[str, Split], np.ndarray]] = {name: {} for name in probes}
        for variant in VARIANTS:
            for split in SPLITS:
                pos, neg = pairs(layer, variant, split)
                for name, probe in probes.items():
                    scores[name][variant, split] = recentred(probe, pos, neg).numpy()

        judged = []
        for name, (method, trained_on) in self.probes.items():
            naming = self.context.naming(method, trained_on, layer.number)
            if name in probes:
                columns = probes[name].columns() | {"seed": best[name].seed}
                judged.append(Judged(naming, scores[name], columns))
            else:
                judged.append(Judged(naming, None, {"flag": "constant-input"}))
        return tabulate(self.context, judged)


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
