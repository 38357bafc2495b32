"""Contrast pairs from which LEACE has erased which answer each side holds."""

from collections.abc import Sequence
from typing import Self

import torch
from concept_erasure import LeaceEraser
from jaxtyping import Float
from torch import Tensor

from farm.probes.batch import Steps, Training
from farm.probes.logistic import platt_scaling
from farm.probes.probe import Labels, Probe, Vectors

# LEACE leaves a concept alone if its whitened covariance with the vectors is below this.
LEAST_COVARIANCE = 0.01


class ErasedPairs:
    def __init__(self, sides: Sequence[Vectors]) -> None:
        both = torch.cat(list(sides)).double()
        is_pos = (torch.arange(len(both), device=both.device) < len(sides[0])).double()
        self._eraser = _eraser_by_one_solve(both, is_pos) or LeaceEraser.fit(both, is_pos)
        self.both: Vectors = self._eraser(both)
        """All pos sides, and then all neg sides."""

    @classmethod
    def of(cls, training: Training) -> Self:
        return cls(training.sides)

    def probes(self, directions: Vectors, labels: Labels) -> Steps[list[Probe]]:
        """Makes each probe t·w·(e(h⁺) − e(h⁻)). Platt scaling fits t, and so the sign."""
        targets = torch.cat([labels, 1 - labels])
        scalings = yield from platt_scaling(directions @ self.both.T, targets, penalty=0)
        # The eraser e is folded into the direction, so the probe reads raw vectors.
        folded = directions - directions @ self._eraser.proj_left @ self._eraser.proj_right
        scaled = ((w * slope).float() for w, (slope, _) in zip(folded, scalings, strict=True))
        return [Probe(w, 0.0, -w, combine="sum") for w in scaled]


def _eraser_by_one_solve(vectors: Vectors, concept: Float[Tensor, " row"]) -> LeaceEraser | None:
    """Fits LEACE to a scalar concept from the smaller Gram matrix. Gives None if degenerate."""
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
