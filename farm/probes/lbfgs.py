"""L-BFGS for a penalised loss on contrast pairs, from many starts in one matrix product."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from farm.probes.batch import Problem
from farm.probes.descent import Loss
from farm.probes.products import Numbers, Products, Scores, Weights, dot

MOST_STEPS, MOST_TRIES, HISTORY = 1000, 30, 30
# It stops as SciPy's does: at a small gradient, or after a step that gains next to nothing.
LEAST_GRADIENT, LEAST_GAIN = 1e-5, 2.2e-9
SUFFICIENT_DECREASE, SUFFICIENT_FLATTENING = 1e-4, 0.9

Starts = Float[Tensor, "start width+1"]


@dataclass(frozen=True, eq=False)
class QuasiNewton(Problem):
    """Minimises a loss of the scores alone, plus `penalty` times |w|². The last weight is a bias.

    Its solution is the weights that each start reaches, and their losses without the penalty.
    """

    loss_class: type[Loss]
    starts: Starts
    penalty: float

    @property
    def settings(self) -> Hashable:
        return self.loss_class, len(self.starts), self.penalty

    @classmethod
    def solve(
        cls, layers: Sequence[Sequence[Self]]
    ) -> list[tuple[tuple[Starts, list[float]], ...]]:
        vectors, solutions = [layer[0].vectors for layer in layers], []
        products = Products(vectors, with_bias=True)
        for alike in zip(*layers, strict=True):
            starts = products.padded(torch.stack([problem.starts for problem in alike]))
            search = _Search(products, alike[0].loss_class(vectors), alike[0].penalty, starts)
            weights, losses = search.run()
            solutions.append(zip(weights[..., : products.width + 1], losses.tolist(), strict=True))
        return [*zip(*solutions, strict=True)]


class _Search:
    """Each column stops by its own test, so it does not depend on the others."""

    def __init__(self, products: Products, loss: Loss, penalty: float, starts: Weights) -> None:
        self._products, self._loss, self._penalty = products, loss, penalty
        self._weights, self._scores = starts, products.scores(starts).double()

    def run(self) -> tuple[Weights, Numbers]:
        losses, slopes = self._measure(self._scores)
        gradient = self._gradient(slopes)
        inverse, gain = _InverseHessian(gradient), torch.ones_like(losses)
        for _ in range(MOST_STEPS):
            is_moving = (gain > LEAST_GAIN) & (gradient.abs().amax(dim=2) > LEAST_GRADIENT)
            if not is_moving.any():
                break
            step = -inverse(gradient)
            moved, losses, slopes, gain = self._move(step, dot(gradient, step), losses, is_moving)
            gradient, before = self._gradient(slopes), gradient
            inverse.add(moved, gradient - before)
        return self._weights, losses

    def _move(
        self, step: Weights, slope: Numbers, losses: Numbers, is_open: Bool[Tensor, "layer column"]
    ) -> tuple[Weights, Numbers, Scores, Numbers]:
        """Bisects for the weak Wolfe conditions. Scores are linear, so no try reads the rows."""
        change = self._products.scores(step).double()
        linear, quadratic = (self._penalty * dot(v, step).double() for v in (self._weights, step))
        length, low = is_open.double(), torch.zeros_like(losses)
        high = torch.full_like(losses, torch.inf)
        for tries in range(MOST_TRIES + 1):
            scores = self._scores.addcmul(length[..., None], change)
            reached, slopes = self._measure(scores)
            rise = reached - losses + length * (2 * linear + length * quadratic)
            is_long = ~(rise <= SUFFICIENT_DECREASE * length * slope)
            new_slope = dot(slopes, change) + 2 * (linear + length * quadratic)
            is_open = is_open & (is_long | (new_slope < SUFFICIENT_FLATTENING * slope))
            if tries == MOST_TRIES or not is_open.any():
                break
            low, high = low.where(is_long, length), length.where(is_long, high)
            tried = low if tries == MOST_TRIES - 1 else torch.minimum((low + high) / 2, 4 * length)
            length = tried.where(is_open, length)
        moved = length.to(step.dtype)[..., None] * step
        self._weights, self._scores = self._weights + moved, scores
        return moved, reached, slopes, -rise

    def _measure(self, scores: Scores) -> tuple[Numbers, Scores]:
        by_side = scores.unflatten(2, (2, -1))
        slopes, _ = self._loss.slopes(by_side, self._weights)
        return self._loss(by_side, self._weights), slopes.flatten(2)

    def _gradient(self, slopes: Scores) -> Weights:
        return self._products.gradient(slopes).add_(self._weights, alpha=2 * self._penalty)


class _InverseHessian:
    """The two-loop recursion, as two triangular solves (Byrd, Nocedal and Schnabel, 1994)."""

    def __init__(self, gradient: Weights) -> None:
        layers, columns, width = gradient.shape
        self._moves, self._changes = gradient.new_zeros(2, layers, columns, HISTORY, width)
        self._oldest = 0
        # Each move times each later change of gradient, by age. An empty place has a 1 alone.
        self._overlaps = gradient.new_ones(layers, columns, HISTORY).double().diag_embed()
        self._scale = 1 / gradient.norm(dim=2).clamp_min(LEAST_GRADIENT)

    def __call__(self, gradient: Weights) -> Weights:
        overlaps = self._overlaps
        first = solve_triangular(overlaps, self._along(self._moves, gradient), upper=True)
        scaled = self._scale[..., None] * (gradient - self._mix(self._changes, first))
        left = overlaps.diagonal(0, 2, 3)[..., None] * first - self._along(self._changes, scaled)
        return self._mix(self._moves, solve_triangular(overlaps.mT, left, upper=False)).add(scaled)

    def add(self, move: Weights, change: Weights) -> None:
        curvature = dot(move, change)
        is_kept = curvature > 0
        move, change = move * is_kept[..., None], change * is_kept[..., None]
        self._moves[:, :, self._oldest], self._changes[:, :, self._oldest] = move, change
        self._oldest = (self._oldest + 1) % HISTORY
        self._overlaps = pad(self._overlaps[..., 1:, 1:], (0, 1, 0, 1))
        self._overlaps[..., -1:] = self._along(self._moves, change)
        self._overlaps[..., -1, -1] = curvature.where(is_kept, 1)
        self._scale = (curvature / dot(change, change)).where(is_kept, self._scale)

    def _along(self, history: Tensor, vector: Weights) -> Float[Tensor, "layer column age 1"]:
        return (vector[:, :, None] @ history.mT).mT.roll(-self._oldest, dims=2).double()

    def _mix(self, history: Tensor, by_age: Float[Tensor, "layer column age 1"]) -> Weights:
        return (by_age.roll(self._oldest, dims=2).to(history.dtype).mT @ history)[:, :, 0]
