"""The words follow the numbers."""

import polars as pl
import pytest

from farm.report.truth_judgment.findings import (
    intervention_findings,
    probe_findings,
    steadiness_findings,
)


def row(method="lr", trained_on="pos-prem", **changes):
    values = {"accuracy": 0.9, "sensitivity": 0.3, "e1": 0.5, "e2": 0.5, "e3": 0.1, "e4": 1.0}
    ranged = {
        name + end: value + offset
        for name, value in (values | {"log_e3_e4": -2} | changes).items()
        for end, offset in [("", 0), ("_low", -0.03), ("_high", 0.03)]
    }
    layer = None if method == "lm-head" else 5
    return {"method": method, "trained_on": trained_on, "layer": layer, "n": 100, **ranged}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "leans to a conditional belief"),
        ({"log_e3_e4": 1}, "leans to a marginal belief"),
        ({"sensitivity": 0.01}, "leans to a prior belief"),
        ({"log_e3_e4": 0.02}, "leans clearly to none"),
        ({}, "1 of 2 probes clearly beat it"),
        ({"accuracy": 0.52}, "not clearly better than chance"),
        ({}, "and one trained without any"),
        ({"sensitivity": 0.04}, "Premises move that probe little"),
        ({"e1": 0.1, "e2": 0.1}, "far less than the premise"),
        ({}, "though less than the premise"),
        ({"e2": 0.99}, "as much as the premise"),
    ],
)
def test_probe_findings(changes, words):
    others = [row(trained_on="no-prem", accuracy=0.62), row("lm-head", accuracy=0.6)]
    found = probe_findings([row(**changes), *others])
    assert words in " ".join(f"{each.claim} {each.evidence}" for each in found)


def test_a_study_of_baselines_alone_says_so():
    assert [f.claim for f in probe_findings([row("lm-head")])] == ["No pos-prem probe was fitted."]


@pytest.mark.parametrize(
    ("spread", "words"), [(0.0, "ccr is steadier"), (0.05, "equally"), (0.2, "ccs is steadier")]
)
def test_steadiness(spread, words):
    rows = {"method": ["ccr", "ccs"], "spread": [spread, 0.06], "seeds": 30, "steps": 1000}
    (found,) = steadiness_findings(pl.DataFrame(rows))
    assert words in found.claim


@pytest.mark.parametrize(
    ("subtract", "add", "control", "is_causal"),
    [
        (-0.1, 0.1, 0.0, True),
        (-0.1, 0.1, 0.09, False),
        (0.1, -0.1, 0.0, False),
        (-0.1, 0.0, 0.0, False),
    ],
)
def test_an_effect_must_go_both_predicted_ways_and_beat_its_control(
    subtract, add, control, is_causal
):
    effects = [
        ("lr", "subtract", subtract),
        ("lr", "add", add),
        ("random", "subtract", -control),
        ("random", "add", control),
    ]
    rows = pl.DataFrame(
        {"method": method, "read_by": "lr", "action": action, "strength": strength}
        | {"layer": 9, "n": 20, "effect": size, "low": size - 0.02, "high": size + 0.02}
        for strength in (1.0, 4.0)
        for method, action, effect in effects
        for size in [effect * (strength == 4)]
    )
    (found,) = intervention_findings(rows)
    assert ("direction of lr moves its hypothesis, from strength 4" in found.claim) == is_causal
