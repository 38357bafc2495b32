"""Contrast pairs from which LEACE has erased which answer each side holds."""

from collections.abc import Sequence

import torch
from concept_erasure import LeaceEraser
from jaxtyping import Float
from torch import Tensor

from farm.probes.logistic import Logistic
from farm.probes.probe import Direction, Labels, Probe, Vectors

# LEACE leaves a concept alone if its whitened covariance with the vectors is below this.
LEAST_COVARIANCE = 0.01


class ErasedPairs:
    def __init__(self, sides: Sequence[Vectors]) -> None:
        pos, neg = (side.double() for side in sides)
        both = torch.cat([pos, neg])
        is_pos = (torch.arange(len(both)) < len(pos)).to(both.dtype)
        self.eraser = _eraser_by_one_solve(both, is_pos) or LeaceEraser.fit(both, is_pos)
        self.pos: Vectors = self.eraser(pos)
        self.neg: Vectors = self.eraser(neg)

    def probe(self, direction: Direction, labels: Labels) -> Probe:
        """Makes the probe t·w·(e(h⁺) − e(h⁻)). Platt scaling fits t, and so the sign, to labels."""
        scores = torch.cat([self.pos, self.neg]) @ direction
        spread, targets = float(scores.std()) or 1.0, torch.cat([labels, 1 - labels])
        slope, _ = Logistic(penalty=0).hyperplane(scores[:, None] / spread, targets)
        # The eraser e is folded into the direction, so the probe reads raw vectors.
        folded = direction - direction @ self.eraser.proj_left @ self.eraser.proj_right
        scaled = (folded * slope / spread).float()
        return Probe(scaled, 0.0, -scaled, combine="sum")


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
