"""How the chosen probes do, in all and by length, and which controls they beat."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from farm.requests import Tables, frame_of
from farm.stats.bootstrap import Estimate
from farm.stats.evaluator import Evaluator, ProbeName
from farm.stats.held_out import HeldOut
from farm.stats.layers import LayerResult
from farm.stats.rows import Indices
from farm.studies.classify.controls import CONTROLS, NOT_PROBES, WHOLE
from farm.studies.classify.folds import Fold
from farm.studies.classify.sets import Sets

BEST = "best"
"""Stands for the method and position that do best on each fold's validation rows."""

Picks = tuple[LayerResult | None, ...]
"""A probe of each fold, if it has one."""
Part = tuple[tuple[str, ...], tuple[str, str] | int | None]
"""The rows of some files; all of them, those with one value in one column, or those of a length."""
Breakdown = Mapping[tuple[str, str], Indices]
"""The rows that have each value of each of the user's columns."""
Lengths = Mapping[int, Indices]
"""The rows in each bin of length, by the most characters that it takes."""


class Summary:
    def __init__(
        self,
        evaluator: Evaluator,
        sets: Sets,
        folds: Sequence[Fold],
        breakdown: Breakdown,
        lengths: Lengths,
    ) -> None:
        """The first fold is the study's own split, whose probes are stored."""
        self._evaluator, self._sets = evaluator, sets
        self._folds, self._breakdown, self._lengths = folds, breakdown, lengths
        self._measure = cache(self._measure_anew)

    def tables(self) -> Tables:
        held_out, controls = list[dict[str, Any]](), list[dict[str, Any]]()
        for name, result in self._folds[0].chosen.items():
            held_out += self._rows(result, tuple(fold.chosen.get(name) for fold in self._folds))
            for tested_on, files in self._tested(name):
                row = {"probe_id": self._probe_id(result), "tested_on": tested_on}
                for control, auroc, margin in self._comparisons((result,), (files, None)):
                    named = row | {"control": control, "control_auroc": auroc}
                    controls.append(named | margin.columns("margin"))
        if (best := tuple(map(self._best, self._folds)))[0]:
            held_out += (row | {"method": BEST} for row in self._rows(best[0], best))
        rows = {"held_out": held_out, "controls": controls, "by_length": [*self._by_length()]}
        return {table: frame_of(own) for table, own in rows.items()}

    def _by_length(self) -> Iterator[dict[str, Any]]:
        widest = next(iter(self._sets))
        for name, result in self._folds[0].chosen.items() if len(self._lengths) > 1 else ():
            if name.trained_on == widest and name.method not in NOT_PROBES:
                picks = tuple(fold.chosen.get(name) for fold in self._folds)
                for (tested_on, files), up_to in product(self._tested(name), self._lengths):
                    if held_out := self._measure_anew(picks, (files, up_to)):
                        row = {"probe_id": self._probe_id(result), "tested_on": tested_on}
                        yield row | {"characters": up_to} | held_out.rates()

    def _best(self, fold: Fold) -> LayerResult | None:
        """Picks as `results.is_best` does, among the probes of the widest training set."""
        widest = next(iter(self._sets))
        probes = [r for n, r in fold.chosen.items() if n.trained_on == widest]
        probes = [result for result in probes if result.name.method not in NOT_PROBES]
        return min(probes, key=lambda result: (-result.val_score[0], result.name), default=None)

    def _rows(self, stored: LayerResult, picks: Picks) -> Iterator[dict[str, Any]]:
        name, widest = stored.name, next(iter(self._sets))
        row = {"probe_id": self._probe_id(stored), "method": name.method}
        for tested_on, files in self._tested(name):
            is_broken_down = name.trained_on == widest and name.method not in NOT_PROBES
            for by in (None, *(self._breakdown if is_broken_down else ())):
                if (held_out := self._measure(picks, (files, by))) is None:
                    continue
                compared = [
                    {"control": control, "auroc": auroc, "beats": margin.low > 0}
                    for control, auroc, margin in self._comparisons(picks, (files, by))
                    if margin.low is not None
                ]
                where = dict(zip(("by_column", "by_value"), by or (None, None), strict=True))
                yield {**row, "tested_on": tested_on, **where, **held_out.columns()} | {
                    "threshold": stored.threshold,
                    "layers": [pick.layer for pick in picks if pick and pick.layer] or None,
                    "compared": compared or None,
                }

    def _tested(self, name: ProbeName) -> Iterator[tuple[str, tuple[str, ...]]]:
        for subset in self._evaluator.subsets[name.trained_on]:
            if subset.split == "test":
                yield subset.tested_on, self._sets.get(subset.tested_on, (subset.tested_on,))

    def _comparisons(
        self, picks: Picks, part: Part
    ) -> Iterator[tuple[str, float | None, Estimate]]:
        """Gives each control's AUROC, and the probe's lead over it on the same resamples."""
        is_probe = all(pick.name.method not in NOT_PROBES for pick in picks if pick)
        for control in CONTROLS if is_probe else ():
            rivals = tuple(
                pick and _control_of(pick, control, fold)
                for pick, fold in zip(picks, self._folds, strict=False)
            )
            paired = tuple(rival and pick for pick, rival in zip(picks, rivals, strict=True))
            ours, theirs = self._measure(paired, part), self._measure(rivals, part)
            if ours and theirs:
                yield control, theirs.auroc.estimate.value, ours.auroc.margin_over(theirs.auroc)

    def _measure_anew(self, picks: Picks, part: Part) -> HeldOut | None:
        rows, (files, by) = self._evaluator.rows, part
        scores, folds = np.zeros(len(rows.labels)), np.full(len(rows.labels), -1)
        for number, (pick, fold) in enumerate(zip(picks, self._folds, strict=False)):
            if pick and pick.test_scores is not None:
                scores[fold.test_rows] = pick.test_scores - pick.threshold
                folds[fold.test_rows] = number
        indices = rows.where(dataset=files)
        if by:
            among = self._lengths[by] if isinstance(by, int) else self._breakdown[by]
            indices = np.intersect1d(indices, among, assume_unique=True)
        if not len(indices := indices[folds[indices] >= 0]):
            return None
        labels = rows.labels[indices]
        return HeldOut(rows.bootstrap(indices), labels, scores[indices], folds[indices])

    def _probe_id(self, result: LayerResult) -> str:
        return str(self._evaluator.naming(result.name, result.layer)["probe_id"])


def _control_of(probe: LayerResult, control: str, fold: Fold) -> LayerResult | None:
    """Finds the control of the probe's own position, or else the one that reads whole rows."""
    name = probe.name
    fitted = [n for n in fold.chosen if (n.method, n.trained_on) == (control, name.trained_on)]
    if not fitted:
        return None
    nearest = min(fitted, key=lambda n: (n.position != name.position, n.position not in WHOLE))
    # How well a random direction does depends on the layer.
    return (
        fold.at_layer.get((nearest, probe.layer)) if control == "random" else fold.chosen[nearest]
    )
