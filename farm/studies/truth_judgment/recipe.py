"""How this study fits a probe to contrast pairs, and how it calibrates any score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.contrast import Consistency, Loss, Reflection, descend, random_starts
from farm.probes.probe import (
    PROBABILITY_FLOOR,
    Candidate,
    Direction,
    Fitter,
    Labels,
    Probe,
    Vectors,
    is_constant,
)
from farm.probes.supervised import logistic_direction, pair_mean_difference
from farm.studies.truth_judgment.settings import Objective

LogOdds = Float[Tensor, " row"]

RECIPE = "truth-judgment"
LOSSES: dict[str, type[Loss]] = {"ccs": Consistency, "ccr": Reflection}


@dataclass(frozen=True)
class PairFitter(Fitter):
    """Centres each side, finds a direction, scales it to length 1 and points it at "true"."""

    objective: Objective
    starts: int = 1
    stops: tuple[int, ...] = (1000,)

    @classmethod
    def published(cls, objective: Objective) -> "PairFitter":
        return cls(objective, starts=10 if objective == "ccs" else 1)

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        pos, neg = map(centre, sides)
        towards_true = pair_mean_difference(pos, neg, labels)
        if all(map(is_constant, sides)) or not towards_true.any():
            return []

        def frozen(direction: Direction) -> Probe:
            unit = direction / direction.norm()
            return Probe.centred(-unit if unit @ towards_true < 0 else unit, sides[0], sides[1])

        if self.objective == "mean-diff":
            return [Candidate(frozen(towards_true))]
        if self.objective == "lr":
            direction = logistic_direction(pos - neg, labels)
            return [Candidate(frozen(direction))] if direction.any() else []
        loss = LOSSES[self.objective](pos, neg)
        starts = random_starts(self.starts, pos.shape[1], seed)
        outcomes = [
            (value, start, steps, weights[start])
            for steps, weights in descend(loss, starts, self.stops)
            for start, value in enumerate(loss(weights).tolist())
        ]
        outcomes.sort(key=lambda outcome: outcome[0])
        return [Candidate(frozen(w), start, steps, value) for value, start, steps, w in outcomes]


def centre(vectors: Vectors) -> Vectors:
    return (vectors - vectors.mean(dim=0, dtype=torch.float64)).float()


def calibration(log_odds: LogOdds) -> float:
    """The scale that gives log-odds on the no-premise training rows a spread of ln 3."""
    scale = float(math.log(3) / log_odds.std())
    return scale if math.isfinite(scale) else 1.0


def softmax_log_odds(gaps: LogOdds) -> LogOdds:
    """The LM head as the paper gives it: a two-way softmax over the answers."""
    return torch.logit(torch.sigmoid(gaps), eps=PROBABILITY_FLOOR)


def rescaled_log_odds(gaps: LogOdds) -> LogOdds:
    """The LM head as the authors' code gives it: centred on the median, and spread over [0, 1]."""
    centred = gaps - gaps.quantile(0.5)
    widest = float(centred.abs().max()) or 1.0
    return torch.logit(0.5 + centred / (2 * widest), eps=PROBABILITY_FLOOR)
