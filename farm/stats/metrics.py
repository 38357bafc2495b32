"""The metrics. Each takes resamples, log-odds and labels, and gives a value with its interval."""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.stats import binom

from farm.stats.bootstrap import Bootstrap, Estimate, Mask, Values
from farm.stats.intervals import FEWEST_GROUPS, Auroc, rate


def auroc(bootstrap: Bootstrap, scores: Values, labels: Mask) -> Estimate:
    return Auroc.measure(bootstrap, scores, labels).estimate


def accuracy(bootstrap: Bootstrap, scores: Values, labels: Mask) -> Estimate:
    return rate(bootstrap, (scores > 0) == labels)


def recall_at_1pct_fpr(bootstrap: Bootstrap, scores: Values, labels: Mask) -> Estimate:
    """Is null below 100 negative groups, where it would be the recall at a higher rate."""
    if (groups := bootstrap.group_count(~labels)) < 100 or not labels.any():
        return Estimate(None, None, None)
    negatives, positives = np.sort(scores[~labels])[::-1], bootstrap.where(labels)

    def passing(false_positives: int) -> Estimate:
        """Gives the recall at the lowest threshold that so many negatives in `groups` pass."""
        if false_positives < 0:
            return Estimate(0, 0, 0)
        threshold = negatives[false_positives * len(negatives) // groups]
        return rate(positives, scores[labels] > threshold)

    value = float(np.mean(scores[labels] > negatives[len(negatives) // 100]))
    if positives.group_count() < FEWEST_GROUPS:
        return Estimate(value, None, None)
    # A resample has no negative above the highest seen, so the threshold's own range is binomial.
    fewest, most = binom.ppf([0.05, 0.95], groups, 0.01).astype(int)
    return Estimate(value, passing(fewest - 1).low, passing(most).high)


METRICS: Mapping[str, Callable[[Bootstrap, Values, Mask], Estimate]] = {
    metric.__name__: metric for metric in (auroc, accuracy, recall_at_1pct_fpr)
}
