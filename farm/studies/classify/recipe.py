"""How this study fits its methods and controls. The rest are fitted as in the quirky study."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from farm.plugins import load_class
from farm.probes.contrast import Reflection, descend, random_starts
from farm.probes.linear import Hyperplane, log_odds_slope, logistic, logistic_path
from farm.probes.probe import Candidate, Fitter, Labels, Probe, Vectors, is_constant
from farm.probes.random_directions import half_wins, most_half_wins
from farm.studies.quirky.recipe import QuirkyFitter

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
        vectors = torch.cat(list(sides), dim=1)
        mean, gain = _standardiser(vectors)
        penalties = sorted(self.penalties, reverse=True)
        path = logistic_path((vectors - mean.float()) * gain, labels, penalties)
        return [
            Candidate(_unstandardised(plane, mean.float(), gain, len(sides)), penalty=penalty)
            for penalty, plane in zip(penalties, path, strict=True)
        ]


@dataclass(frozen=True)
class RandomDirections(Fitter):
    """Of many random directions in standardised space, the one of highest training AUROC."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        (vectors,) = sides
        if is_constant(vectors):
            return []
        mean, gain = _standardiser(vectors)
        generator = torch.Generator().manual_seed(seed)
        directions = torch.randn(RANDOM_DIRECTIONS, len(gain), generator=generator)
        scores = directions @ ((vectors - mean.float()) * gain).T
        best = (2 * half_wins(scores, labels) - most_half_wins(labels)).abs().argmax()
        slope = log_odds_slope(scores[best], labels)
        middle = float(scores[best][labels == 0].mean() + scores[best][labels == 1].mean()) / 2
        plane = slope * directions[best], -slope * middle
        return [Candidate(_unstandardised(plane, mean.float(), gain, 1))]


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


def _standardiser(vectors: Vectors) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean, and the gain that gives it unit variance; 0 if only rounding varies."""
    mean = vectors.mean(dim=0, dtype=torch.float64)
    spread = (vectors - mean.float()).std(dim=0, correction=0)
    return mean, torch.where(spread > 1e-6 * mean.abs(), 1 / spread, 0).float()


def _unstandardised(plane: Hyperplane, mean: torch.Tensor, gain: torch.Tensor, sides: int) -> Probe:
    direction = plane[0].float() * gain
    bias = plane[1] - float(mean.double() @ direction.double())
    if sides == 1:
        return Probe(direction, bias)
    pos, neg = direction.chunk(2)
    return Probe(pos, bias, neg, combine="sum")
