"""`farm score --out`, on a real Ray."""

import gzip
import json
import os

import numpy as np
import polars as pl
import pytest
import torch

import farm
from farm.cluster import corpus
from farm.corpus import survey
from farm.store.storage import Storage
from tests import tiny
from tests.helpers import buried_rows, contents, write_csv, write_jsonl
from tests.monitor.made_up import exported

ROWS = buried_rows(60)

pytestmark = pytest.mark.usefixtures("embedded_ray")


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(survey, "FIRST_PART", 500)


@pytest.fixture
def probe(tmp_path, model_folder):
    return exported(tmp_path / "probe", model_folder, "attention", threshold=0.5)


def test_all_formats_and_several_probes_in_one_pass_and_a_second_run_resumes(
    tmp_path, model_folder, probe, cli
):
    (folder := tmp_path / "in").mkdir()
    write_csv(folder / "a.csv", ROWS[:20])
    pl.DataFrame(ROWS[20:40]).with_columns(score=1.5).write_parquet(
        folder / "b.parquet", row_group_size=7
    )
    lines = "".join(json.dumps(row | {"more": [1]}) + "\n" for row in ROWS[40:])
    (folder / "c.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "empty.jsonl").touch()
    other = exported(tmp_path / "other", model_folder, "single", "last", layer=1)
    command = ("score", probe, folder, "--probe", other, "--out", out := tmp_path / "out")
    printed = cli(*command).out
    scored = pl.read_parquet(out / "*.parquet")
    assert scored.columns == [
        *("text", "label", "group", "score", "more", "file", "row"),
        *("score_probe", "flagged_probe", "score_other", "error"),
    ]
    assert scored["row"].to_list() == [*range(1, 21)] * 3
    assert scored["group"].to_list() == [str(row["group"]) for row in ROWS]
    for one in (probe, other):
        expected = farm.Probe.load(one).score(ROWS)
        assert scored[f"score_{one.name}"].to_numpy() == pytest.approx(expected, abs=1e-4)
    assert f"flagged_probe: {(scored['score_probe'] > 0.5).sum()} rows" in printed

    parts = sorted(out.glob("*.parquet"))
    parts[1].unlink()
    parts[-1].write_bytes(parts[-1].read_bytes()[:-9])
    kept = parts[0].stat().st_mtime_ns
    write_csv(folder / "0.csv", ROWS[:2])
    again = farm.score([probe, other], f"{folder}/*", out)
    assert again.read().head(60).equals(scored)
    assert (again.rows, parts[0].stat().st_mtime_ns) == (62, kept)
    assert 0 < again.rows_reused < 60

    before = contents(out)
    assert "An earlier run had done 62" in cli(*command).out
    assert "other probes, models or options" in cli(*command, "--truncate").status
    write_csv(folder / "d.csv", [{"text": "a", "new": 1}])
    assert "d.csv has other columns" in cli(*command).status
    os.utime(folder / "a.csv", (0, 0))
    assert "a.csv has changed" in cli(*command).status
    assert "holds other files" in cli("score", probe, folder / "d.csv", "--out", other).status
    assert contents(out) == before


def test_a_bad_row_gets_an_error_and_stops_nothing(tmp_path):
    network = tiny.network()
    network.model.embed_tokens.weight.data[tiny.tokenizer().convert_tokens_to_ids("Z")] = torch.nan
    probe = exported(tmp_path / "probe", tiny.save(tmp_path / "model", network), threshold=0.0)
    bad = ['{"text": ', '{"text": " "}', '{"other": 1}', '{"text": "aZa"}', '{"text": [1]}']
    bad.append(json.dumps({"text": "x" * 9000}))
    good = [json.dumps(row) for row in ROWS[: len(bad)]]
    lines = [line for pair in zip(bad, good, strict=True) for line in pair]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    done = farm.score(probe, path, tmp_path / "out", tokens=True)
    rows = done.read()
    assert (done.rows, done.errors) == (12, 6)
    words = ["not JSON", "is empty", "is empty", "NaN", "is not text", "--truncate"]
    assert all(word in error for word, error in zip(words, rows["error"][::2], strict=True))
    assert rows[::2].select("score", "flagged", "tokens").null_count().row(0) == (6, 6, 6)
    assert rows["score"][1::2].to_numpy() == pytest.approx(farm.Probe.load(probe).score(ROWS[:6]))
    assert rows["tokens"][1::2].list.join("").to_list() == [row["text"] for row in ROWS[:6]]


@pytest.mark.slow
def test_from_s3_to_s3_on_another_model(tmp_path, bucket, probe, monkeypatch):
    monkeypatch.setattr(corpus, "SMALL_BYTES", 0)
    storage = Storage(f"{bucket}/corpus")
    storage.write_bytes("in/a.jsonl", write_jsonl(tmp_path / "a", ROWS[:9]).read_bytes())
    storage.write("in/deep/b.parquet", pl.DataFrame(ROWS[9:20]).to_arrow())
    storage.write_bytes("in/.old/a.jsonl", (tmp_path / "a").read_bytes())
    tuned = tiny.save(tmp_path / "tuned", tiny.network(seed=1))
    done = farm.score(probe, f"{storage.root}/in/**/*", f"{storage.root}/out", on_model=tuned)
    here = farm.Probe.load(probe, on_model=tuned).score_file(f"{storage.root}/in")
    rows = done.read()
    assert (len(rows), len(here), set(rows["on_model"])) == (20, 9, {str(tuned)})
    assert rows["score"][:9].to_numpy() == pytest.approx(here["score"].to_numpy(), abs=1e-4)
    assert not np.allclose(here["score"], farm.Probe.load(probe).score(ROWS[:9]), atol=0.01)


def test_flags_that_do_not_go_together_are_refused(tmp_path, model_folder, probe, cli):
    score = ("score", probe, write_csv(tmp_path / "a.csv", ROWS))
    assert "Add --out" in cli(*score, "--gpus", 1).status
    assert "Leave out --out" in cli(*score, "--out", tmp_path / "o", "--html", "a.html").status
    assert "ends in .html" in cli(*score, "--html", tmp_path / "a.csv").status
    other = exported(tmp_path / "other", tiny.save(tmp_path / "m", tiny.network(seed=1)))
    assert "runs another model" in cli(*score, "--probe", other, "--out", tmp_path / "o").status
    assert not (tmp_path / "o").exists()
