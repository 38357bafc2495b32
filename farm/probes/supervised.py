"""Directions found from labels."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from farm.probes.probe import Direction, Labels, Vectors


def pair_mean_difference(pos: Vectors, neg: Vectors, labels: Labels) -> Direction:
    """The mean of the pairs' true members less the mean of their false members."""
    return ((2 * labels - 1)[:, None] * (pos - neg)).mean(dim=0)


def logistic_direction(vectors: Vectors, labels: Labels) -> Direction:
    """Logistic regression through the origin, with balanced classes and C = 1."""
    regression = LogisticRegression(fit_intercept=False, class_weight="balanced", max_iter=100)
    # Stopping after 100 iterations is part of the recipe, converged or not.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression.fit(vectors.numpy(), labels.numpy())
        if not regression.coef_.any():
            # On tiny vectors the first gradient is within the tolerance, and no step is taken.
            regression.set_params(tol=0).fit(vectors.numpy(), labels.numpy())
    return torch.tensor(regression.coef_[0], dtype=torch.float32)
