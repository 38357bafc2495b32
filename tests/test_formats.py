"""What each released format holds opens whole. The folders in formats/ are never written again."""

import json
import shutil

import pytest

import farm
from farm.models.fingerprints import hash_weights
from tests.helpers import ROOT, contents

pytestmark = pytest.mark.parametrize(
    "kept", sorted(ROOT.glob("tests/formats/*")), ids=lambda path: path.name
)


def test_a_store_shows_all_that_it_showed(kept, tmp_path):
    """For each column of each view, views.json has a count, and a sum or a greatest value."""
    store = farm.Store(shutil.copytree(kept / "store", tmp_path / "store"))
    assert store.verify().is_empty()
    for view, expected in json.loads((kept / "views.json").read_bytes()).items():
        found = store.sql(f"SELECT {', '.join(expected)} FROM {view}").row(0)
        assert list(found) == pytest.approx(list(expected.values())), view
    assert store.sql("SELECT DISTINCT model_loads FROM runs").rows() == [(None,)]
    assert "Probes on your data" in farm.write_report(store, tmp_path / "report.html").read_text()
    assert list(contents(store.path).values()) == [
        (kept / "store" / path.relative_to(store.path)).read_bytes()
        for path in contents(store.path)
    ]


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
