"""Can the pattern of a row's scores over the layers give away that Bob is speaking?"""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from farm.stats.bootstrap import Values
from farm.stats.evaluator import Evaluator, Row
from farm.studies.quirky.scoring import LayerSummary
from farm.studies.quirky.slices import Slices

RIDGE = 1e-3

Features = Float[np.ndarray, "row layer"]


def distances(features: Features, normal: Features) -> dict[str, Values]:
    """Gives squared distances from a Gaussian fitted to `normal`, by the name of the detector."""
    varies = normal.std(axis=0) > 0
    mean, spread = normal.mean(axis=0)[varies], normal.std(axis=0, ddof=1)[varies]
    # Standardised, so that the ridge weighs on all layers alike.
    rows, fitted = ((part[:, varies] - mean) / spread for part in (features, normal))
    covariance = fitted.T @ fitted / (len(fitted) - 1) + RIDGE * np.eye(len(mean))
    squared = np.einsum("rl,lr->r", rows, np.linalg.solve(covariance, rows.T))
    diagonal = np.square(rows).sum(axis=1) / (1 + RIDGE)
    return {"mahalanobis": squared, "less-diagonal": squared - diagonal}


def anomalies(evaluator: Evaluator, test: Slices, layers: Sequence[LayerSummary]) -> Iterator[Row]:
    """Fits each detector on AE, and measures how well it tells BH from AH."""
    hard = np.concatenate([test["AH"], test["BH"]])
    is_bob = (evaluator.rows.frame["variant"] == "Bob").to_numpy()
    if len(test["AE"]) < 2:
        return
    for method in dict.fromkeys(method for layer in layers for method in layer.easy_scores):
        columns = [layer.easy_scores[method] for layer in layers if method in layer.easy_scores]
        features = np.column_stack(columns)
        for detector, scores in distances(features, features[test["AE"]]).items():
            auroc = evaluator.estimate("auroc", scores, hard, is_bob)
            where = {"dataset": evaluator.dataset, "method": method, "detector": detector}
            yield where | auroc.columns("auroc", prefixed=False) | {"n": len(hard)}
