"""Can the pattern of a row's scores over the layers give away that Bob is speaking?"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from farm.stats.bootstrap import Values
from farm.studies.quirky.scoring import LayerSummary
from farm.studies.quirky.tables import Context, Tabulator

RIDGE = 1e-3

Features = Float[np.ndarray, "row layer"]


def distances(features: Features, normal: Features) -> dict[str, Values]:
    """Squared distances from a Gaussian fitted to `normal`, by the name of the detector."""
    varies = normal.std(axis=0) > 0
    mean, spread = normal.mean(axis=0)[varies], normal.std(axis=0, ddof=1)[varies]
    # Standardised, so that the ridge weighs on all layers alike.
    rows, fitted = ((each[:, varies] - mean) / spread for each in (features, normal))
    covariance = fitted.T @ fitted / (len(fitted) - 1) + RIDGE * np.eye(len(mean))
    squared = np.einsum("rl,lr->r", rows, np.linalg.solve(covariance, rows.T))
    diagonal = np.square(rows).sum(axis=1) / (1 + RIDGE)
    return {"mahalanobis": squared, "less-diagonal": squared - diagonal}


def anomalies(context: Context, layers: Sequence[LayerSummary]) -> Iterator[dict[str, Any]]:
    """Fitted on AE, and judged by how well it tells BH from AH."""
    test, tabulator = context.test, Tabulator(context)
    hard = np.concatenate([test.slices["AH"], test.slices["BH"]])
    is_bob = np.array(test.characters) == "Bob"
    if len(test.slices["AE"]) < 2:
        return
    for method in dict.fromkeys(method for layer in layers for method in layer.easy_scores):
        columns = [layer.easy_scores[method] for layer in layers if method in layer.easy_scores]
        features = np.column_stack(columns)
        for detector, scores in distances(features, features[test.slices["AE"]]).items():
            found = tabulator.auroc(scores, is_bob, hard)
            yield {
                **{"dataset": context.dataset, "method": method, "detector": detector},
                **{"auroc": found.value, "low": found.low, "high": found.high, "n": len(hard)},
            }
