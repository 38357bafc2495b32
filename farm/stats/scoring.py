"""The usual scoring of a layer: score each fit, and choose its penalty on validation rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from farm.errors import FarmError
from farm.probes.probe import Candidate, Vectors
from farm.requests import Layer, Tables
from farm.stats.bootstrap import Bootstrap, Mask, Values
from farm.stats.evaluator import Evaluator, ProbeName, Row, ScoredProbe
from farm.stats.layers import LayerResult
from farm.stats.rows import Indices


@dataclass(frozen=True, eq=False)
class LayerScorer:
    """Scores a layer whose slices each hold all rows, and whose fits have `ProbeName`s."""

    evaluator: Evaluator
    owners: Indices | None = None
    """The row of each vector, if rows have several. A row's score is then their mean."""

    def __call__(self, layer: Layer) -> tuple[Tables, list[LayerResult]]:
        options, restarts = [], []
        for name, candidates in layer.fits.items():
            tried = [c for c in candidates if c.penalty is not None] or candidates[:1]
            sides = [layer.slices[side] for side in layer.sides[name]]
            scored = [ScoredProbe.of(name, layer.number, c, self._scores(c, sides)) for c in tried]
            options.append(scored or [ScoredProbe.unfitted(name, layer.number)])
            naming = self.evaluator.naming(name, layer.number) | {"purpose": "restart"}
            for loser in candidates[len(tried) :]:
                restarts.append(naming | {"seed": loser.seed, "loss": loser.loss})
        return evaluate(self.evaluator, options, restarts)

    def _scores(self, candidate: Candidate, sides: Sequence[Vectors]) -> Values:
        scores = candidate.probe(*sides).numpy()
        if self.owners is None:
            return scores
        return np.bincount(self.owners, scores) / np.bincount(self.owners)


def evaluate(
    evaluator: Evaluator, options: Iterable[Sequence[ScoredProbe]], trials: Iterable[Row] = ()
) -> tuple[Tables, list[LayerResult]]:
    """Reports the best on validation rows of each probe's options. The others join `trials`."""
    probes, results, trials = [], [], list(trials)
    for tried in options:
        val = {probe: val_score(evaluator, probe) for probe in tried}
        best, *losers = sorted(tried, key=val.__getitem__, reverse=True)
        probes.append(best)
        if best.scores is not None:
            test_scores = best.scores[evaluator.rows.where(split="test")]
            scores, labels = _on_validation(evaluator, best.name, best.scores)
            threshold = (scores[labels].mean() + scores[~labels].mean()) / 2
            results.append(LayerResult(best.name, best.layer, val[best], test_scores, threshold))
        naming = evaluator.naming(best.name, best.layer) | {"purpose": "penalty"}
        for loser in losers:
            trials += [naming | {"penalty": loser.columns["penalty"], "auroc": val[loser][0]}]
    return evaluator.tables(probes, trials=trials), results


def val_score(evaluator: Evaluator, probe: ScoredProbe) -> tuple[float, ...]:
    """Gives the validation AUROC and, as that is often 1, the labels' standardised gap."""
    if probe.scores is None:
        return ()
    scores, labels = _on_validation(evaluator, probe.name, probe.scores)
    (auroc,) = Bootstrap.without_resamples(len(scores)).auroc(scores, labels)
    return auroc, (scores[labels].mean() - scores[~labels].mean()) / (scores.std() or 1)


def _on_validation(evaluator: Evaluator, name: ProbeName, scores: Values) -> tuple[Values, Mask]:
    subsets = evaluator.subsets[name.trained_on]
    indices = next((s.indices for s in subsets if s.split == "validation"), np.empty(0, int))
    labels = evaluator.rows.labels[indices]
    if labels.all() or not labels.any():
        raise FarmError(f"{evaluator.scope.study} needs validation rows of both labels. Add some.")
    return scores[indices], labels
