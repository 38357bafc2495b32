"""The rules that choose a probe's layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from farm.stats.bootstrap import Draws, Values
from farm.stats.evaluator import ProbeName


@dataclass(frozen=True, eq=False)
class LayerResult:
    """What the driver keeps of a probe at one layer."""

    name: ProbeName
    layer: int | None
    val_score: tuple[float, ...]
    """On validation rows. Higher is better, and later entries break ties."""
    test_scores: Values | None = None
    threshold: float = 0.0
    """Midway between the two labels' mean scores on validation rows."""
    token_scores: Mapping[int, tuple[float, Values]] = field(default_factory=dict)
    """If it reads every token: the score, and those of the tokens, of its worst test errors."""


def best_result(results: Iterable[LayerResult]) -> LayerResult:
    """Picks the result with the highest validation score. A tie goes to the earliest layer."""
    return max(results, key=lambda result: (result.val_score, -(result.layer or 0)))


def best_layers(results: Iterable[LayerResult]) -> dict[ProbeName, LayerResult]:
    """Picks the best result of each probe."""
    best: dict[ProbeName, LayerResult] = {}
    for result in results:
        best[result.name] = best_result([best.get(result.name, result), result])
    return best


def earliest_informative(aurocs: Float[np.ndarray, "layer draw"], threshold: float) -> Draws:
    """Finds the first layer, from 1, whose margin over chance reaches `threshold` of the best.

    It does so in each draw, and gives NaN for a draw in which no layer has an AUROC.
    """
    margins = aurocs - 0.5
    best = np.fmax.reduce(margins, axis=0)
    first = (margins >= threshold * best).argmax(axis=0) + 1
    return np.select([best >= 0, best < 0], [first, len(aurocs) // 2 + 1], np.nan)
