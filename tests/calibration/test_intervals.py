"""How often the intervals of the table `metrics` hold the true value."""

from dataclasses import astuple

import numpy as np
import pytest
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_curve

from farm.stats.bootstrap import Bootstrap
from farm.stats.intervals import Auroc, rate
from farm.stats.metrics import METRICS
from tests.calibration.rates import assert_covers, assert_rare, repeats

# The groups of each label, the rows of a group, and the share of the variance that they share.
DESIGNS = {
    "few": (20, 20, 1, 0),
    "few positives": (20, 400, 1, 0),
    "near-copies": (20, 20, 5, 0.95),
    "related": (25, 110, 4, 0.4),
    "many": (100, 100, 1, 0),
}


def design(positives, negatives, size, shared):
    """Returns the resamples, the labels, and a function that draws standard normal noise."""
    groups = np.arange(positives + negatives).repeat(size)

    def noise(generator):
        common = generator.normal(size=positives + negatives)[groups]
        return shared**0.5 * common + (1 - shared) ** 0.5 * generator.normal(size=len(groups))

    return Bootstrap.over(groups.astype(str)), groups < positives, noise


@repeats(30)
@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("auroc", [0.5, 0.75, 0.97, 0.999])
def test_intervals_cover(repeats, name, auroc):
    (bootstrap, labels, noise), gap = design(*DESIGNS[name]), 2**0.5 * norm.ppf(auroc)
    truth = {"auroc": auroc, "accuracy": norm.cdf(gap / 2)}
    if DESIGNS[name][1] >= 100:
        truth["recall_at_1pct_fpr"] = norm.sf(norm.isf(0.01) - gap)
    generator = np.random.default_rng(0)
    samples = [noise(generator) + gap * (labels - 0.5) for _ in range(repeats)]
    for metric, value in truth.items():
        estimates = (METRICS[metric](bootstrap, scores, labels) for scores in samples)
        assert_covers([estimate.low <= value <= estimate.high for estimate in estimates])


@repeats(30)
@pytest.mark.parametrize("name", ["few", "near-copies", "many"])
@pytest.mark.parametrize("auroc", [0.5, 0.9, 0.995])
@pytest.mark.parametrize("alike", [0, 0.9])
def test_equal_probes_seldom_beat_each_other(repeats, name, auroc, alike):
    (bootstrap, labels, noise), generator = design(*DESIGNS[name]), np.random.default_rng(1)
    margins = []
    for _ in range(repeats):
        common = alike**0.5 * noise(generator) + 2**0.5 * norm.ppf(auroc) * labels
        both = (common + (1 - alike) ** 0.5 * noise(generator) for _ in range(2))
        first, second = (Auroc.of(bootstrap, bootstrap.auroc(s, labels), labels) for s in both)
        margins.append(first.margin_over(second))
    assert_rare([margin.low > 0 for margin in margins])
    assert_covers([margin.low <= 0 <= margin.high for margin in margins])


@pytest.mark.parametrize("hits", [0, 3, 500, 1000])
def test_a_rate_of_independent_rows_has_wilsons_interval(hits):
    estimate = rate(Bootstrap.over(np.arange(1000).astype(str)), np.arange(1000) < hits)
    expected = binomtest(hits, 1000).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected, rel=0.05)


def test_few_groups_get_a_value_and_no_interval():
    bootstrap, labels, _ = design(19, 500, 3, 1)
    for metric in ("auroc", "recall_at_1pct_fpr"):
        assert astuple(METRICS[metric](bootstrap, labels - 0.5, labels)) == (1, None, None)


@pytest.mark.parametrize("negatives", [99, 100, 350])
def test_recall_is_on_the_roc_curve_or_null(negatives):
    bootstrap, labels, noise = design(50, negatives, 1, 0)
    scores = (noise(np.random.default_rng(2)) + 2 * labels).round(1)
    false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
    expected = true[false <= 0.01].max() if negatives >= 100 else None
    assert METRICS["recall_at_1pct_fpr"](bootstrap, scores, labels).value == expected
