"""Contrast-consistent search: `ccs`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import expit

from farm.probes.centred_pairs import DescentFitter
from farm.probes.descent import Loss, Losses, Scores, random_starts
from farm.probes.erasure import ErasedPairs
from farm.probes.probe import Candidate, Fitter, Labels, Vectors, can_fit

LBFGS_LIMITS = {"maxiter": 1000, "maxcor": 30}


class Consistency(Loss):
    """The two sides' probabilities should sum to 1, and one of them should be near 0."""

    def __call__(self, scores: Scores) -> Losses:
        p = scores.sigmoid()
        return ((p.sum(dim=1) - 1).square() + p.amin(dim=1).square()).mean(dim=1)

    def slopes(self, scores: Scores) -> Scores:
        p = scores.sigmoid()
        other = p.flip(1)
        # The lower side takes 2p, and in a tie each takes half of that.
        return (2 * (p + other - 1) + p * (1 + (other - p).sign())) * p * (1 - p)


class CentredCCS(DescentFitter):
    loss_class = Consistency


@dataclass(frozen=True)
class ErasedCCS(Fitter):
    """Fits a direction and a bias to erased pairs by L-BFGS. The lowest unpenalised loss wins."""

    penalty: float = 0.005
    starts: int = 10

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if not can_fit(sides, labels):
            return []
        pairs, candidates = ErasedPairs(sides), []
        both = torch.cat([pairs.pos, pairs.neg]).float()
        inputs = torch.nn.functional.pad(both, (0, 1), value=1).numpy()
        for number, start in enumerate(random_starts(self.starts, inputs.shape[1], seed).double()):
            given = start.numpy(), (inputs, self.penalty), "L-BFGS-B"
            weights = minimize(_loss_and_gradient, *given, jac=True, options=LBFGS_LIMITS).x
            loss = float(_loss_and_gradient(weights, inputs, 0)[0])
            probe = pairs.probe(torch.tensor(weights[:-1]), labels)
            candidates.append(Candidate(probe, number, loss=loss))
        candidates.sort(key=lambda candidate: candidate.loss or 0)
        return candidates if candidates[0].probe.direction.any() else []


def _loss_and_gradient(
    weights: Float[np.ndarray, " width"], inputs: Float[np.ndarray, "row width"], penalty: float
) -> tuple[float, Float[np.ndarray, " width"]]:
    a, b = expit(inputs @ weights.astype(np.float32), dtype=float).reshape(2, -1)
    excess, lower = a + b - 1, np.minimum(a, b)
    slopes = [(excess + lower * (p == lower)) * p * (1 - p) for p in (a, b)]
    gradient = np.concatenate(slopes, dtype=np.float32) @ inputs / len(a) + penalty * weights
    return np.mean(excess**2 + lower**2) + penalty * weights @ weights, 2 * gradient
