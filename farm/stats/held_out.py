"""Measures scores of rows that neither fitted nor chose their probe, from one fold or several."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from farm.stats.bootstrap import Bootstrap, Estimate, Mask, Values
from farm.stats.intervals import Auroc, difference, rate
from farm.stats.rows import Indices

FOLD_INFLATION = 2.0
"""Folds train on each other's test rows. On noise, that up to doubles the variance."""


@dataclass(frozen=True, eq=False)
class HeldOut:
    bootstrap: Bootstrap
    labels: Mask
    scores: Values
    """Less the threshold of each row's probe."""
    folds: Indices

    @cached_property
    def auroc(self) -> Auroc:
        """Compares only rows of the same fold, as each fold's probe has its own scale."""
        wins, pairs = np.zeros((2, self.bootstrap.drawn.shape[1]))
        for fold in np.unique(self.folds):
            among = self.folds == fold
            bootstrap = self.bootstrap if among.all() else self.bootstrap.where(among)
            labels = self.labels[among]
            count = bootstrap.total(labels) * bootstrap.total(~labels)
            wins += count * np.nan_to_num(bootstrap.auroc(self.scores[among], labels))
            pairs += count
        draws = np.divide(wins, pairs, out=np.full(len(wins), np.nan), where=pairs > 0)
        return Auroc.of(self.bootstrap, draws, self.labels, self._inflation)

    def rates(self) -> dict[str, Any]:
        recall, false_positives = self._rates
        return {
            "positives": int(self.labels.sum()),
            "negatives": int((~self.labels).sum()),
            **recall.columns("recall"),
            **false_positives.columns("false_positive_rate"),
        }

    def columns(self) -> dict[str, Any]:
        lead = astuple(difference(*self._rates))
        balanced = Estimate(*(None if end is None else (1 + end) / 2 for end in lead))
        return {
            "folds": len(np.unique(self.folds)),
            **self.auroc.estimate.columns("auroc"),
            "p_value": self.auroc.p_value,
            **balanced.columns("balanced_accuracy"),
            **self.rates(),
        }

    @cached_property
    def _rates(self) -> tuple[Estimate, Estimate]:
        return self._flagged(self.labels), self._flagged(~self.labels)

    def _flagged(self, among: Mask) -> Estimate:
        return rate(self.bootstrap.where(among), self.scores[among] > 0, self._inflation)

    @property
    def _inflation(self) -> float:
        return FOLD_INFLATION if len(np.unique(self.folds)) > 1 else 1.0
