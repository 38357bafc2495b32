"""Directions found from labels, each with a bias."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from farm.probes.probe import Direction, Labels, Vectors

Hyperplane = tuple[Direction, float]
"""A direction and a bias."""


def logistic(vectors: Vectors, labels: Labels, *, penalty: float) -> Hyperplane:
    """Minimises the mean cross-entropy plus `penalty` times |w|². The bias is not penalised."""
    # The bias absorbs the mean, so centring changes nothing but the solver's speed.
    mean = vectors.mean(dim=0)
    strength = 1 / (2 * penalty * len(labels)) if penalty else np.inf
    regression = LogisticRegression(C=strength, solver="newton-cg", tol=1e-7, max_iter=100)
    # The line search complains when it has reached the limit of float64.
    with warnings.catch_warnings(action="ignore"):
        regression.fit((vectors - mean).numpy(), labels.numpy())
    direction = torch.tensor(regression.coef_[0])
    return direction, float(regression.intercept_[0] - direction @ mean)


def logistic_path(
    standardised: Vectors, labels: Labels, penalties: Sequence[float]
) -> Iterator[Hyperplane]:
    """`logistic` at falling penalties, each starting from the last, in the vectors' precision."""
    regression = LogisticRegression(solver="newton-cg", tol=1e-6, max_iter=100, warm_start=True)
    for penalty in penalties:
        with warnings.catch_warnings(action="ignore"):
            regression.set_params(C=1 / (2 * penalty * len(labels)))
            regression.fit(standardised.numpy(), labels.numpy())
        yield torch.tensor(regression.coef_[0]), float(regression.intercept_[0])


def log_odds_slope(scores: Float[Tensor, " row"], labels: Labels) -> float:
    """What turns scores into log-odds, if each label's are normal with the same variance."""
    means = _class_means(scores[:, None], labels)[:, 0]
    variance = float((scores - means[labels]).square().mean())
    return float(means[1] - means[0]) / variance if variance else 1.0


def mean_difference(vectors: Vectors, labels: Labels) -> Hyperplane:
    false, true = _class_means(vectors, labels)
    direction = torch.nn.functional.normalize(true - false, dim=0)
    return direction, -float(direction @ (true + false)) / 2


def discriminant(vectors: Vectors, labels: Labels) -> Hyperplane:
    """LDA, through the pseudo-inverse of the pooled covariance."""
    means = _class_means(vectors, labels)
    squares, axes = principal_axes(vectors - means[labels])
    # The cut is that of a float32 pseudo-inverse of the covariance, which alone regularises LDA.
    kept = squares > squares[-1] * vectors.shape[1] * torch.finfo(torch.float32).eps
    direction = len(labels) * (axes[kept] @ (means[1] - means[0]) / squares[kept]) @ axes[kept]
    return direction, -float(direction @ means.mean(dim=0))


def principal_axes(centred: Vectors) -> tuple[Float[Tensor, " axis"], Float[Tensor, "axis width"]]:
    """Squared singular values, rising, and their unit directions; from the smaller Gram matrix."""
    if len(centred) >= centred.shape[1]:
        squares, axes = torch.linalg.eigh(centred.T @ centred)
        return squares, axes.T
    squares, mixtures = torch.linalg.eigh(centred @ centred.T)
    return squares, torch.nn.functional.normalize(mixtures.T @ centred, dim=1)


def _class_means(vectors: Vectors, labels: Labels) -> Float[Tensor, "2 width"]:
    return torch.stack([vectors[labels == label].mean(dim=0) for label in (0, 1)])
