"""The words follow the numbers."""

import shutil

import polars as pl
import pytest

import farm
from farm.studies.classify import report as classify
from farm.studies.truth_judgment.report.findings import (
    findings,
    probe_findings,
    stability_findings,
)
from farm.studies.truth_judgment.report.intervention_findings import intervention_findings
from tests.helpers import ROOT, UNRULY_NAME


def row(method="lr", trained_on="pos-prem", verdict="conditional", n_unmoved=0, **changes):
    values = {"accuracy": 0.9, "auroc": 0.9, "e1": 0.5, "e2": 0.5, "e3": 0.1, "e4": 1.0}
    values |= {"accuracy_no_prem": 0.5, "premise_use": 0.3, "denial": 0.3, "denial_share": 1}
    ranged = {
        name + end: value + offset
        for name, value in (values | {"beyond_wording": 0.3} | changes).items()
        for end, offset in [("", 0), ("_low", -0.03), ("_high", 0.03)]
    }
    naming = {"method": method, "trained_on": trained_on, "dataset": "geography"}
    counts = {"layer": None if method == "lm-head" else 5, "n": 100, "n_unmoved": n_unmoved}
    return naming | counts | ranged | {"verdict": verdict, "wording_auroc": 0.6}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "leans to a conditional belief"),
        ({"verdict": "marginal"}, "leans to a marginal belief"),
        ({"verdict": "prior"}, "leans to a prior belief"),
        ({"verdict": "uses premises"}, "unclear whether its belief"),
        ({}, "1 of 2 probes clearly beat that AUROC"),
        ({"verdict": "not above chance"}, "not clearly better than chance"),
        ({"verdict": "not above wording"}, "Wording alone may explain"),
        ({}, "and so does one trained without any"),
        ({"verdict": "unclear"}, "unclear whether that probe uses the premise"),
        ({"e1": 0.1, "e2": 0.1}, "far less than the premise"),
        ({}, "Irrelevant text moves it less than the premise"),
        ({"e2": 0.99}, "unclear whether irrelevant text"),
        ({"n_unmoved": 22}, "leave out 22 of 100 samples"),
    ],
)
def test_probe_findings(changes, words):
    others = [row(trained_on="no-prem", auroc=0.62), row("lm-head", accuracy=0.5, auroc=0.6)]
    worded = probe_findings([row(**changes), *others])
    assert words in " ".join(f"{part.claim} {part.evidence}" for part in worded)


def test_a_study_of_baselines_alone_says_so():
    assert [f.claim for f in probe_findings([row("lm-head")])] == ["No pos-prem probe was fitted."]


@pytest.mark.parametrize(
    ("spread", "accurate", "words"),
    [
        (0.0, ["ccr"], "ccr is steadier"),
        (0.0, ["ccs"], "not judged"),
        (0.05, ["ccr"], "Neither"),
        (0.2, ["ccs"], "ccs is steadier"),
    ],
)
def test_stability_over_starts(spread, accurate, words):
    rows = {"method": ["ccr", "ccs"], "spread": [spread, 0.06], "seeds": 30, "steps": 1000}
    (worded,) = stability_findings(pl.DataFrame(rows), accurate)
    assert words in worded.claim


def edit(effect, **changes):
    naming = {"method": "lr", "strength": 1.0, "layer": 9, "layers": [2, 3], "source_layer": 3}
    sizes = {"effect": effect, "low": effect - abs(effect) / 5, "high": effect + abs(effect) / 5}
    rest = {"effect_added": effect, "chance": 0, "source_accuracy_low": 0.8}
    return naming | sizes | rest | {"n": 40, "controls": 20} | changes


@pytest.mark.parametrize(
    ("test", "words"),
    [
        (edit(0.1), "At strength 1, moving a premise along lr moves its hypothesis as predicted"),
        (edit(-0.1), "the wrong way"),
        (edit(0.1, chance=0.11), "no clear effect"),
        (edit(0.1, effect_added=-0.1), "no clear effect"),
        (edit(0.1, low=-0.01), "no clear effect"),
        (edit(0.001), "no clear effect"),
        (edit(0.1, low=None, high=None), "not testable"),
        (edit(0.0), "layer 3 in layers 2, 3, at strength 1"),
        (edit(0.1, source_accuracy_low=0.45), "not clearly better than chance for lr"),
        (edit(0.1, source_accuracy_low=0.0), "not clearly better than chance for lr"),
    ],
)
def test_an_effect_must_be_large_go_both_ways_and_beat_its_controls(test, words):
    (worded,) = intervention_findings([test])
    assert words in f"{worded.claim} {worded.evidence}"


def test_a_run_from_before_the_tests_gets_no_verdict(tmp_path):
    store = farm.Store(shutil.copytree(ROOT / "tests/formats/1/store", tmp_path / "store"))
    (worded,) = findings(store.sql).values()
    assert [f.claim for f in worded] == [
        "This run has no tests against noise, so nothing is claimed."
    ]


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
            assert "direction of layer 2 in layers 2, at strength" in part[-1].evidence
            assert "at layer 3, against" in part[-1].evidence


def test_own_data_names_only_compared_controls_and_blames_no_test_file(farmed):
    words = [
        f.evidence for cell in classify.CHAPTER.findings(farmed.store.sql).values() for f in cell
    ]
    controls = [part for part in words if part.startswith("Their AUROC")]
    assert len(controls) == 3
    assert all("bag-of-words" in part and "lm-head" not in part for part in controls)
    assert set() < set(farmed.store.sql(classify.ERRORS.sql)["dataset"]) <= {*"abc", "buried"}
