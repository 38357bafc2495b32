"""From `farm probe` with the methods that pool over tokens, to a threshold and a page."""

import json

import numpy as np
import polars as pl
import pytest
import torch

import farm
from farm.exported.card import Card
from tests import tiny
from tests.helpers import UNRULY_NAME, buried_rows, write_csv

METHODS = ["rolling-mean", "attention", "rolling-attention"]
ROWS = buried_rows(400)

pytestmark = pytest.mark.usefixtures("embedded_ray")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitor")
    tiny.save(folder / "tuned", tiny.network(seed=1))
    write_csv(folder / "rows.csv", ROWS)
    return folder


@pytest.fixture(scope="module")
def outcome(folder, model_folder):
    keys = {"methods": ["lr", *METHODS], "on_model": folder / "tuned"}
    return farm.probe(folder / "rows.csv", model_folder, store=folder / "store", **keys)


def stored_scores(store, probe, dataset="rows"):
    query = "FROM scores WHERE probe_id = ? AND dataset = ? ORDER BY example_id::INT"
    return store.sql(query, [probe.card.probe_id, dataset])


def test_they_read_all_tokens_at_middle_layers_and_get_what_other_methods_get(outcome):
    query = "SELECT method, position, list(layer ORDER BY layer) FROM probes GROUP BY ALL"
    places = set(outcome.store.sql(query).with_columns(pl.nth(2).list.len()).rows())
    assert {("lr", "last", 3), ("random", "all", 2), *((m, "all", 2) for m in METHODS)} <= places
    assert ("lr", "all", 2) not in places
    own = outcome.store.sql("FROM held_out WHERE tested_on = 'rows' AND position = 'all'")
    for method in METHODS:
        (row,) = own.filter(method=method).to_dicts()
        assert row["auroc_low"] > 0.5
        assert len(row["compared"]) == 5
    assert len(outcome.store.sql("FROM trials WHERE method = 'rolling-mean' AND layer = 2")) == 11


@pytest.mark.parametrize("method", METHODS)
def test_the_farm_score_a_corpus_job_and_attach_agree(outcome, method, folder, tmp_path, cli):
    probe = farm.Probe.load(out := farm.export(outcome.store, tmp_path / "probe", method=method))
    scores = stored_scores(outcome.store, probe)["score"].to_numpy()
    expected = pytest.approx(scores, abs=1e-3 * scores.std())
    printed = json.loads(cli("score", out, folder / "rows.csv", "--format", "json").out)
    assert [row["score"] for row in printed] == expected
    assert (
        farm.score(out, folder / "rows.csv", tmp_path / "out").read()["score"].to_numpy()
        == expected
    )
    vectors, rows = outcome.store.activations(
        layer=probe.card.layer, position="all", dataset="rows"
    )
    assert probe(vectors, lengths=rows["example_id"].rle().struct["len"].to_list()) == expected
    network, cache = tiny.network(), None
    with probe.attach(network) as watch:
        for token in tiny.tokenizer().encode(ROWS[3]["text"]):
            cache = network(torch.tensor([[token]]), past_key_values=cache).past_key_values
    assert watch.scores == pytest.approx(scores[3:4], abs=1e-3 * scores.std())


@pytest.mark.parametrize("method", ["lr", "attention"])
def test_test_rows_are_scored_on_the_other_model_and_marked(outcome, method, folder, tmp_path):
    out = farm.export(outcome.store, tmp_path / "probe", method=method)
    probe = farm.Probe.load(out, on_model=folder / "tuned")
    own, other = (stored_scores(outcome.store, probe, name) for name in ("rows", "rows on tuned"))
    assert other["example_id"].equals(own.filter(split="test")["example_id"])
    expected = probe.score([ROWS[int(number) - 1] for number in other["example_id"]])
    assert other["score"].to_numpy() == pytest.approx(expected, abs=1e-3 * expected.std())
    marked = outcome.store.sql("SELECT dataset, on_model FROM files WHERE is_test_file").rows()
    assert marked == [("rows on tuned", str(folder / "tuned"))]
    assert "rows on tuned" in next(iter(outcome.headlines().values()))["tested_on"]
    assert set(probe.score_file(folder / "rows.csv")["on_model"]) == {str(folder / "tuned")}


def test_a_plan_counts_what_the_run_computed(outcome, tmp_path):
    planned = farm.plan(outcome.sweep, store=tmp_path, gpu=False)
    assert planned["vectors"].item() == outcome.record.counts.vectors_computed


def test_rates_by_length_and_shaded_errors_are_those_of_the_scores(outcome):
    store = outcome.store
    expected = store.sql("""
        SELECT probe_id, if(length(text) > 64, 128, 64),
            avg((score > threshold)::INT) FILTER (s.label = 1),
            avg((score > threshold)::INT) FILTER (s.label = 0)
        FROM held_out h JOIN scores s USING (probe_id) JOIN prompts USING (dataset, example_id)
        WHERE s.split = 'test' AND dataset = tested_on AND dataset = 'rows' AND method = 'attention'
        GROUP BY ALL ORDER BY ALL""")
    actual = store.sql("""
        SELECT probe_id, characters, recall, false_positive_rate FROM by_length
        WHERE method = 'attention' AND tested_on = 'rows' ORDER BY ALL""")
    assert (len(actual), actual.rows()) == (2, expected.rows())
    errors = store.sql("""
        SELECT e.*, text, threshold FROM token_errors e JOIN prompts USING (dataset, example_id)
        JOIN held_out h USING (probe_id) WHERE method = 'attention' AND tested_on = 'rows'""")
    assert len(errors) > 2
    assert errors["tokens"].list.join("").equals(errors["text"], check_names=False)
    assert errors["token_scores"].list.sum().to_numpy() == pytest.approx(errors["score"], abs=1e-3)
    assert ((errors["score"] > errors["threshold"]) != (errors["label"] == 1)).all()
    page = outcome.report.read_text()
    assert all(words in page for words in ("false alarms by length", "token by token", "rgb(213"))
    assert page.count(": tables and figures</h2>") == 1


def test_a_threshold_is_set_on_benign_rows_and_measured_on_others(outcome, tmp_path, cli):
    new = [{"text": row["text"]} for row in buried_rows(398, seed=1)[::2]]
    splits = outcome.store.sql(
        "SELECT text, split FROM prompts WHERE dataset = 'rows' AND label = 0"
    )
    known = [{"text": splits.filter(split=name)["text"][0]} for name in ("train", "test")]
    path, out = write_csv(tmp_path / "benign.csv", new + known), tmp_path / "probe"
    export = ("export", "--store", outcome.store.path, "--method", "attention", "--out", out)
    assert "needs 999 groups of rows in" in cli(*export, "--calibrate", path, "--fpr", 0.001).status
    labelled = write_csv(tmp_path / "labelled.csv", ROWS)
    assert 'row 2: its "label" is positive' in cli(*export, "--calibrate", labelled).status
    result = cli(*export, "--calibrate", path, "--fpr", 0.05)
    assert "1 rows of" in result.err
    assert "On the test rows of its own files" in result.err
    (card, _), probe = Card.read(out), farm.Probe.load(out)
    assert (probe.score(new + known[1:]) > card.threshold).sum() == 9
    assert (card.calibration.file, card.calibration.groups) == (str(path), 200)
    test = stored_scores(outcome.store, probe).filter(split="test")
    measured, recall = card.calibration.test, card.calibration.test.recall
    assert measured.negatives == (test["label"] == 0).sum() - 1
    assert card.calibration.other_files["rows on tuned"].negatives == measured.negatives
    assert recall.low < recall.value == (test.filter(label=1)["score"] > card.threshold).mean()


def test_a_page_shades_each_token_and_escapes_it(outcome, tmp_path, cli):
    out = farm.export(outcome.store, tmp_path / "probe", method="rolling-attention", fpr=0.2)
    path = write_csv(tmp_path / "new.csv", [{"text": UNRULY_NAME}, {"text": "in Korea"}])
    result = cli("score", out, path, "--html", tmp_path / "page.html", "--format", "json")
    assert list(json.loads(result.out)[0]) == ["text", "score", "flagged"]
    page, probe = (tmp_path / "page.html").read_text(), farm.Probe.load(out)
    scored = probe.score_file(path, tokens=True)
    assert page.count("<span title=") == scored["tokens"].list.len().sum()
    assert "&lt;" in page
    assert "><</span>" not in page
    assert np.allclose(scored["token_scores"].list.max(), scored["score"])
    with pytest.raises(farm.FarmError, match="has no direction"):
        probe.steer("a", 1)
    with pytest.raises(farm.FarmError, match="`lengths`"):
        probe(np.zeros((3, tiny.WIDTH)))


def test_a_position_without_every_token_is_refused():
    with pytest.raises(farm.FarmError, match="attention pools over tokens"):
        farm.Sweep.of_files("a.csv", "lab/m", methods="attention", positions="last")
