"""Directions found from contrast pairs, once LEACE has erased which answer each side holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from concept_erasure import LeaceEraser
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from farm.probes.linear import principal_axes
from farm.probes.probe import Direction, Vectors

# LEACE leaves a concept alone if its whitened covariance with the vectors is below this.
LEAST_COVARIANCE = 0.01


@dataclass(frozen=True, eq=False)
class ErasedPairs:
    pos: Vectors
    neg: Vectors
    eraser: LeaceEraser

    @classmethod
    def of(cls, pos: Vectors, neg: Vectors) -> Self:
        both = torch.cat([pos, neg])
        is_pos = (torch.arange(len(both)) < len(pos)).to(both.dtype)
        eraser = _eraser_by_one_solve(both, is_pos) or LeaceEraser.fit(both, is_pos)
        return cls(eraser(pos), eraser(neg), eraser)

    def fold(self, direction: Direction) -> Direction:
        """The direction that gives on h⁺ − h⁻ what `direction` gives on e(h⁺) − e(h⁻)."""
        folded: Direction = direction - direction @ self.eraser.proj_left @ self.eraser.proj_right
        return folded

    def principal_difference(self) -> Direction:
        """CRC: the top principal component of the pairs' differences."""
        gaps = self.pos - self.neg
        return principal_axes(gaps - gaps.mean(dim=0))[1][-1]

    def consistent(
        self, start: Float[Tensor, " width+1"], penalty: float
    ) -> tuple[Direction, float]:
        """CCS by L-BFGS from a direction and a bias: the direction, and its unpenalised loss."""
        both = self._with_ones

        def loss_and_gradient(weights: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
            a, b = expit(both @ weights.astype(np.float32), dtype=float).reshape(2, -1)
            excess, lower = a + b - 1, np.minimum(a, b)
            slopes = [(excess + lower * (p == lower)) * p * (1 - p) for p in (a, b)]
            gradient = np.concatenate(slopes, dtype=np.float32) @ both / len(a) + penalty * weights
            return np.mean(excess**2 + lower**2) + penalty * weights @ weights, 2 * gradient

        limits = {"maxiter": 1000, "maxcor": 30}
        found = minimize(
            loss_and_gradient,
            start.double().numpy(),
            (penalty,),
            "L-BFGS-B",
            jac=True,
            options=limits,
        ).x
        return torch.tensor(found[:-1], dtype=self.pos.dtype), float(loss_and_gradient(found, 0)[0])

    @cached_property
    def _with_ones(self) -> Float[np.ndarray, "row width+1"]:
        return torch.nn.functional.pad(
            torch.cat([self.pos, self.neg]).float(), (0, 1), value=1
        ).numpy()


def _eraser_by_one_solve(vectors: Vectors, concept: Float[Tensor, " row"]) -> LeaceEraser | None:
    """LEACE for a concept of one dimension, from the smaller Gram matrix. None if degenerate."""
    rows, width = vectors.shape
    mean = vectors.mean(dim=0)
    centred, target = vectors - mean, (concept - concept.mean())[:, None] / (rows - 1)
    covariance = centred.T @ target
    in_span = rows < width
    gram = (centred @ centred.T if in_span else centred.T @ centred) / rows
    # LEACE's shrinkage towards a sphere (Bodnar et al., 2014) needs only what both Grams share.
    trace = gram.trace()
    shrinkage = trace**2 / rows / (gram.square().sum() - trace**2 / width)
    gram.mul_(1 - shrinkage).diagonal().add_(shrinkage * trace / width)
    factor, is_singular = torch.linalg.cholesky_ex(gram)
    solved = torch.cholesky_solve(target if in_span else covariance, factor)
    dual = solved.T @ centred if in_span else solved.T
    strength = float(dual @ covariance)
    if is_singular or not strength > LEAST_COVARIANCE**2:
        return None
    return LeaceEraser(covariance / strength, dual, mean)
