"""What each released format holds opens whole. The folders in formats/ are never written again."""

import json
import shutil

import numpy as np
import pytest

import farm
from farm.models.fingerprints import hash_weights
from tests.helpers import ROOT, command, contents, write_csv

pytestmark = pytest.mark.parametrize(
    "kept", sorted(ROOT.glob("tests/formats/*")), ids=lambda path: path.name
)


def test_a_store_shows_all_that_it_showed(kept, tmp_path):
    """For each column of each view, views.json has a count, and a sum or a greatest value."""
    store = farm.Store(shutil.copytree(kept / "store", tmp_path / "store"))
    assert store.verify().is_empty()
    for view, expected in json.loads((kept / "views.json").read_bytes()).items():
        actual = store.sql(f"SELECT {', '.join(expected)} FROM {view}").row(0)
        assert list(actual) == pytest.approx(list(expected.values())), view
    assert store.sql("SELECT DISTINCT model_loads FROM runs").rows() == [(None,)]
    assert "Probes on your data" in farm.write_report(store, tmp_path / "report.html").read_text()
    assert list(contents(store.path).values()) == [
        (kept / "store" / path.relative_to(store.path)).read_bytes()
        for path in contents(store.path)
    ]


@pytest.fixture
def sweep(kept, tmp_path):
    """The sweep that wrote the kept store, over a copy of that and of its model."""
    store = farm.Store(shutil.copytree(kept / "store", tmp_path / "store"))
    shutil.copytree(kept / "hub", tmp_path / "hub")
    rows = store.sql(
        "SELECT text, label FROM prompts WHERE dataset = 'cities' ORDER BY example_id::INT"
    )
    cities = write_csv(tmp_path / "cities.csv", rows.to_dicts())
    settings = json.loads(store.sql("SELECT settings FROM runs").item())
    classify, truth, *others = settings["studies"]
    as_then = {"scale_free": False, "intervene": truth["intervene"] | {"controls": 1}}
    studies = [classify | {"files": cities}, truth | as_then, *others]
    (path := tmp_path / "kept.yaml").write_text(
        json.dumps(settings | {"store": "store", "studies": studies}, default=str)
    )
    return path


def test_its_keys_still_find_every_clean_vector_answer_and_fine_tune(sweep, monkeypatch):
    """A plan has only stand-ins for the directions of edits, so the next test covers those."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(sweep.parent / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    costs = farm.plan(sweep, gpu=False)
    assert costs.select("tokens", "steps").rows() == [(0, 0)] * 3
    assert costs["vectors_stored"].min() > 0


@pytest.mark.slow
def test_its_sweep_computes_no_vector_answer_or_fine_tune_again(sweep):
    """Fits are keyed by today's code, so an edit along a direction that has moved is a new edit."""
    path = sweep.parent / "store"
    before = {kind: contents(path / kind) for kind in ("activations", "answers", "finetunes")}
    offline = {"HF_HUB_CACHE": str(sweep.parent / "hub"), "HF_HUB_OFFLINE": "1"}
    ran = command("farm", "run", sweep, env=offline | {"CUDA_VISIBLE_DEVICES": ""})
    assert ran.returncode == 0, ran.stderr
    old, new = farm.Store(path).sql("FROM runs ORDER BY started").to_dicts()
    both = farm.Store(path, runs=[old["run"], new["run"]])
    moved = both.sql(
        "SELECT name, key, unnest(r.layers) AS layer FROM stored.edited_reads r JOIN edits e "
        "USING (edit_id) WHERE direction NOT IN (SELECT direction FROM edits WHERE run = ?)",
        [old["run"]],
    ).unique()
    # Which of the directions keep every bit depends on the processor.
    then, now = (
        np.array(
            both.sql("SELECT direction FROM edits WHERE run = ?", [run["run"]])[
                "direction"
            ].to_list()
        )
        for run in (old, new)
    )
    gaps = np.linalg.norm(now[:, None] - then, axis=2).min(axis=1) / np.linalg.norm(now, axis=1)
    assert gaps.max() < 1e-3
    assert (new["vectors_computed"], new["steps_trained"]) == (len(moved), 0)
    assert contents(path / "activations").items() >= before.pop("activations").items()
    assert {kind: contents(path / kind) for kind in before} == before
    assert both.verify().is_empty()


def test_a_fine_tune_has_the_hash_that_it_is_stored_under(kept):
    (weights,) = kept.glob("store/finetunes/*/*/")
    assert hash_weights(weights) == weights.name


def test_a_probe_scores_as_it_did(kept, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(kept / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    probe = farm.Probe.load(kept / "probe")
    rows = farm.Store(kept / "store").sql(
        "SELECT text, score FROM scores JOIN prompts USING (run, study, dataset, example_id) "
        "WHERE probe_id = ?",
        [probe.card.probe_id],
    )
    assert len(rows) == 60
    assert probe.score(rows["text"]) == pytest.approx(rows["score"].to_list(), abs=1e-3)
