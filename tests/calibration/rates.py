"""Checks on how often something happens. A rate fails if its binomial bound misses the target."""

import pytest
from scipy.stats import binomtest

FALSE_FINDINGS, COVERAGE, POWER = 0.07, 0.9, 0.8


def repeats(small, full=300):
    """Runs a test with few repeats by default, and with many among the slowest tests."""
    return pytest.mark.parametrize(
        "repeats", [small, pytest.param(full, marks=pytest.mark.slowest)]
    )


def assert_rare(events):
    assert _bounds(events).low <= FALSE_FINDINGS, _count(events)


def assert_covers(events):
    assert _bounds(events).high >= COVERAGE, _count(events)


def assert_found(events):
    assert _bounds(events).high >= POWER, _count(events)


def _bounds(events):
    print(_count(events))
    return binomtest(sum(map(bool, events)), len(events)).proportion_ci(0.95)


def _count(events):
    return f"{sum(map(bool, events))} of {len(events)}"
