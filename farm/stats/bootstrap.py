"""A bootstrap over groups, in which each resample is a column of counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from farm.util.hashing import seed

RESAMPLES = 1000
MOST_UNITS = 5000
"""More groups than this are dealt at random into so many units, which are resampled whole."""
COUNTS_AT_ONCE = 2**20

Values = Float[np.ndarray, " row"]
Mask = Bool[np.ndarray, " row"]
Counts = Int[np.ndarray, "row draw"]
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
    drawn: UInt8[np.ndarray, "unit draw"]
    """How often each unit is in each draw. The first draw holds every unit once."""
    units: Int[np.ndarray, " row"]
    groups: Int[np.ndarray, " row"]

    @classmethod
    def over(cls, groups: Sequence[str]) -> Self:
        """Resamples whole groups. The same groups give the same draws, so probes are paired."""
        groups = groups.tolist() if isinstance(groups, np.ndarray) else groups
        names = sorted(set(groups))
        number_of = {name: number for number, name in enumerate(names)}
        group_of_row = np.fromiter(map(number_of.__getitem__, groups), int, len(groups))
        generator, count = np.random.default_rng(seed(names)), min(len(names), MOST_UNITS)
        drawn = generator.multinomial(count, np.full(count, 1 / count), RESAMPLES)
        dealt = np.arange(count) if count == len(names) else generator.permutation(len(names))
        table = np.insert(drawn.astype(np.uint8), 0, 1, axis=0).T.copy()
        return cls(table, dealt[group_of_row] % count, group_of_row)

    @classmethod
    def without_resamples(cls, rows: int) -> Self:
        return cls(np.ones((1, 1), np.uint8), np.zeros(rows, int), np.arange(rows))

    def where(self, mask: Mask) -> Self:
        return replace(self, units=self.units[mask], groups=self.groups[mask])

    def group_count(self, mask: Mask | slice = slice(None)) -> int:
        """Counts the groups that have any of these rows."""
        return int(np.count_nonzero(np.bincount(self.groups[mask])))

    def fewest_groups(self, labels: Mask) -> int:
        """Counts the groups of the label that has fewer."""
        return min(self.group_count(labels), self.group_count(~labels))

    def total(self, values: Values | Mask | None = None) -> Draws:
        """Sums the values, or counts the rows."""
        sums: Draws = np.bincount(self.units, values, len(self.drawn)).astype(float) @ self.drawn
        return sums

    def mean(self, values: Values) -> Draws:
        return _ratio(self.total(values), self.total())

    def trimmed_mean(self, values: Values, cut: float) -> Draws:
        """Gives the mean without the lowest and the highest ⌊cut · n⌋ values."""
        order = np.argsort(values)

        def statistic(counts: Counts) -> Draws:
            running = _running(counts)
            dropped = np.floor(cut * running[-1]).astype(running.dtype)
            kept = np.diff(running.clip(dropped, running[-1] - dropped), axis=0)
            return _ratio(values[order] @ kept, running[-1] - 2 * dropped)

        return self._in_chunks(statistic, order)

    def auroc(self, scores: Values, labels: Mask) -> Draws:
        """Gives the chance that a positive row outscores a negative one, with ties as half."""
        order = np.argsort(scores)
        false, true = order[~labels[order]], order[labels[order]]
        lower, not_higher = (scores[false].searchsorted(scores[true], s) for s in ("left", "right"))

        def statistic(negatives: Counts, positives: Counts) -> Draws:
            below = _running(negatives)
            wins = np.einsum("rd,rd->d", positives, below[lower] + below[not_higher], dtype=float)
            return _ratio(wins / 2, positives.sum(axis=0, dtype=float) * below[-1])

        return self._in_chunks(statistic, false, true)

    def _in_chunks(self, statistic: Callable[..., Draws], *rows: Int[np.ndarray, " row"]) -> Draws:
        """Calls `statistic` on the counts of each set of rows, for a few draws at a time."""
        step, units = COUNTS_AT_ONCE // (len(self.units) + 1) + 8, [self.units[r] for r in rows]
        chunks = (self.drawn[:, at : at + step] for at in range(0, self.drawn.shape[1], step))
        return np.concatenate([statistic(*(c.take(u, axis=0) for u in units)) for c in chunks])


def _running(counts: Counts) -> Int[np.ndarray, "row+1 draw"]:
    """Sums the counts before each row, and after the last."""
    totals = np.zeros((len(counts) + 1, counts.shape[1]), np.int32)
    if len(counts) > counts.shape[1]:
        np.cumsum(counts, axis=0, dtype=np.int32, out=totals[1:])
    else:
        # NumPy would go down each column, which is twice as slow as this on a wide table.
        totals[1:] = counts
        for before, row in pairwise(totals):
            row += before
    return totals


def _ratio(top: Draws, bottom: Draws) -> Draws:
    ratio: Draws = np.divide(top, bottom, out=np.full(len(bottom), np.nan), where=bottom > 0)
    return ratio
