"""The usual scoring of a layer: score each fit, and choose among its options on validation rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from farm.errors import FarmError
from farm.probes.probe import Candidate, Probe, RowProbe
from farm.probes.sequences import Sequences
from farm.requests import Layer, Tables
from farm.stats.bootstrap import Bootstrap, Mask, Values
from farm.stats.evaluator import Evaluator, ProbeName, Row, ScoredProbe
from farm.stats.layers import LayerResult

ERRORS_OF_EACH_LABEL = 4


@dataclass(frozen=True, eq=False)
class LayerScorer:
    """Scores a layer whose slices each hold all rows, and whose fits have `ProbeName`s."""

    evaluator: Evaluator

    def __call__(self, layer: Layer) -> tuple[Tables, list[LayerResult]]:
        tried = {name: _options(candidates) for name, candidates in layer.fits.items()}
        scores, options, restarts = _scores(layer, tried), [], []
        for name, candidates in layer.fits.items():
            scored = [self._calibrated(name, layer.number, c, scores[c]) for c in tried[name]]
            options.append(scored or [ScoredProbe.unfitted(name, layer.number)])
            naming = self.evaluator.naming(name, layer.number) | {"purpose": "restart"}
            for loser in candidates[len(scored) :]:
                restarts.append(naming | {"seed": loser.seed, "loss": loser.loss})
        chosen, results, trials = _choose(self.evaluator, options)
        by_name = {probe.name: probe for probe in chosen}
        for number, result in enumerate(results):
            rows = layer.sequences.get(layer.sides[result.name][0])
            if rows and self.evaluator.is_exportable(result.name):
                errors = self._worst_errors(by_name[result.name], result.threshold, rows)
                results[number] = replace(result, token_scores=errors)
        return self.evaluator.tables(chosen, trials=[*restarts, *trials]), results

    def _calibrated(
        self, name: ProbeName, layer: int, candidate: Candidate[RowProbe], scores: Values
    ) -> ScoredProbe:
        known, labels = map(torch.from_numpy, _on_validation(self.evaluator, name, scores))
        probe, slope, shift = candidate.probe.calibrated(known, labels.long())
        return ScoredProbe.of(name, layer, replace(candidate, probe=probe), slope * scores + shift)

    def _worst_errors(
        self, scored: ScoredProbe, threshold: float, sequences: Sequences
    ) -> dict[int, tuple[float, Values]]:
        assert scored.probe and scored.scores is not None
        probe, scores, rows, errors = scored.probe, scored.scores, self.evaluator.rows, {}
        test = rows.where(split="test")
        wrong = test[(scores[test] > threshold) != rows.labels[test]]
        wrong = wrong[np.argsort(-np.abs(scores[wrong] - threshold), kind="stable")]
        for label in (False, True):
            for row in wrong[rows.labels[wrong] == label][:ERRORS_OF_EACH_LABEL].tolist():
                features = probe.features(sequences.read(np.array([row])))
                errors[row] = scores[row], probe.token_scores(features).float().numpy()
        return errors


def _options(candidates: Sequence[Candidate[RowProbe]]) -> Sequence[Candidate[RowProbe]]:
    """Gives the candidates that validation rows choose among."""
    options = [c for c in candidates if c.penalty is not None or not isinstance(c.probe, Probe)]
    return options or candidates[:1]


def _scores(
    layer: Layer, tried: Mapping[Any, Sequence[Candidate[Any]]]
) -> dict[Candidate[Any], Values]:
    scores: dict[Candidate[Any], torch.Tensor] = {}
    for side, rows in layer.sequences.items():
        own = [c for name in tried if layer.sides[name] == (side,) for c in tried[name]]
        scores |= dict(zip(own, rows.scores([c.probe for c in own]), strict=True))
    for name, candidates in tried.items():
        for candidate in (c for c in candidates if c not in scores):
            scores[candidate] = candidate.probe(*(layer.slices[s] for s in layer.sides[name]))
    return {candidate: values.numpy() for candidate, values in scores.items()}


def evaluate(
    evaluator: Evaluator, options: Iterable[Sequence[ScoredProbe]]
) -> tuple[Tables, list[LayerResult]]:
    """Reports the best on validation rows of each probe's options. The others go to `trials`."""
    probes, results, trials = _choose(evaluator, options)
    return evaluator.tables(probes, trials=trials), results


def _choose(
    evaluator: Evaluator, options: Iterable[Sequence[ScoredProbe]]
) -> tuple[list[ScoredProbe], list[LayerResult], list[Row]]:
    probes, results, trials = [], [], list[Row]()
    for tried in options:
        val = {probe: val_score(evaluator, probe) for probe in tried}
        best, *losers = sorted(tried, key=val.__getitem__, reverse=True)
        probes.append(best)
        if best.scores is not None:
            test_scores = best.scores[evaluator.rows.where(split="test")]
            scores, labels = _on_validation(evaluator, best.name, best.scores)
            threshold = (scores[labels].mean() + scores[~labels].mean()) / 2
            results.append(LayerResult(best.name, best.layer, val[best], test_scores, threshold))
        for loser in losers:
            row = {name: loser.columns.get(name) for name in ("seed", "penalty", "window_size")}
            row |= {"purpose": "restart" if row["penalty"] is None else "penalty"}
            trials.append(evaluator.naming(best.name, best.layer) | row | {"auroc": val[loser][0]})
    return probes, results, trials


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
