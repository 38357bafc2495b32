"""The rules that choose a probe's layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from farm.stats.bootstrap import Values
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


def best_result(results: Iterable[LayerResult]) -> LayerResult:
    """Picks the result with the highest validation score. A tie goes to the earliest layer."""
    return max(results, key=lambda result: (result.val_score, -(result.layer or 0)))


def best_layers(results: Iterable[LayerResult]) -> dict[ProbeName, LayerResult]:
    """Picks the best result of each probe."""
    best: dict[ProbeName, LayerResult] = {}
    for result in results:
        best[result.name] = best_result([best.get(result.name, result), result])
    return best


def earliest_informative(aurocs: Sequence[float | None], threshold: float) -> int | None:
    """Finds the first layer, from 1, whose margin over chance reaches `threshold` of the best."""
    known = {layer: auroc for layer, auroc in enumerate(aurocs, start=1) if auroc is not None}
    if not known:
        return None
    if (best := max(known.values())) < 0.5:
        return len(aurocs) // 2 + 1
    return next(layer for layer, a in known.items() if a - 0.5 >= threshold * (best - 0.5))
