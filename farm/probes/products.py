"""The two matrix products of a linear model, for some layers and a few sets of weights each."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.probe import Vectors
from farm.util.onednn import product

Weights = Float[Tensor, "layer column width"]
Scores = Float[Tensor, "layer column row"]
Numbers = Float[Tensor, "layer column"]

CACHE_LINE = 16
"""In float32 values."""


class Products:
    """Holds a copy of the vectors with channels of zeros added, which get no gradient."""

    def __init__(self, layers: Sequence[Vectors], *, with_bias: bool = False) -> None:
        """`with_bias` makes the first added channel 1."""
        self.rows, self.width = layers[0].shape
        # Rows that are an even number of cache lines apart compete for the same few cache sets.
        lines = -(-(self.width + with_bias) // CACHE_LINE) | 1
        self._vectors = layers[0].new_zeros(len(layers), self.rows, lines * CACHE_LINE)
        for padded, vectors in zip(self._vectors, layers, strict=True):
            padded[:, : self.width] = vectors
        self._vectors[..., self.width : self.width + with_bias] = 1

    def padded(self, weights: Weights) -> Weights:
        added = self._vectors.shape[2] - weights.shape[2]
        return torch.nn.functional.pad(weights.to(self._vectors), (0, added))

    def scores(self, weights: Weights) -> Scores:
        return product(self._vectors, weights.mT).mT.contiguous()

    def gradient(self, slopes: Scores) -> Weights:
        """Sums the rows, each times its slope."""
        return product(slopes.to(self._vectors.dtype), self._vectors)


def dot(first: Weights, second: Weights) -> Numbers:
    products: Tensor = torch.linalg.vecdot(first, second)
    return products
