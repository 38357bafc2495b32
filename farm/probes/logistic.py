"""Logistic regression: `lr` and `lr-pair`."""

import warnings
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.batch import BatchFitter, Steps, Training
from farm.probes.centred_pairs import CentredPairFitter, CentredPairs, Directions
from farm.probes.hyperplane import as_candidates
from farm.probes.newton import Regression
from farm.probes.probe import Candidate, Labels, can_fit
from farm.probes.standardise import Standardised

TYPICAL_PASSES = 300


@dataclass(frozen=True)
class Logistic(BatchFitter):
    """Minimises the mean cross-entropy plus `penalty` times |w|², in float64."""

    penalty: float

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        sides, labels = training.sides, training.labels
        if not can_fit(sides, labels):
            return []
        vectors = torch.cat(list(sides), dim=1).double()
        # The bias absorbs the mean, so centring changes nothing but the solver's speed.
        mean = vectors.mean(dim=0)
        ((direction, bias),) = yield [Regression(vectors.sub_(mean), labels, self.penalty)]
        return as_candidates((direction, bias - float(direction @ mean)), mean, len(sides))

    def gpu_work(self, rows: int, width: int) -> float:
        return 2 * TYPICAL_PASSES * rows * width


@dataclass(frozen=True)
class StandardisedLogistic(BatchFitter):
    """Fits standardised inputs in their own precision, and gives a candidate for each penalty."""

    penalties: tuple[float, ...]
    shuffle_labels: bool = False

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        if not can_fit(training.sides, labels := training.labels):
            return []
        if self.shuffle_labels:
            generator = torch.Generator().manual_seed(training.seed)
            labels = labels[torch.randperm(len(labels), generator=generator)]
        standardised = training.shared(Standardised.of)
        penalties = sorted(self.penalties, reverse=True)
        fitted = yield [Regression(standardised.vectors, labels, p) for p in penalties]
        return [
            Candidate(standardised.probe(*hyperplane), penalty=penalty)
            for hyperplane, penalty in zip(fitted, penalties, strict=True)
        ]

    def gpu_work(self, rows: int, width: int) -> float:
        return TYPICAL_PASSES * rows * width


def platt_scaling(
    scores: Float[Tensor, "direction row"], labels: Labels, penalty: float = 1e-3
) -> Steps[list[tuple[float, float]]]:
    """Gives the slope and bias that turn each direction's scores into log-odds."""
    spreads, means = [s or 1.0 for s in scores.std(dim=1).tolist()], scores.mean(dim=1).tolist()
    rows = zip(scores, means, spreads, strict=True)
    fitted = yield [Regression((s[:, None] - mean) / std, labels, penalty) for s, mean, std in rows]
    slopes = [float(slope) / spread for (slope, _), spread in zip(fitted, spreads, strict=True)]
    return [(s, bias - s * mean) for s, (_, bias), mean in zip(slopes, fitted, means, strict=True)]


class CentredPairLogistic(CentredPairFitter):
    """Fits the pairs' differences through the origin, with balanced classes and C = 1.

    The published recipe is scikit-learn's own solver with its early stop, so it needs a CPU.
    """

    def directions(self, pairs: CentredPairs) -> Steps[Directions]:
        # Here, as the import takes a second that no other method needs.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        yield from ()
        inputs = (pairs.pos - pairs.neg).numpy(), pairs.labels.numpy()
        regression = LogisticRegression(fit_intercept=False, class_weight="balanced", max_iter=100)
        # Stopping after 100 iterations is part of the recipe, converged or not.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if not regression.fit(*inputs).coef_.any():
                # On tiny vectors the first gradient is within the tolerance, and no step is taken.
                regression.set_params(tol=0).fit(*inputs)
        return [(torch.tensor(regression.coef_[0], dtype=torch.float32), {})]
