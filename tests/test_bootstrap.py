"""Each resample, computed all at once, against the same rows written out."""

import numpy as np
import pytest
from scipy.stats import trim_mean
from sklearn.metrics import roc_auc_score

from farm.stats import bootstrap
from farm.stats.bootstrap import Bootstrap, Estimate

GENERATOR = np.random.default_rng(0)
GROUPS = GENERATOR.integers(25, size=61).astype(str).tolist()
VALUES = GENERATOR.normal(size=61).round(1)
LABELS = GENERATOR.random(61) < 0.4
BOOTSTRAP = Bootstrap.over(GROUPS)


@pytest.mark.parametrize("draw", range(20))
def test_statistics_equal_those_of_the_rows_written_out(draw):
    rows = np.repeat(np.arange(61), BOOTSTRAP.drawn[BOOTSTRAP.units, draw])
    assert BOOTSTRAP.mean(VALUES)[draw] == pytest.approx(VALUES[rows].mean())
    assert BOOTSTRAP.trimmed_mean(VALUES, 0.2)[draw] == pytest.approx(trim_mean(VALUES[rows], 0.2))
    expected = roc_auc_score(LABELS[rows], VALUES[rows])
    assert BOOTSTRAP.auroc(VALUES, LABELS)[draw] == pytest.approx(expected)


def test_copies_within_a_group_do_not_narrow_an_interval():
    values = np.random.default_rng(1).normal(size=200)
    groups = np.arange(200).astype(str)
    once = Estimate.of(Bootstrap.over(groups).mean(values))
    copied = Estimate.of(Bootstrap.over(groups.repeat(5)).mean(values.repeat(5)))
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))
    assert once.high - once.low == pytest.approx(2 * 1.96 * values.std() / 200**0.5, rel=0.1)


def test_chunks_of_draws_change_nothing(monkeypatch):
    def statistics():
        return np.stack([BOOTSTRAP.auroc(VALUES, LABELS), BOOTSTRAP.trimmed_mean(VALUES, 0.2)])

    whole = statistics()
    monkeypatch.setattr(bootstrap, "COUNTS_AT_ONCE", 1)
    assert statistics() == pytest.approx(whole, abs=1e-12)


def test_very_many_groups_get_the_right_interval_from_a_table_of_fixed_size():
    values = np.random.default_rng(2).normal(size=30_000)
    many = Bootstrap.over(np.arange(30_000).astype(str).repeat(2).tolist())
    assert many.drawn.shape == (bootstrap.MOST_UNITS, 1001)
    assert many.group_count() == 30_000
    assert many.mean(values.repeat(2)).std() == pytest.approx(30_000**-0.5, rel=0.1)


def test_no_rows_give_null():
    nothing = BOOTSTRAP.where(np.zeros(61, bool))
    assert Estimate.of(nothing.trimmed_mean(np.empty(0), 0.2)) == Estimate(None, None, None)
