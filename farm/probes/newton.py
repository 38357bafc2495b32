"""Logistic regression by Newton's method with conjugate gradients, for many penalties at once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import logsigmoid

from farm.probes.batch import Problem
from farm.probes.probe import Direction, Labels
from farm.probes.products import Numbers, Products, Scores, Weights, dot

MOST_STEPS, MOST_INNER_STEPS, MOST_HALVINGS = 100, 200, 30
TOLERANCES = {torch.float32: 1e-6, torch.float64: 1e-7}
"""Of the largest entry of the gradient."""
SUFFICIENT_DECREASE = 1e-4

Flags = Bool[Tensor, "layer column"]


@dataclass(frozen=True, eq=False)
class Regression(Problem):
    """Minimises the mean cross-entropy plus `penalty` times |w|². The bias is not penalised.

    Its solution is a direction and a bias. The vectors should be centred, for speed.
    """

    labels: Labels
    penalty: float

    @property
    def settings(self) -> Hashable:
        return self.penalty

    @classmethod
    def solve(cls, layers: Sequence[Sequence[Self]]) -> list[list[tuple[Direction, float]]]:
        products = Products([layer[0].vectors for layer in layers], with_bias=True)
        doubled = [[2 * p.penalty for p in layer] for layer in layers]
        penalties = torch.tensor(doubled, dtype=torch.float64)
        ridge = products.padded(penalties[..., None].expand(-1, -1, products.width))
        signs = torch.stack([torch.stack([2 * p.labels - 1 for p in layer]) for layer in layers])
        weights = _minimise(products, signs.to(ridge.dtype), ridge)
        directions, biases = weights[..., : products.width], weights[..., products.width].tolist()
        return [[*zip(*layer, strict=True)] for layer in zip(directions, biases, strict=True)]


def _minimise(products: Products, signs: Scores, ridge: Weights) -> Weights:
    """Each column stops by its own test, so it does not depend on the others."""

    def hessian(curvatures: Scores, vector: Weights) -> Weights:
        return products.gradient(curvatures * products.scores(vector)).addcmul_(ridge, vector)

    weights, margins = torch.zeros_like(ridge), torch.zeros_like(signs)
    is_moving = torch.ones_like(ridge[..., 0], dtype=torch.bool)
    for _ in range(MOST_STEPS):
        wrong = (-margins).sigmoid()
        gradient = ridge * weights - products.gradient(signs * wrong) / products.rows
        is_moving = is_moving & (gradient.abs().amax(dim=2) > TOLERANCES[ridge.dtype])
        if not is_moving.any():
            break
        curvatures = wrong * margins.sigmoid() / products.rows
        step = _conjugate_gradients(partial(hessian, curvatures), gradient, is_moving)
        change = signs * products.scores(step)
        penalty_terms = dot(ridge * weights, step), dot(ridge * step, step) / 2
        length = _backtrack(margins, change, penalty_terms, dot(gradient, step), is_moving)
        weights.addcmul_(length[..., None], step)
        margins.addcmul_(length[..., None], change)
        is_moving = length > 0
    return weights


def _conjugate_gradients(
    hessian: Callable[[Weights], Weights], gradient: Weights, is_open: Flags
) -> Weights:
    """Finds Newton's step, and the more exactly the nearer the minimum is."""
    size = gradient.abs().sum(dim=2)
    enough = size * size.sqrt().clamp_max(0.5)
    step, residual, search = torch.zeros_like(gradient), -gradient, -gradient
    square = dot(residual, residual)
    for _ in range(MOST_INNER_STEPS):
        bent = hessian(search)
        curvature = dot(search, bent)
        is_open = is_open & (curvature > 0)
        length = (square / curvature).where(is_open, 0)[..., None]
        step.addcmul_(length, search)
        residual.addcmul_(length, bent, value=-1)
        is_open = is_open & (residual.abs().sum(dim=2) > enough)
        if not is_open.any():
            break
        square, before = dot(residual, residual), square
        search = residual.addcmul((square / before).where(is_open, 0)[..., None], search)
    return step


def _backtrack(
    margins: Scores,
    change: Scores,
    penalty_terms: tuple[Numbers, Numbers],
    slope: Numbers,
    is_moving: Flags,
) -> Numbers:
    """Halves each step until the loss falls. Gives 0 where rounding hides any gain."""
    length, (linear, quadratic) = is_moving.to(slope.dtype), penalty_terms
    # In float64, as the last steps gain less than float32 resolves.
    margins = margins.double()
    before = logsigmoid(margins)
    for _ in range(MOST_HALVINGS):
        after = logsigmoid(margins.addcmul(length[..., None], change))
        rise = (before - after).mean(dim=2) + length * (linear + length * quadratic)
        is_too_long = (length > 0) & ~(rise < SUFFICIENT_DECREASE * length * slope)
        if not is_too_long.any():
            return length
        length = length.where(~is_too_long, length / 2)
    return length.where(~is_too_long, 0)
