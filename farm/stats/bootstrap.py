"""A bootstrap over groups, with every resample computed at once as a column of row counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from farm.util.hashing import seed

RESAMPLES = 1000

Values = Float[np.ndarray, " row"]
Mask = Bool[np.ndarray, " row"]
Draws = Float[np.ndarray, " draw"]
"""A statistic on the rows as they are, then on each resample. NaN where it is undefined."""


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. Too few rows give a value with no interval."""

    value: float | None
    low: float | None
    high: float | None

    @classmethod
    def of(cls, draws: Draws) -> Self:
        """Gives the percentile interval. For a rate or an AUROC, use `intervals` instead."""
        resampled = draws[1:][~np.isnan(draws[1:])]
        if np.isnan(draws[0]) or not len(resampled):
            return cls(None, None, None)
        # No interpolation, as a log ratio can be infinite.
        ends = np.quantile(resampled, [0.025, 0.975], method="closest_observation")
        return cls(float(draws[0]), *ends.tolist())

    def columns(self, name: str, *, prefixed: bool = True) -> dict[str, float | None]:
        """Names the value `name`, and its ends `name_low` and `name_high`, or `low` and `high`."""
        prefix = f"{name}_" * prefixed
        return {name: self.value, f"{prefix}low": self.low, f"{prefix}high": self.high}


@dataclass(frozen=True, eq=False)
class Bootstrap:
    counts: Float[np.ndarray, "row draw"]
    """How often each row is in each draw. The first draw holds every row once."""
    groups: Int[np.ndarray, " row"]

    @classmethod
    def over(cls, groups: Sequence[str]) -> Self:
        """Resamples whole groups. The same groups give the same draws, so probes are paired."""
        names, group_of_row = np.unique(groups, return_inverse=True)
        generator = np.random.default_rng(seed(names.tolist()))
        drawn = generator.multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
        return cls(np.column_stack([np.ones(len(names)), drawn.T])[group_of_row], group_of_row)

    @classmethod
    def without_resamples(cls, rows: int) -> Self:
        return cls(np.ones((rows, 1)), np.arange(rows))

    def where(self, mask: Mask) -> Self:
        return type(self)(self.counts[mask], self.groups[mask])

    def group_count(self, mask: Mask | slice = slice(None)) -> int:
        """Counts the groups that have any of these rows."""
        return int(np.count_nonzero(np.bincount(self.groups[mask])))

    def fewest_groups(self, labels: Mask) -> int:
        """Counts the groups of the label that has fewer."""
        return min(self.group_count(labels), self.group_count(~labels))

    def mean(self, values: Values) -> Draws:
        return _ratio(values @ self.counts, self.counts.sum(axis=0))

    def trimmed_mean(self, values: Values, cut: float) -> Draws:
        """Gives the mean without the lowest and the highest ⌊cut · n⌋ values."""
        order = np.argsort(values)
        total = self.counts.sum(axis=0)
        dropped = np.floor(cut * total)
        kept = np.diff(_running(self.counts[order]).clip(dropped, total - dropped), axis=0)
        return _ratio(values[order] @ kept, total - 2 * dropped)

    def auroc(self, scores: Values, labels: Mask) -> Draws:
        """Gives the chance that a positive row outscores a negative one, with ties as half."""
        order = np.argsort(scores[~labels])
        negatives = scores[~labels][order]
        below = _running(self.counts[~labels][order])
        beaten = below[negatives.searchsorted(scores[labels], "left")]
        beaten += below[negatives.searchsorted(scores[labels], "right")]
        positives = self.counts[labels]
        wins = np.einsum("rd,rd->d", positives, beaten) / 2
        return _ratio(wins, positives.sum(axis=0) * below[-1])


def _running(counts: Float[np.ndarray, "row draw"]) -> Float[np.ndarray, "row+1 draw"]:
    """Sums the counts before each row, and after the last."""
    totals = np.zeros((len(counts) + 1, counts.shape[1]))
    np.cumsum(counts, axis=0, out=totals[1:])
    return totals


def _ratio(top: Draws, bottom: Draws) -> Draws:
    ratio: Draws = np.divide(top, bottom, out=np.full(len(bottom), np.nan), where=bottom > 0)
    return ratio
