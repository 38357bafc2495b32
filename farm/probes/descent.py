"""Gradient descent on contrast pairs, from many random starts in one matrix product."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adamw import adamw

from farm.probes.probe import Vectors
from farm.util.onednn import prepacked_matmul

Weights = Float[Tensor, "start width"]
Scores = Float[Tensor, "start side pair"]
Losses = Float[Tensor, " start"]

ADAMW: dict[str, Any] = {
    "lr": 1e-3,
    "weight_decay": 0.01,
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
}
_adamw: Any = partial(adamw, amsgrad=False, maximize=False, fused=True, **ADAMW)


class Loss(ABC):
    """A mean over pairs. Gradients are written out, as autograd would cost more than they do."""

    def __init__(self, pos: Vectors, neg: Vectors) -> None:  # noqa: B027
        """Keeps what it needs of the pairs beside their scores."""

    def directions(self, weights: Weights) -> Weights:
        """Gives the directions that score the pairs."""
        return weights

    @abstractmethod
    def __call__(self, scores: Scores) -> Losses: ...

    @abstractmethod
    def slopes(self, scores: Scores) -> Scores:
        """Differentiates each pair's loss by its scores."""

    def gradient(self, weights: Weights, by_directions: Weights) -> Weights:
        """Carries a gradient back through `directions`."""
        return by_directions


class Objective:
    """Losses on the same pairs, each with a number of starts. All share each matrix product."""

    def __init__(self, pos: Vectors, neg: Vectors, parts: Sequence[tuple[type[Loss], int]]) -> None:
        both = torch.cat([pos, neg])
        self._forward, self._backward = prepacked_matmul(both), prepacked_matmul(both.T / len(pos))
        self._losses = [loss_class(pos, neg) for loss_class, _ in parts]
        self._sizes = [starts for _, starts in parts]

    def __call__(self, weights: Weights) -> Losses:
        return self._by_loss("__call__", self._scores(weights))

    def gradient(self, weights: Weights) -> Weights:
        slopes = self._by_loss("slopes", self._scores(weights))
        return self._by_loss("gradient", weights, self._backward(slopes.flatten(1)))

    def _scores(self, weights: Weights) -> Scores:
        return self._forward(self._by_loss("directions", weights)).view(len(weights), 2, -1)

    def _by_loss(self, method: str, *tensors: Tensor) -> Tensor:
        """Calls a method of each loss on the rows of its own starts, and joins the results."""
        parts = zip(self._losses, *(t.split_with_sizes(self._sizes) for t in tensors), strict=True)
        return torch.cat([getattr(loss, method)(*rows) for loss, *rows in parts])


def random_starts(count: int, width: int, seed: int) -> Weights:
    """Draws starting weights that are uniform on ±1/√width."""
    uniform = torch.rand(count, width, generator=torch.Generator().manual_seed(seed))
    scale: float = width**-0.5
    return (2 * uniform - 1) * scale


def descend(
    objective: Objective, starts: Weights, stops: Collection[int]
) -> Iterator[tuple[int, Weights]]:
    """Runs full-batch AdamW, and yields the weights after each number of steps in `stops`.

    AdamW treats every weight apart, so the starts stay independent.
    """
    weights = starts.clone()
    moments: tuple[list[Tensor], ...]
    moments = [torch.zeros_like(weights)], [torch.zeros_like(weights)], [], [torch.zeros(())]
    for step in range(1, max(stops) + 1):
        # The optimiser's class would import torch's compiler, which costs each worker seconds.
        _adamw([weights], [objective.gradient(weights)], *moments)
        if step in stops:
            yield step, weights.clone()
