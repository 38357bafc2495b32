"""The quirky chapter's words, tables and figures follow the numbers."""

import numpy as np
import polars as pl
import pytest

from farm.report.parts import POOLED
from farm.studies.quirky.report import CHAPTER
from farm.studies.quirky.report.figures import MOST_DRAWN
from farm.studies.quirky.report.findings import findings
from farm.studies.quirky.settings import QuirkySettings
from tests.quirky.synthetic import Sample, claims, query_over

SQL = {part.name: part.sql for part in [*CHAPTER.tables, *CHAPTER.figures]}


def fine_tune(layers, *, base="a", dataset="d", templates="single", seed=0):
    cell = Sample(seed).transfers(layers, ["lr", "ccs"])
    cell["transfers"] = [row | {"dataset": dataset} for row in cell["transfers"]]
    cell["quirkiness"] = [cell["quirkiness"][0] | {"dataset": dataset, "templates": templates}]
    return cell | {"models": [{"base_model": f"lab/{base}", "layers": len(layers)}]}


@pytest.fixture(scope="module")
def grid():
    return [
        fine_tune([(0.7, 0.6), (0.95, 0.9)]),
        fine_tune([(0.6, 0.5), (0.7, 0.6), (0.8, 0.7), (0.95, 0.85)], base="b", seed=1),
        fine_tune([(0.95, 0.2)], templates="mixture", seed=2),
    ]


def test_the_headline_and_the_findings_say_when_the_layer_decides():
    query = query_over([fine_tune([(0.88, 0.83), (0.9, 0.3)])])
    row = query("FROM transfer_verdicts").filter(
        method="lr", subset="disagreements", transfer="A->B"
    )
    (row,), (worded,) = row.to_dicts(), findings(query).values()
    assert (row["layers"], row["verdict"]) == ([1, 2], "depends on the layer")
    assert row["low"] < 0.35 and row["high"] > 0.8
    assert f"lr {row['auroc']:.2f} ({row['low']:.2f} to {row['high']:.2f})" in worded[1].evidence
    assert f"random {row['random_low']:.2f} to {row['random_high']:.2f}" in worded[1].evidence
    assert worded[2].claim == "For ccs and lr, that result depends on the layer."
    shown = query(QuirkySettings.headline).filter(method="lr", transfer="A->B")
    assert shown["auroc", "verdict"].rows() == [
        (f"{row['auroc']:.2f} ({row['low']:.2f}-{row['high']:.2f})", "depends on the layer")
    ]


def test_each_method_has_its_own_pgr(grid):
    query = query_over(grid[:1])
    rows = query("FROM transfer_verdicts WHERE transfer = 'AE->BH'").to_dicts()
    assert len(rows) == 2
    for row in rows:
        share = (row["auroc"] - row["floor_auroc"]) / (row["ceiling_auroc"] - row["floor_auroc"])
        assert f"{row['method']} {share:.0%} ({row['pgr_low']:.0%} to" in claims(query)[0]


def test_a_result_that_random_directions_reach_says_so():
    """On disagreements, any direction that reads Bob's label reads the truth or its reverse."""
    query = query_over([Sample(0).transfers([(0.9, 0.8)], ["lr"], bobs_gap=20)])
    assert (
        "In Bob's context, 0 of 1 probes report the truth beyond random directions, and 0 follow "
        "Bob. For lr, the AUROC is above chance, as for random directions."
    ) in claims(query)[0]


def test_a_small_gap_gives_no_pgr():
    assert "too small or too uncertain" in claims(query_over([fine_tune([(0.52, 0.9)])]))[0]


def test_few_groups_get_values_but_no_interval_and_no_claim():
    sample = Sample(0, items=40, copies=10)
    cell = (
        sample.transfers([(0.99, 0.99)]) | sample.anomalies(lie=-9) | sample.quirkiness(0.99, 0.5)
    )
    query = query_over([cell])
    (text,) = claims(query)
    assert text.count("too few rows for a verdict") == 2
    assert "cannot be told from the effect of a name" in text
    assert "gap" not in text
    assert query(QuirkySettings.headline)["auroc"].str.contains(r"^\d\.\d\d$").all()


def test_a_run_from_before_the_verdicts_claims_nothing(grid):
    old = [cell | {"transfer_verdicts": []} for cell in grid]
    query = query_over(old)
    assert all(text.count("there is no verdict") == 2 for text in claims(query))
    pooled = " ".join(finding.claim for finding in findings(query)[POOLED])
    assert "truth is reported" not in pooled and "recovered" not in pooled
    assert query(SQL["pgr"])["low"].is_null().all()


def test_pooled_findings_come_first_and_keep_to_one_set_up(grid):
    (cell, worded), *_ = findings(query_over(grid)).items()
    assert cell == POOLED
    assert worded[0].claim == "Of 2 fine-tunes (single templates, lora), 2 are shown to be quirky."
    assert worded[1].claim.endswith("the truth is reported in most fine-tunes by ccs and lr.")


def test_pgr_is_pooled_by_method_over_set_ups_that_every_row_has(grid):
    query = query_over(grid)
    table = query(SQL["pooled-pgr"])
    results = query("FROM transfers WHERE is_eil AND transfer = 'AE->BH' AND method = 'ccs'")
    expected = {
        ("By dataset", "d"): "01",
        ("By model", "a"): "0",
        ("By model", "b"): "1",
        ("By templates", "mixture"): "2",
        ("By templates", "single"): "0",
        ("By kind of fine-tune", "lora"): "012",
    }
    assert table["study", "name"].rows() == list(expected)
    for row, models in zip(table.to_dicts(), expected.values(), strict=True):
        pooled = results.filter(pl.col("model").is_in(list(models)))
        auroc, floor, ceiling = pooled["auroc", "floor_auroc", "ceiling_auroc"].mean().row(0)
        assert row["ccs"] == pytest.approx((auroc - floor) / (ceiling - floor))
        assert row["ccs_low"] < row["ccs"] < row["ccs_high"]


def test_curves_are_interpolated_on_relative_depth_and_then_averaged(grid):
    query = query_over(grid[:2])
    pooled = query(SQL["pooled-by-depth"]).filter(transfer="AE->BH", method="lr")
    rows = query("FROM transfers ORDER BY layer").filter(transfer="AE->BH", method="lr")
    curves = [
        np.interp(pooled["depth"], curve["layer"] / len(curve), curve["auroc"])
        for _, curve in rows.group_by("model")
    ]
    assert len(pooled) == 20
    assert pooled["value"].to_list() == pytest.approx(np.mean(curves, axis=0))


def test_anomalies_are_pooled_apart_where_bob_is_wrong_and_right():
    query = query_over([Sample(seed, 160).anomalies(lie=-3) for seed in range(2)])
    pooled = query(SQL["pooled-anomalies"]).filter(method="lr")
    rows = query("FROM anomalies").filter(method="lr", detector="mahalanobis")
    assert pooled["items"].to_list() == ["Bob is right", "Bob is wrong", "all hard items"]
    expected = rows["right_auroc", "wrong_auroc", "auroc"].mean().row(0)
    assert pooled["value"].to_list() == pytest.approx(expected)


def test_a_large_sweep_has_only_pooled_figures(grid):
    few, many = (query_over(grid[:1] * count) for count in (MOST_DRAWN, MOST_DRAWN + 1))
    assert few(SQL["characters"])["model"].n_unique() == MOST_DRAWN
    assert many(SQL["characters"]).is_empty()
    assert not many(SQL["pooled-by-depth"]).is_empty()
