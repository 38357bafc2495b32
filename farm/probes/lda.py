"""Linear discriminant analysis: `lda`."""

import torch

from farm.probes.hyperplane import (
    Hyperplane,
    HyperplaneFitter,
    class_means,
    gram_work,
    principal_axes,
)
from farm.probes.probe import Labels, Vectors


class LDA(HyperplaneFitter):
    """Solves with the pseudo-inverse of the pooled covariance."""

    may_point_backwards = True

    def hyperplane(self, vectors: Vectors, labels: Labels) -> Hyperplane:
        means = class_means(vectors, labels)
        squares, axes = principal_axes(vectors - means[labels])
        # This is the cut of a float32 pseudo-inverse of the covariance, and the only regulariser.
        kept = squares > squares[-1] * vectors.shape[1] * torch.finfo(torch.float32).eps
        gap = axes[kept] @ (means[1] - means[0])
        direction = len(labels) * (gap / squares[kept]) @ axes[kept]
        return direction, -float(direction @ means.mean(dim=0))

    def gpu_work(self, rows: int, width: int) -> float:
        return gram_work(rows, width)
