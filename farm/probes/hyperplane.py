"""The frame of the supervised methods that fit one hyperplane, and the statistics they share."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.auroc import auroc
from farm.probes.probe import Candidate, Direction, Fitter, Labels, Probe, Vectors, can_fit

Hyperplane = tuple[Direction, float]
"""A direction and a bias."""


class HyperplaneFitter(Fitter):
    """Fits in float64 on single vectors, or on the two sides of pairs laid end to end."""

    may_point_backwards = False
    """If so, a hyperplane whose training AUROC is below a half is reversed."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if not can_fit(sides, labels):
            return []
        vectors = torch.cat(list(sides), dim=1).double()
        direction, bias = self.hyperplane(vectors, labels)
        if self.may_point_backwards and auroc((vectors @ direction)[None], labels) < 0.5:
            direction, bias = -direction, -bias
        scale = self.scale(vectors @ direction, labels)
        return as_candidates((direction, bias), vectors.mean(dim=0), len(sides), scale)

    @abstractmethod
    def hyperplane(self, vectors: Vectors, labels: Labels) -> Hyperplane: ...

    def scale(self, scores: Float[Tensor, " row"], labels: Labels) -> float:
        """Gives the factor that turns the training scores into log-odds."""
        return 1.0


def as_candidates(
    hyperplane: Hyperplane, mean: Direction, sides: int, scale: float = 1.0
) -> list[Candidate]:
    """Rounds a direction to float32. The bias takes up what that does to the training mean."""
    direction, bias = hyperplane
    stored = direction.float()
    bias += float(mean @ (direction - stored))
    return [Candidate(Probe.joined(stored, bias, sides, scale))] if stored.any() else []


def gram_work(rows: int, width: int) -> float:
    """Estimates the time to build and factor a Gram matrix, as a number of values read."""
    return rows * width * min(rows, width) / 10


def log_odds_slope(scores: Float[Tensor, " row"], labels: Labels) -> float:
    """Gives the factor that turns scores into log-odds, for normal classes of one variance."""
    means = class_means(scores[:, None], labels)[:, 0]
    variance = float((scores - means[labels]).square().mean())
    return float(means[1] - means[0]) / variance if variance else 1.0


def principal_axes(centred: Vectors) -> tuple[Float[Tensor, " axis"], Float[Tensor, "axis width"]]:
    """Gives rising squared singular values and their unit axes, from the smaller Gram matrix."""
    if len(centred) >= centred.shape[1]:
        squares, axes = torch.linalg.eigh(centred.T @ centred)
        return squares, axes.T
    squares, mixtures = torch.linalg.eigh(centred @ centred.T)
    return squares, torch.nn.functional.normalize(mixtures.T @ centred, dim=1)


def class_means(vectors: Vectors, labels: Labels) -> Float[Tensor, "2 width"]:
    return torch.stack([vectors[labels == label].mean(dim=0) for label in (0, 1)])
