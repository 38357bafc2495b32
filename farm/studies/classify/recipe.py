"""How this study fits its methods and controls. The rest are fitted as in the quirky study."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from farm.probes.contrast import Reflection, descend, random_starts
from farm.probes.linear import log_odds_slope, logistic, logistic_path
from farm.probes.probe import Candidate, Direction, Fitter, Labels, Probe, Vectors, is_constant
from farm.probes.random_directions import half_wins, most_half_wins
from farm.studies.quirky.recipe import QuirkyFitter
from farm.util.plugins import load_class

RECIPE = "classify"
RANDOM_DIRECTIONS = 100
CCR_STEPS = 1000


def fitter_of(method: str, penalties: tuple[float, ...]) -> Fitter:
    match method:
        case "lr" | "lr-pair":
            return Logistic(penalties)
        case "ccr":
            return Mirror()
        case "mean-diff" | "mean-diff-pair" | "lda" | "ccs" | "crc":
            return QuirkyFitter(method)
    return load_class(method, Fitter)()  # type: ignore[type-abstract]


@dataclass(frozen=True)
class Logistic(Fitter):
    """On standardised inputs, with a candidate for each penalty."""

    penalties: tuple[float, ...]
    shuffle: bool = False

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if all(map(is_constant, sides)):
            return []
        if self.shuffle:
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
            labels = labels[order]
        standardised, penalties = _Standardised(sides), sorted(self.penalties, reverse=True)
        path = logistic_path(standardised.vectors, labels, penalties)
        return [
            Candidate(standardised.probe(*plane), penalty=penalty)
            for penalty, plane in zip(penalties, path, strict=True)
        ]


@dataclass(frozen=True)
class RandomDirections(Fitter):
    """Of many random directions in standardised space, the one of highest training AUROC."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if all(map(is_constant, sides)):
            return []
        standardised, generator = _Standardised(sides), torch.Generator().manual_seed(seed)
        width = standardised.vectors.shape[1]
        directions = torch.randn(RANDOM_DIRECTIONS, width, generator=generator)
        scores = directions @ standardised.vectors.T
        best = (2 * half_wins(scores, labels) - most_half_wins(labels)).abs().argmax()
        slope = log_odds_slope(scores[best], labels)
        middle = float(scores[best][labels == 0].mean() + scores[best][labels == 1].mean()) / 2
        return [Candidate(standardised.probe(slope * directions[best], -slope * middle))]


@dataclass(frozen=True)
class Mirror(Fitter):
    """CCR on sides that are centred apart. Labels give only its sign and scale."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if all(map(is_constant, sides)):
            return []
        means = [side.mean(dim=0, dtype=torch.float64) for side in sides]
        pos, neg = ((side - mean).float() for side, mean in zip(sides, means, strict=True))
        starts = random_starts(1, pos.shape[1], seed)
        ((_, (direction,)),) = descend(Reflection(pos, neg), starts, [CCR_STEPS])
        scores = ((pos - neg) @ direction).double()
        spread = float(scores.std()) or 1.0
        slope, bias = logistic(scores[:, None] / spread, labels, penalty=1e-3)
        scaled = direction * float(slope) / spread
        bias -= float((means[0] - means[1]) @ scaled.double())
        return [Candidate(Probe(scaled, bias, -scaled, combine="sum"))]


class _Standardised:
    """Sides laid end to end. Each channel has unit variance, or is 0 if only rounding varies."""

    def __init__(self, sides: Sequence[Vectors]) -> None:
        joined = torch.cat(list(sides), dim=1)
        self._sides, self._mean = len(sides), joined.mean(dim=0, dtype=torch.float64).float()
        spread = (joined - self._mean).std(dim=0, correction=0)
        self._gain = torch.where(spread > 1e-6 * self._mean.abs(), 1 / spread, 0)
        self.vectors = (joined - self._mean) * self._gain

    def probe(self, direction: Direction, bias: float) -> Probe:
        """Scores the sides as they were, as this plane scores `vectors`."""
        direction = direction.float() * self._gain
        bias -= float(self._mean.double() @ direction.double())
        return Probe.joined(direction, bias, self._sides)
