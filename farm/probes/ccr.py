"""Contrast-consistent reflection: `ccr`."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.centred_pairs import DescentFitter, centre
from farm.probes.descent import Loss, Losses, Scores, Weights
from farm.probes.logistic import Logistic
from farm.probes.probe import Candidate, Fitter, Labels, Probe, Vectors, can_fit

EPSILON = 1e-12


class Reflection(Loss):
    """The mean distance from each `pos` to the mirror image of its `neg`."""

    def __init__(self, pos: Vectors, neg: Vectors) -> None:
        self._gaps = (pos - neg).square().sum(dim=1)

    def directions(self, weights: Weights) -> Weights:
        return torch.div(weights, weights.norm(dim=1, keepdim=True))

    def __call__(self, scores: Scores) -> Losses:
        return self._squares(scores).clamp_min(EPSILON).sqrt().mean(dim=1)

    def slopes(self, scores: Scores) -> Scores:
        squares = self._squares(scores)
        return scores.flip(1) * torch.where(squares < EPSILON, 0, 2 * squares.rsqrt())[:, None]

    def gradient(self, weights: Weights, by_directions: Weights) -> Weights:
        lengths = weights.norm(dim=1, keepdim=True)
        along = (by_directions * (units := weights / lengths)).sum(dim=1, keepdim=True)
        return torch.div(by_directions - units * along, lengths)

    def _squares(self, scores: Scores) -> Float[Tensor, "start pair"]:
        # |p - Hn|² = |p - n|² + 4(θ·p)(θ·n), so the width × width mirror H is never built.
        return self._gaps.addcmul(*scores.unbind(1), value=4)


class CentredCCR(DescentFitter):
    loss_class = Reflection


class PlattScaledCCR(Fitter):
    """Gives log-odds from `CentredCCR`'s direction. Labels set only its sign, scale and bias."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if not can_fit(sides, labels):
            return []
        pos, neg = map(centre, sides)
        ((direction, _),) = CentredCCR().directions(pos, neg, labels, seed)
        scores = ((pos - neg) @ direction).double()
        spread = float(scores.std()) or 1.0
        slope, bias = Logistic(penalty=1e-3).hyperplane(scores[:, None] / spread, labels)
        scaled = direction * float(slope) / spread
        pos_mean, neg_mean = (side.mean(dim=0, dtype=torch.float64) for side in sides)
        bias -= float((pos_mean - neg_mean) @ scaled.double())
        return [Candidate(Probe(scaled, bias, -scaled, combine="sum"))]
