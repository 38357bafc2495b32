"""Contrast-consistent reflection: `ccr`."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.batch import BatchFitter, Steps, Training
from farm.probes.centred_pairs import CentredPairs, DescentFitter
from farm.probes.descent import Loss, PairScores
from farm.probes.logistic import platt_scaling
from farm.probes.probe import Candidate, Probe, Vectors, can_fit
from farm.probes.products import Numbers, Weights, dot

EPSILON = 1e-12


class Reflection(Loss):
    """The mean distance from each `pos` to the mirror image of its `neg`."""

    def __init__(self, layers: Sequence[Vectors]) -> None:
        gaps = [torch.sub(*both.chunk(2)).square().sum(dim=1) for both in layers]
        self._gaps = torch.stack(gaps)[:, None]

    def __call__(self, scores: PairScores, weights: Weights) -> Numbers:
        bends, _ = self._bends(scores, weights)
        return (self._gaps + bends).clamp_min(EPSILON).sqrt().mean(dim=2)

    def slopes(self, scores: PairScores, weights: Weights) -> tuple[PairScores, Tensor]:
        bends, lengths = self._bends(scores, weights)
        squares = torch.threshold(self._gaps + bends, EPSILON, torch.inf)
        gains = squares.rsqrt_().div_(lengths.mul_(scores.shape[3]))
        multiple = dot(gains, bends)[..., None].neg_()
        return scores.flip(2).mul_(gains.mul_(2)[:, :, None]), multiple

    @staticmethod
    def _bends(
        scores: PairScores, weights: Weights
    ) -> tuple[Float[Tensor, "layer column pair"], Float[Tensor, "layer column 1"]]:
        """Gives what the mirror adds to each squared distance, and the squared lengths of θ."""
        # |p - Hn|² = |p - n|² + 4(θ·p)(θ·n) / |θ|², so the width × width mirror H is never built.
        lengths = dot(weights, weights)[..., None]
        return torch.mul(*scores.unbind(2)).mul_(4).div_(lengths), lengths


class CentredCCR(DescentFitter):
    loss_class = Reflection


class PlattScaledCCR(BatchFitter):
    """Gives log-odds from `CentredCCR`'s direction. Labels set only its sign, scale and bias."""

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        if not can_fit(training.sides, training.labels):
            return []
        pairs = training.shared(CentredPairs)
        ((direction, _),) = yield from CentredCCR().directions(pairs)
        scores = ((pairs.pos - pairs.neg) @ direction).double()
        ((slope, bias),) = yield from platt_scaling(scores[None], training.labels)
        scaled = direction * slope
        bias -= float(torch.sub(*pairs.means) @ scaled.double())
        return [Candidate(Probe(scaled, bias, -scaled, combine="sum"))]

    def gpu_work(self, rows: int, width: int) -> float:
        return CentredCCR().gpu_work(rows, width)
