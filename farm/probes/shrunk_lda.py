"""Linear discriminant analysis with Ledoit-Wolf shrinkage: `lda` on users' data."""

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.hyperplane import Hyperplane, HyperplaneFitter, class_means, gram_work
from farm.probes.probe import Labels, Vectors

MIN_SHRINKAGE = 1e-6
"""Keeps the covariance invertible where the estimate is 0, as with two rows of each label."""


class ShrunkLDA(HyperplaneFitter):
    """Shrinks the pooled covariance of standardised channels towards the identity."""

    def hyperplane(self, vectors: Vectors, labels: Labels) -> Hyperplane:
        means = class_means(vectors, labels)
        residuals = vectors - means[labels]
        # A channel that varies only by rounding is left out, unless it parts the labels.
        rounding, gap = 1e-6 * means.abs().amax(dim=0), means[1] - means[0]
        spread = residuals.std(dim=0, correction=0)
        kept, direction = spread.maximum(gap.abs()) > rounding, torch.zeros_like(gap)
        if kept.any():
            gain = 1 / spread.maximum(rounding)[kept]
            direction[kept] = gain * _solve_shrunk(residuals[:, kept].mul_(gain), gain * gap[kept])
        return direction, -float(direction @ means.mean(dim=0))

    def gpu_work(self, rows: int, width: int) -> float:
        return gram_work(rows, width)


def _solve_shrunk(residuals: Vectors, gap: Float[Tensor, " width"]) -> Float[Tensor, " width"]:
    """Divides `gap` by the Ledoit-Wolf covariance, working with the smaller Gram matrix."""
    rows, width = residuals.shape
    gram = (residuals.T @ residuals if rows >= width else residuals @ residuals.T).div_(rows)
    variance, squares = float(gram.trace()) / width, float(torch.linalg.norm(gram)) ** 2
    if not variance:
        return gap
    noise = (float(residuals.square().sum(dim=1).square().mean()) - squares) / rows
    distance = squares - width * variance**2
    shrinkage = max(noise / distance, MIN_SHRINKAGE) if noise < distance else 1.0
    ridge = shrinkage * variance
    gram.mul_(1 - shrinkage).diagonal().add_(ridge)
    factor = torch.linalg.cholesky(gram)
    if rows >= width:
        return torch.cholesky_solve(gap[:, None], factor)[:, 0]
    # The Woodbury identity.
    mixture = torch.cholesky_solve(residuals @ gap[:, None], factor)[:, 0]
    return (gap - (1 - shrinkage) / rows * mixture @ residuals) / ridge
