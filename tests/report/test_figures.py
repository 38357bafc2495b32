"""The figures of scores against scikit-learn, and the files of `farm report --figures`."""

import json
import re
import shutil

import altair as alt
import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_curve

import farm
from farm.report.figure_files import figure_files
from farm.report.parts import ranged
from farm.studies.classify.report.score_figures import BINS, HISTOGRAMS, ROC, STEPS
from tests.helpers import ROOT, contents
from tests.scored_store import scored_store


def scores(count, digits=12):
    """A tenth of the rows are positive. The file "benign" has none, and "own" has an outlier."""
    random = np.random.default_rng(0)
    label = (random.random(count) < 0.1).astype(int)
    score = (random.normal(size=count) + 2 * label - 5).round(digits)
    own = pl.DataFrame({"dataset": "own", "split": "test", "label": label, "score": score})
    own[0, "score"] = 1e6
    validation = {"split": "validation", "label": [0, 0, 1], "score": [-6.0, -4.0, -3.0]}
    benign = own.tail(40).filter(label=0).with_columns(dataset=pl.lit("benign"))
    return pl.concat(
        [own, pl.DataFrame({"dataset": "own"} | validation), benign], how="vertical_relaxed"
    )


@pytest.fixture(scope="module", params=[(300, 12), (300, 0), (1_000_000, 12)], ids=str)
def scored(request, tmp_path_factory):
    """The threshold is -4, and scores with no digits tie with it."""
    rows = scores(*request.param)
    return scored_store(tmp_path_factory.mktemp("store"), rows), rows.filter(split="test")


def test_the_roc_curve_is_a_thinned_copy_of_the_whole_one(scored):
    store, rows = scored
    own, drawn = rows.filter(dataset="own"), store.sql(ROC.sql).sort("flagged")
    assert drawn["tested_on"].unique().to_list() == ["own"]
    assert len(drawn) <= 4 * STEPS + 3
    fpr, recall, _ = roc_curve(own["label"], own["score"], drop_intermediate=False)
    along = (drawn["fpr"] + drawn["value"]).to_numpy()
    assert np.interp(along, fpr + recall, fpr) == pytest.approx(drawn["fpr"].to_numpy())
    assert np.abs(np.interp(fpr + recall, along, drawn["fpr"]) - fpr).max() <= 1 / STEPS
    assert along[[0, -1]].tolist() == [0, 2]
    at_threshold = [(own.filter(label=label)["score"] > -4).mean() for label in (0, 1)]
    assert drawn.filter("is_threshold").select("fpr", "value").rows() == [
        pytest.approx(at_threshold)
    ]


def test_histograms_hold_every_row_on_its_side_of_the_threshold(scored):
    store, rows = scored
    drawn = store.sql(HISTOGRAMS.sql)
    assert len(drawn) <= 3 * (BINS + 2)
    assert drawn["threshold"].unique().to_list() == [-4]
    for name, label in [("own", 0), ("own", 1), ("benign (test file)", 0)]:
        bars = drawn.filter(tested_on=name, label=f"label {label}")
        actual = rows.filter(dataset=name.split()[0], label=label)["score"]
        assert bars.filter(pl.col("above") >= -4)["n"].sum() == (actual > -4).sum()
        assert bars.filter(pl.col("up_to") <= -4)["n"].sum() == (actual <= -4).sum()
        assert bars["value"].to_numpy() == pytest.approx(bars["n"].to_numpy() / len(actual))
    assert drawn["up_to"].max() < 10, "One outlier must not squeeze the other rows into one bar."


def test_a_value_with_no_interval_is_worded_alone():
    assert ranged({"a": 0.5, "a_low": None, "a_high": None}, "a") == "0.50"
    assert ranged({"a": 0.5, "a_low": 0.0, "a_high": 0.75}, "a") == "0.50 (0.00 to 0.75)"


@pytest.fixture
def kept(tmp_path):
    return farm.Store(shutil.copytree(ROOT / "tests/formats/1/store", tmp_path / "store"))


def test_each_figure_gets_its_unrounded_rows_and_a_valid_specification(kept, tmp_path, cli):
    folder, page = tmp_path / "new" / "figures", tmp_path / "new" / "report.html"
    assert cli("report", "--store", kept.path, "--out", page, "--figures", folder).status == 0
    names = re.findall(r'<figure id="(.*?)">', page.read_text())
    assert {"roc", "histograms", "layers"} < set(names)
    expected = {name + suffix for name in names for suffix in (".csv", ".vl.json")}
    assert {path.name for path in folder.iterdir()} == expected
    assert pl.read_csv(folder / "roc.csv").rows() == kept.sql(ROC.sql).rows()
    for name in ("roc", "layers"):
        alt.VConcatChart.validate(json.loads((folder / f"{name}.vl.json").read_bytes()))


@pytest.mark.parametrize("name", ["mine", "mine/roc.csv"])
def test_nothing_is_written_if_the_folder_is_in_use(kept, tmp_path, cli, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/roc.csv").write_text("kept")
    before, out = contents(tmp_path), tmp_path / "report.html"
    result = cli("report", "--store", kept.path, "--out", out, "--figures", tmp_path / name)
    assert "is not an empty folder" in result.status
    assert contents(tmp_path) == before


def test_a_stored_chapters_figures_get_plain_distinct_names():
    spec = {"vconcat": [{"data": {"values": [{"value": 0.5, "layers": [1, 2]}]}}]}
    figures = [({"name": n, "title": "", "caption": ""}, spec) for n in ("a/b", "A.b")]
    files = dict(figure_files([{"figures": figures}], {}))
    assert list(files) == ["a-b.csv", "a-b.vl.json", "a-b-2.csv", "a-b-2.vl.json"]
    assert files["a-b.csv"] == 'value,layers\n0.5,"[1, 2]"\n'
