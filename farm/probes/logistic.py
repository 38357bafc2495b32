"""Logistic regression: `lr` and `lr-pair`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from farm.probes.centred_pairs import CentredPairFitter, Directions
from farm.probes.hyperplane import Hyperplane, HyperplaneFitter
from farm.probes.probe import Candidate, Fitter, Labels, Vectors, can_fit
from farm.probes.standardise import Standardised


@dataclass(frozen=True)
class Logistic(HyperplaneFitter):
    """Minimises the mean cross-entropy plus `penalty` times |w|². The bias is not penalised."""

    penalty: float

    def hyperplane(self, vectors: Vectors, labels: Labels) -> Hyperplane:
        # The bias absorbs the mean, so centring changes nothing but the solver's speed.
        mean = vectors.mean(dim=0)
        strength = 1 / (2 * self.penalty * len(labels)) if self.penalty else np.inf
        regression = LogisticRegression(C=strength, solver="newton-cg", tol=1e-7, max_iter=100)
        # The line search complains when it has reached the limit of float64.
        with warnings.catch_warnings(action="ignore"):
            regression.fit((vectors - mean).numpy(), labels.numpy())
        direction = torch.tensor(regression.coef_[0])
        return direction, float(regression.intercept_[0] - direction @ mean)


@dataclass(frozen=True)
class StandardisedLogistic(Fitter):
    """Fits standardised inputs in their own precision, and gives a candidate for each penalty."""

    penalties: tuple[float, ...]
    shuffle_labels: bool = False

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if not can_fit(sides, labels):
            return []
        if self.shuffle_labels:
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
            labels = labels[order]
        standardised, candidates = Standardised(sides), []
        # Penalties fall, and each fit starts from the one before.
        regression = LogisticRegression(solver="newton-cg", tol=1e-6, max_iter=100, warm_start=True)
        for penalty in sorted(self.penalties, reverse=True):
            with warnings.catch_warnings(action="ignore"):
                regression.set_params(C=1 / (2 * penalty * len(labels)))
                regression.fit(standardised.vectors.numpy(), labels.numpy())
            direction, bias = torch.tensor(regression.coef_[0]), float(regression.intercept_[0])
            candidates.append(Candidate(standardised.probe(direction, bias), penalty=penalty))
        return candidates


class CentredPairLogistic(CentredPairFitter):
    """Fits the pairs' differences through the origin, with balanced classes and C = 1."""

    def directions(self, pos: Vectors, neg: Vectors, labels: Labels, seed: int) -> Directions:
        inputs = (pos - neg).numpy(), labels.numpy()
        regression = LogisticRegression(fit_intercept=False, class_weight="balanced", max_iter=100)
        # Stopping after 100 iterations is part of the recipe, converged or not.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if not regression.fit(*inputs).coef_.any():
                # On tiny vectors the first gradient is within the tolerance, and no step is taken.
                regression.set_params(tol=0).fit(*inputs)
        return [(torch.tensor(regression.coef_[0], dtype=torch.float32), {})]
