"""Score intervals for rates and AUROCs, which hold near 0 and 1 where percentiles collapse.

Each starts from the variance that independent rows would have at the true value: Wilson's for a
rate, and Newcombe's for an AUROC. Resampling groups says how much wider it is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtr, stdtrit

from farm.stats.bootstrap import Bootstrap, Draws, Estimate, Mask, Values

FEWEST_GROUPS = 20
"""Of each label. With fewer, resampling covers too seldom, and there is no interval."""

Variance = Callable[[float], float]
"""Of an estimate, given the true value."""


def if_enough(estimate: Estimate, groups: int) -> Estimate:
    """Keeps an estimate's interval only if each label has enough groups."""
    return estimate if groups >= FEWEST_GROUPS else replace(estimate, low=None, high=None)


def rate(bootstrap: Bootstrap, hits: Mask, inflation: float = 1.0) -> Estimate:
    """Gives the share of rows that are hits. `inflation` multiplies the variance."""
    if not len(hits):
        return Estimate(None, None, None)
    draws, groups = bootstrap.mean(hits.astype(float)), bootstrap.group_count()
    if groups < FEWEST_GROUPS:
        return Estimate(float(draws[0]), None, None)
    variance = _grouped(draws, lambda p: p * (1 - p) / len(hits), len(hits) / groups, inflation)
    return _invert(float(draws[0]), variance, groups)


@dataclass(frozen=True, eq=False)
class Auroc:
    draws: Draws
    estimate: Estimate
    p_value: float | None = None
    """Of the two-sided test that it is a half."""

    @classmethod
    def measure(cls, bootstrap: Bootstrap, scores: Values, labels: Mask) -> Self:
        return cls.of(bootstrap, bootstrap.auroc(scores, labels), labels)

    @classmethod
    def of(cls, bootstrap: Bootstrap, draws: Draws, labels: Mask, inflation: float = 1.0) -> Self:
        """Gives the interval of an AUROC's draws. `inflation` multiplies the variance."""
        value, sides = float(draws[0]), (labels, ~labels)
        groups = [bootstrap.group_count(side) for side in sides]
        if np.isnan(value) or min(groups) < FEWEST_GROUPS:
            return cls(draws, Estimate(None if np.isnan(value) else value, None, None))
        m, n = (int(side.sum()) for side in sides)

        def of_rows(p: float) -> float:
            shape = (1 - p) / (2 - p) + p / (1 + p)
            return p * (1 - p) * (1 + ((m + n) / 2 - 1) * shape) / (m * n)

        variance = _grouped(draws, of_rows, max(m / groups[0], n / groups[1]), inflation)
        p_value = 2 * stdtr(min(groups) - 1, -abs(value - 0.5) / variance(0.5) ** 0.5)
        return cls(draws, _invert(value, variance, min(groups)), float(p_value))

    def margin_over(self, other: Self) -> Estimate:
        """Gives its lead over another AUROC of the same resamples."""
        known = ~np.isnan(self.draws + other.draws)
        ours, theirs = self.draws[known], other.draws[known]
        varies = known.any() and ours.std() > 1e-12 and theirs.std() > 1e-12
        correlation = float(np.corrcoef(ours, theirs)[0, 1]) if varies else 0.0
        return difference(self.estimate, other.estimate, correlation)


def difference(first: Estimate, second: Estimate, correlation: float = 0.0) -> Estimate:
    """Subtracts two estimates, and recovers the variance at each end from their intervals."""
    if first.value is None or second.value is None:
        return Estimate(None, None, None)
    value = first.value - second.value
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return Estimate(value, None, None)

    def reach(a: float, b: float) -> float:
        return float(max(0, a**2 + b**2 - 2 * correlation * a * b) ** 0.5)

    low = value - reach(first.value - first.low, second.high - second.value)
    return Estimate(value, low, value + reach(first.high - first.value, second.value - second.low))


def _grouped(draws: Draws, of_rows: Variance, group_size: float, inflation: float) -> Variance:
    """Scales the variance of independent rows by the design effect, which is at least 1."""
    resampled, expected = np.nanvar(draws), of_rows(draws[0])
    # Where no resample differs, nothing shows that a group's rows are more than copies.
    effect = max(1.0, resampled / expected) if expected and resampled > 1e-20 else group_size
    return lambda p: inflation * effect * of_rows(p)


def _invert(value: float, variance: Variance, groups: int) -> Estimate:
    """Finds the true values that a t test would not reject."""
    critical, step = stdtrit(groups - 1, 0.975) ** 2, 1e-12

    def excess(p: float) -> float:
        return float((value - p) ** 2 - critical * variance(p))

    low = brentq(excess, 0, value - step) if value > step else 0.0
    high = brentq(excess, value + step, 1) if value < 1 - step else 1.0
    return Estimate(value, low, high)
