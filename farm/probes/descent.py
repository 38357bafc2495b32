"""Gradient descent on contrast pairs, from many random starts in one matrix product."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.batch import Problem
from farm.probes.probe import Direction, Vectors
from farm.probes.products import Numbers, Products, Weights

PairScores = Float[Tensor, "layer column side pair"]

ADAMW: dict[str, Any] = {
    "lr": 1e-3,
    "weight_decay": 0.01,
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
}
# The optimiser's class would import torch's compiler, which costs each worker seconds, and its
# checks would take as long as its arithmetic.
adamw: Any = partial(torch._fused_adamw_, amsgrad=False, maximize=False, **ADAMW)


class Loss(ABC):
    """A mean over pairs. Gradients are written out, as autograd would cost more than they do."""

    def __init__(self, layers: Sequence[Vectors]) -> None:  # noqa: B027
        """Keeps what it needs of the pairs beside their scores. All pos sides come first."""

    @abstractmethod
    def __call__(self, scores: PairScores, weights: Weights) -> Numbers: ...

    @abstractmethod
    def slopes(self, scores: PairScores, weights: Weights) -> tuple[PairScores, Tensor | None]:
        """Differentiates it by the scores. Also gives the multiple of `weights` in the gradient."""


class Objective:
    """Losses on the same pairs, each with a number of starts. All share each matrix product."""

    def __init__(self, layers: Sequence[Vectors], parts: Sequence[tuple[type[Loss], int]]) -> None:
        self.products = Products(layers)
        self._losses = [loss_class(layers) for loss_class, _ in parts]
        self._sizes = [starts for _, starts in parts]

    def __call__(self, weights: Weights) -> Numbers:
        parts = zip(self._losses, self._scores(weights), self._split(weights), strict=True)
        return torch.cat([loss(scores, own) for loss, scores, own in parts], dim=1)

    def gradient(self, weights: Weights) -> Weights:
        by_loss = self._split(weights)
        parts = zip(self._losses, self._scores(weights), by_loss, strict=True)
        slopes, multiples = zip(*[loss.slopes(s, own) for loss, s, own in parts], strict=True)
        gradient = self.products.gradient(torch.cat(slopes, dim=1).flatten(2))
        for part, own, multiple in zip(self._split(gradient), by_loss, multiples, strict=True):
            if multiple is not None:
                part.addcmul_(own, multiple)
        return gradient

    def _scores(self, weights: Weights) -> Sequence[PairScores]:
        return self._split(self.products.scores(weights).unflatten(2, (2, -1)))

    def _split(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.split_with_sizes(self._sizes, dim=1)


class Outcome(NamedTuple):
    direction: Direction
    seed: int
    steps: int
    loss: float


@dataclass(frozen=True, eq=False)
class Descent(Problem):
    """Full-batch AdamW. Its solution has each start's `Outcome` at each of `steps`, best first."""

    loss_class: type[Loss]
    starts: Float[Tensor, "start width"]
    steps: tuple[int, ...]

    @property
    def settings(self) -> Hashable:
        return self.loss_class, len(self.starts), self.steps

    @classmethod
    def solve(cls, layers: Sequence[Sequence[Self]]) -> list[list[list[Outcome]]]:
        parts = [(problem.loss_class, len(problem.starts)) for problem in layers[0]]
        objective = Objective([layer[0].vectors for layer in layers], parts)
        starts = torch.stack([torch.cat([p.starts for p in layer]) for layer in layers])
        stops = {step for problem in layers[0] for step in problem.steps}
        reached = _descend(objective, objective.products.padded(starts), stops)
        columns = [*pairwise(accumulate((count for _, count in parts), initial=0))]

        def outcomes(layer: int, problem: Self, first: int, end: int) -> list[Outcome]:
            found = (
                Outcome(weights[layer, column], column - first, steps, losses[layer][column])
                for steps, (weights, losses) in reached.items()
                for column in range(first, end)
                if steps in problem.steps
            )
            return sorted(found, key=lambda outcome: outcome.loss)

        return [
            [outcomes(number, problem, *own) for problem, own in zip(layer, columns, strict=True)]
            for number, layer in enumerate(layers)
        ]


def random_starts(count: int, width: int, seed: int) -> Float[Tensor, "start width"]:
    """Draws starting weights that are uniform on ±1/√width. They are the same for any device."""
    uniform = torch.rand(count, width, generator=torch.Generator().manual_seed(seed))
    scale: float = width**-0.5
    return (2 * uniform - 1) * scale


def _descend(
    objective: Objective, weights: Weights, stops: set[int]
) -> dict[int, tuple[Weights, list[list[float]]]]:
    """Gives the weights and losses at each stop. AdamW treats every weight apart."""
    moments, reached = [[torch.zeros_like(weights)] for _ in range(2)], {}
    counter = weights.new_zeros(())
    for done, stop in pairwise([0, *sorted(stops)]):
        with torch.inference_mode():
            for _ in range(done, stop):
                adamw([weights], [objective.gradient(weights)], *moments, [], [counter.add_(1)])
        found = weights[..., : objective.products.width].clone()
        reached[stop] = found, objective(weights).tolist()
    return reached
