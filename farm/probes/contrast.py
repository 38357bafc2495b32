"""Directions found from contrast pairs alone. Each random start is a row of one product."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adamw import adamw

from farm.probes.probe import Vectors
from farm.util.onednn import prepacked_matmul

Weights = Float[Tensor, "start width"]
Scores = Float[Tensor, "start side pair"]
Losses = Float[Tensor, " start"]

EPSILON = 1e-12

_adamw = partial(
    adamw,
    lr=1e-3,
    weight_decay=0.01,
    beta1=0.9,
    beta2=0.999,
    eps=1e-8,
    amsgrad=False,
    maximize=False,
    fused=True,
)


class Loss(ABC):
    """A mean over pairs. Gradients are written out, as autograd would cost more than they do."""

    def __init__(self, pos: Vectors, neg: Vectors) -> None:
        both = torch.cat([pos, neg])
        self._forward, self._backward = prepacked_matmul(both), prepacked_matmul(both.T / len(pos))

    @abstractmethod
    def __call__(self, weights: Weights) -> Losses: ...

    @abstractmethod
    def gradient(self, weights: Weights) -> Weights: ...

    def _scores(self, weights: Weights) -> Scores:
        return self._forward(weights).view(len(weights), 2, -1)


class Consistency(Loss):
    """CCS: the two sides' probabilities should sum to 1, and one of them should be near 0."""

    def __call__(self, weights: Weights) -> Losses:
        p = self._scores(weights).sigmoid()
        return ((p.sum(dim=1) - 1).square() + p.amin(dim=1).square()).mean(dim=1)

    def gradient(self, weights: Weights) -> Weights:
        p = self._scores(weights).sigmoid()
        other = p.flip(1)
        # The lower side takes 2p, and in a tie each takes half of that.
        slopes = 2 * (p + other - 1) + p * (1 + (other - p).sign())
        return self._backward((slopes * p * (1 - p)).flatten(1))


class Reflection(Loss):
    """CCR: the mean distance from each `pos` to the mirror image of its `neg`."""

    def __init__(self, pos: Vectors, neg: Vectors) -> None:
        super().__init__(pos, neg)
        self._gaps = (pos - neg).square().sum(dim=1)

    def __call__(self, weights: Weights) -> Losses:
        scores = self._scores(weights / weights.norm(dim=1, keepdim=True))
        return self._squares(scores).clamp_min(EPSILON).sqrt().mean(dim=1)

    def gradient(self, weights: Weights) -> Weights:
        lengths = weights.norm(dim=1, keepdim=True)
        scores = self._scores(units := weights / lengths)
        squares = self._squares(scores)
        slopes = scores.flip(1) * torch.where(squares < EPSILON, 0, 2 * squares.rsqrt())[:, None]
        free = self._backward(slopes.flatten(1))
        return torch.div(free - units * (free * units).sum(dim=1, keepdim=True), lengths)

    def _squares(self, scores: Scores) -> Float[Tensor, "start pair"]:
        # |p - Hn|² = |p - n|² + 4(θ·p)(θ·n), so the width × width mirror H is never built.
        return self._gaps.addcmul(*scores.unbind(1), value=4)


def random_starts(count: int, width: int, seed: int) -> Weights:
    """Uniform on ±1/√width."""
    uniform = torch.rand(count, width, generator=torch.Generator().manual_seed(seed))
    scale: float = width**-0.5
    return (2 * uniform - 1) * scale


def descend(loss: Loss, starts: Weights, stops: Collection[int]) -> Iterator[tuple[int, Weights]]:
    """Full-batch AdamW, yielding the weights after each number of steps in `stops`.

    AdamW treats every weight apart, so the starts stay independent.
    """
    weights = starts.clone()
    moments: tuple[list[Tensor], ...]
    moments = [torch.zeros_like(weights)], [torch.zeros_like(weights)], [], [torch.zeros(())]
    for step in range(1, max(stops) + 1):
        # The optimiser's class would import torch's compiler, which costs each worker seconds.
        _adamw([weights], [loss.gradient(weights)], *moments)
        if step in stops:
            yield step, weights.clone()
