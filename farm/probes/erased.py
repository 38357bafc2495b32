"""Directions found from contrast pairs, once LEACE has erased which answer each side holds."""

from dataclasses import dataclass
from typing import Self

import torch
from concept_erasure import LeaceEraser, LeaceFitter
from jaxtyping import Float
from torch import Tensor

from farm.probes.linear import principal_axes
from farm.probes.probe import Direction, Vectors


@dataclass(frozen=True, eq=False)
class ErasedPairs:
    pos: Vectors
    neg: Vectors
    eraser: LeaceEraser

    @classmethod
    def of(cls, pos: Vectors, neg: Vectors) -> Self:
        is_pos = torch.arange(2 * len(pos)) < len(pos)
        fitter = LeaceFitter.fit(torch.cat([pos, neg]), is_pos.to(pos.dtype))
        # With a concept of one dimension, one solve takes the place of LEACE's eigendecomposition.
        factor, is_singular = torch.linalg.cholesky_ex(fitter.sigma_xx)
        dual = torch.cholesky_solve(fitter.sigma_xz, factor).T
        strength = float(dual @ fitter.sigma_xz)
        if is_singular or not strength > fitter.svd_tol**2:
            eraser = fitter.eraser
        else:
            eraser = LeaceEraser(fitter.sigma_xz / strength, dual, fitter.mean_x)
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
        both = torch.cat([self.pos, self.neg]).float()
        weights = start.clone().requires_grad_()
        optimiser = torch.optim.LBFGS([weights], max_iter=1000, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            a, b = torch.sigmoid(both @ weights[:-1] + weights[-1]).chunk(2)
            return ((a + b - 1).square() + torch.minimum(a, b).square()).mean()

        def penalised() -> Tensor:
            optimiser.zero_grad()
            total = loss() + penalty * weights.square().sum()
            total.backward()
            return total.detach()

        optimiser.step(penalised)
        return weights.detach()[:-1].to(self.pos.dtype), float(loss().detach())
