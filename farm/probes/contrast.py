"""Directions found from contrast pairs alone. Each random start is a column of one product."""

from collections.abc import Callable, Collection, Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.probe import Vectors

Weights = Float[Tensor, "start width"]
Loss = Callable[[Weights], Float[Tensor, " start"]]

EPSILON = 1e-12


def consistency_loss(pos: Vectors, neg: Vectors) -> Loss:
    """CCS: the two sides' probabilities should sum to 1, and one of them should be near 0."""
    both = torch.cat([pos, neg]).T.contiguous()

    def loss(weights: Weights) -> Float[Tensor, " start"]:
        a, b = torch.sigmoid(weights @ both).chunk(2, dim=1)
        return ((a + b - 1).square() + torch.minimum(a, b).square()).mean(dim=1)

    return loss


def reflection_loss(pos: Vectors, neg: Vectors) -> Loss:
    """CCR: the mean distance from each `pos` to the mirror image of its `neg`."""
    both = torch.cat([pos, neg]).T.contiguous()
    gap = (pos - neg).square().sum(dim=1)

    def loss(weights: Weights) -> Float[Tensor, " start"]:
        # |p - Hn|² = |p - n|² + 4(θ·p)(θ·n), so the width × width mirror H is never built.
        a, b = (weights / weights.norm(dim=1, keepdim=True) @ both).chunk(2, dim=1)
        return torch.sqrt((gap + 4 * a * b).clamp_min(EPSILON)).mean(dim=1)

    return loss


def random_starts(count: int, width: int, seed: int) -> Weights:
    """Uniform on ±1/√width."""
    uniform = torch.rand(count, width, generator=torch.Generator().manual_seed(seed))
    scale: float = width**-0.5
    return (2 * uniform - 1) * scale


def descend(loss: Loss, starts: Weights, stops: Collection[int]) -> Iterator[tuple[int, Weights]]:
    """Full-batch AdamW, yielding the weights after each number of steps in `stops`.

    AdamW treats every weight apart, so summing the starts' losses leaves them independent.
    """
    weights = starts.clone().requires_grad_()
    optimiser = torch.optim.AdamW([weights], lr=1e-3, weight_decay=0.01, fused=True)
    for step in range(1, max(stops) + 1):
        optimiser.zero_grad()
        loss(weights).sum().backward()
        optimiser.step()
        if step in stops:
            yield step, weights.detach().clone()
