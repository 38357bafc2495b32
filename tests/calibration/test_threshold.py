"""The true false-positive rate of an exported threshold, on negatives that it has never seen."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm, ttest_1samp

from farm.exported.threshold import set_threshold
from farm.requests import Scope
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.rows import Rows
from farm.stats.scoring import val_score
from tests.calibration.rates import assert_covers, repeats

LAYERS = 30
# Groups of each label in a split, the sizes that a group may have, the share of a score's
# variance that its group explains, how much higher the largest groups score, and the rate.
CASES = {
    "lone rows": (100, [1], 0, 0, 0.01),
    "many rows": (1000, [1], 0, 0, 0.01),
    "near-copies": (20, [10], 0.95, 0, 0.05),
    "loose groups": (40, [5], 0.3, 0, 0.1),
    "uneven groups": (60, [1, 1, 1, 20], 0.9, 0, 0.1),
    "large groups score higher": (60, [1, 1, 1, 20], 0.9, 1, 0.1),
}


def export_once(random, groups, sizes, shared, lift, fpr):
    """Chooses among layers that are equally good. Returns the true rate, and the printed bound."""
    size = random.choice(sizes, 4 * groups)
    group = np.repeat(np.arange(4 * groups), size)
    label, split = group % 2, np.where(group < 2 * groups, "validation", "test")
    frame = pl.DataFrame({"group_id": group, "label": label, "split": split})
    rows = Rows(frame := frame.with_columns(dataset=pl.lit("own"), is_own=True))
    evaluator = Evaluator(
        Scope("s", "r", "s"), SimpleNamespace(), rows, {"own": rows.subsets("own")}
    )
    noise = shared**0.5 * random.normal(size=(LAYERS, 4 * groups))[:, group]
    noise += (1 - shared) ** 0.5 * random.normal(size=noise.shape)
    scores = 3 * label + lift * (size[group] == max(sizes)) + noise
    probes = [ScoredProbe(ProbeName("lr", "own"), n, each) for n, each in enumerate(scores)]
    best = max(probes, key=lambda probe: val_score(evaluator, probe))
    threshold, calibration = set_threshold(frame.with_columns(score=best.scores), fpr)
    by_size = norm.sf(threshold - lift * (np.array(sizes) == max(sizes)))
    return np.average(by_size, weights=sizes), calibration.fpr_high


@repeats(25, 600)
@pytest.mark.parametrize("case", CASES)
def test_new_negatives_are_flagged_at_no_more_than_the_rate(case, repeats):
    random, fpr = np.random.default_rng(0), CASES[case][-1]
    rates, bounds = np.array([export_once(random, *CASES[case]) for _ in range(repeats)]).T
    print(f"{case}: asked for {fpr}, and got {rates.mean():.4f}")
    assert ttest_1samp(rates, fpr, alternative="greater").pvalue > 0.025
    assert rates.mean() > fpr / 4, "A threshold that flags nothing would keep any rate."
    assert_covers(rates <= bounds)
