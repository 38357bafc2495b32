"""The words follow the numbers."""

import polars as pl
import pytest

from farm.studies.classify import report as classify
from farm.studies.truth_judgment.report.findings import (
    findings,
    probe_findings,
    stability_findings,
)
from farm.studies.truth_judgment.report.intervention_findings import intervention_findings
from tests.helpers import UNRULY_NAME


def row(method="lr", trained_on="pos-prem", **changes):
    values = {"accuracy": 0.9, "sensitivity": 0.3, "e1": 0.5, "e2": 0.5, "e3": 0.1, "e4": 1.0}
    ranged = {
        name + end: value + offset
        for name, value in (values | {"log_e3_e4": -2, "auroc": 0.9} | changes).items()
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
        ({}, "1 of 2 probes clearly beat that AUROC"),
        ({"accuracy": 0.52}, "not clearly better than chance"),
        ({}, "and one trained without any"),
        ({"sensitivity": 0.01}, "Premises move that probe little"),
        ({"sensitivity": 0.06}, "unclear whether premises"),
        ({"e1": 0.1, "e2": 0.1}, "far less than the premise"),
        ({}, "though less than the premise"),
        ({"e2": 0.99}, "as much as the premise"),
    ],
)
def test_probe_findings(changes, words):
    others = [row(trained_on="no-prem", auroc=0.62), row("lm-head", accuracy=0.5, auroc=0.6)]
    worded = probe_findings([row(**changes), *others])
    assert words in " ".join(f"{part.claim} {part.evidence}" for part in worded)


def test_a_study_of_baselines_alone_says_so():
    assert [f.claim for f in probe_findings([row("lm-head")])] == ["No pos-prem probe was fitted."]


@pytest.mark.parametrize(
    ("spread", "words"), [(0.0, "ccr is steadier"), (0.05, "equally"), (0.2, "ccs is steadier")]
)
def test_stability_over_starts(spread, words):
    rows = {"method": ["ccr", "ccs"], "spread": [spread, 0.06], "seeds": 30, "steps": 1000}
    (worded,) = stability_findings(pl.DataFrame(rows))
    assert words in worded.claim


def effects(subtract, add, control=0.0, source_accuracy=0.8):
    """Of lr at strength 4. At strength 1 nothing moves."""
    sizes = [("lr", "subtract", subtract), ("lr", "add", add)]
    sizes += [("random", "subtract", -control), ("random", "add", control)]
    return pl.DataFrame(
        {"method": method, "read_by": "lr", "action": action, "strength": strength, "n": 20}
        | {"layer": 9, "layers": [2, 3], "source_layer": 3, "source_accuracy_low": source_accuracy}
        | {"effect": size, "low": size - abs(size) / 5, "high": size + abs(size) / 5}
        for strength in (1.0, 4.0)
        for method, action, effect in sizes
        for size in [effect * (strength == 4)]
    )


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (
            effects(-0.1, 0.1),
            "At strength 4, moving a premise along lr moves its hypothesis as pre",
        ),
        (effects(0.1, -0.1), "the wrong way"),
        (effects(-0.1, 0.1, control=0.09), "no clear effect"),
        (effects(-0.1, 0.0), "no clear effect"),
        (effects(-0.001, 0.001), "no clear effect"),
        (effects(0.0, 0.0), "layer 3 in layers 2, 3, at strength 4"),
        (effects(-0.1, 0.1, source_accuracy=0.45), "not clearly better than chance for lr"),
        (effects(-0.1, 0.1, source_accuracy=0.0), "not clearly better than chance for lr"),
    ],
)
def test_an_effect_must_be_large_go_both_ways_and_beat_its_control(rows, words):
    (worded,) = intervention_findings(rows)
    assert words in f"{worded.claim} {worded.evidence}"


def test_a_real_runs_findings_rest_on_what_validation_rows_picked(farmed):
    worded = findings(farmed.store.sql)
    validation = farmed.store.sql(
        "FROM coherence WHERE split = 'validation' AND trained_on = 'pos-prem' AND layer > 0 "
        "ORDER BY accuracy DESC, method, layer"
    )
    assert len(worded) == 6
    for (run, study, model), part in worded.items():
        rows = validation.filter(run=run, study=study, model=model)
        assert f"probe, {rows['method'][0]} at layer {rows['layer'][0]}, has" in part[0].evidence
        if study == UNRULY_NAME:
            assert "direction of layer 1 in layers 1, at strength" in part[-1].evidence
            assert f"at layer {rows['layer'][0]}, against" in part[-1].evidence


def test_own_data_names_only_compared_controls_and_blames_no_test_file(farmed):
    words = [
        f.evidence for cell in classify.CHAPTER.findings(farmed.store.sql).values() for f in cell
    ]
    controls = [part for part in words if part.startswith("Their AUROC")]
    assert len(controls) == 2
    assert all("bag-of-words" in part and "lm-head" not in part for part in controls)
    assert set() < set(farmed.store.sql(classify.ERRORS.sql)["dataset"]) <= {"a", "b", "c"}
