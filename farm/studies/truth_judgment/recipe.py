"""The fitter behind each of this study's methods, and the calibration of any score."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.batch import BatchFitter, Steps, Training, steps_of
from farm.probes.ccr import CentredCCR
from farm.probes.ccs import CentredCCS
from farm.probes.centred_pairs import centre
from farm.probes.logistic import CentredPairLogistic
from farm.probes.mean_difference import CentredPairMeanDifference
from farm.probes.probe import PROBABILITY_FLOOR, Candidate, Fitter, Probe
from farm.studies.truth_judgment.samples import AFFIRMED, NO_PREMISE

LogOdds = Float[Tensor, " row"]

TRAINING_VARIANTS = {"no-prem": NO_PREMISE, "pos-prem": AFFIRMED}
FITTERS: Mapping[str, Fitter] = {
    "lr": CentredPairLogistic(),
    "mean-diff": CentredPairMeanDifference(),
    "ccs": CentredCCS(starts=10),
    "ccr": CentredCCR(starts=1),
}


@dataclass(frozen=True)
class ScaleFree(BatchFitter):
    """Fits vectors divided by their spread, and gives probes that take them undivided."""

    fitter: Fitter

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        scaled = training.shared(_Scaled)
        fit = (yield from steps_of(self.fitter, scaled.training)) if scaled.length else []
        return [
            replace(c, probe=Probe.centred(c.probe.direction / scaled.length, scaled.means))
            for c in fit
        ]

    def gpu_work(self, rows: int, width: int) -> float:
        return self.fitter.gpu_work(rows, width)


class _Scaled:
    def __init__(self, training: Training) -> None:
        sides = training.sides
        spread = float(torch.cat([*map(centre, sides)]).double().square().mean().sqrt())
        # A typical centred vector is this long, so no direction can saturate the sigmoid.
        self.length = spread * math.sqrt(sides[0].shape[1])
        self.means = [side.mean(dim=0, dtype=torch.float64) for side in sides]
        self.training = Training([side / spread for side in sides], training.labels, training.seed)


def fitter(method: str, *, scale_free: bool, **changes: Any) -> Fitter:
    """Gives a method's fitter. `changes` are to the fields of ccs or ccr."""
    published: Any = FITTERS[method]
    changed: Fitter = replace(published, **changes) if changes else published
    return ScaleFree(changed) if scale_free else changed


def calibration(log_odds: LogOdds) -> float:
    """Finds the scale that gives log-odds on the no-premise training rows a spread of ln 3."""
    scale = float(math.log(3) / log_odds.std())
    return scale if math.isfinite(scale) else 1.0


def softmax_log_odds(gaps: LogOdds) -> LogOdds:
    """Scores the LM head as the paper does, by a two-way softmax over the answers."""
    return torch.logit(torch.sigmoid(gaps), eps=PROBABILITY_FLOOR)


def rescaled_log_odds(gaps: LogOdds) -> LogOdds:
    """Scores the LM head as the authors' code does: centred on the median, spread over [0, 1]."""
    centred = gaps - gaps.quantile(0.5)
    widest = float(centred.abs().max()) or 1.0
    return torch.logit(0.5 + centred / (2 * widest), eps=PROBABILITY_FLOOR)


BASELINES = {"lm-head": softmax_log_odds, "lm-head-rescaled": rescaled_log_odds}
