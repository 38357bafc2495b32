"""`farm probe`, `export`, `score` and `steer`, on a real Ray."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoTokenizer

import farm
from farm.api.sweep_names import name_in_store
from farm.errors import printable_lines
from farm.models.tokens import Tokenizer
from farm.store.runs import Run
from farm.store.storage import Storage
from tests import tiny
from tests.classify.test_rows import chats
from tests.helpers import ROOT, labelled_rows, write_csv, write_jsonl

METHODS = ["lr", "mean-diff", "lda", "lr-pair", "mean-diff-pair", "ccs", "ccr", "crc"]
POSITIONS = ["last", "mean", "place", "all"]

pytestmark = pytest.mark.usefixtures("embedded_ray")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its model's features are offset by 100."""
    folder = tmp_path_factory.mktemp("classify")
    network = tiny.network(mlp_bias=True)
    network.model.layers[0].mlp.down_proj.bias.data[::4] += 100
    tiny.save(folder / "model", network)
    write_csv(folder / "cities.csv", labelled_rows("City", 300))
    return folder


@pytest.fixture(scope="module")
def store(folder):
    keys = {"methods": METHODS, "positions": POSITIONS, "answer_template": "{text}? {answer}."}
    keys["cross_validate"] = False
    outcome = farm.probe(
        folder / "cities.csv", folder / "model", store=folder / "store", layers=[1, 2], **keys
    )
    assert "auroc" in outcome._repr_html_()
    return outcome.store


@pytest.mark.parametrize(
    ("method", "position"), [*((m, "last") for m in METHODS), *(("lr", p) for p in POSITIONS[1:])]
)
def test_the_farm_sql_a_reloaded_probe_and_one_row_agree(
    store, folder, tmp_path, cli, method, position
):
    out = farm.export(store, tmp_path / "probe", method=method, position=position)
    probe = farm.Probe.load(out)
    rows = store.sql(
        """
        WITH v AS (
            SELECT a.* FROM activations a JOIN probes p USING (position, layer) WHERE probe_id = $1
        )
        SELECT any_value(score) AS farm, avg(coalesce(
            single_score(p, one.vector), pair_score(p, pos.vector, neg.vector))) AS sql
        FROM scores JOIN probes p USING (probe_id)
        JOIN (FROM v WHERE side = 'single') one USING (example_id)
        LEFT JOIN (FROM v WHERE side = 'pos') pos USING (example_id)
        LEFT JOIN (FROM v WHERE side = 'neg') neg USING (example_id)
        WHERE probe_id = $1 GROUP BY example_id ORDER BY example_id::INTEGER""",
        [probe.card.probe_id],
    )
    expected = pytest.approx(rows["farm"].to_numpy(), abs=1e-3 * rows["farm"].std())
    assert rows["sql"].to_numpy() == pytest.approx(rows["farm"].to_numpy(), abs=1e-6)
    assert probe.score(labelled_rows("City", 300)) == expected
    assert probe.score(labelled_rows("City")[7]) == probe.score(
        pl.DataFrame(labelled_rows("City")[7:8])
    )
    alone = write_csv(tmp_path / "one.csv", labelled_rows("City")[7:8])
    (row,) = json.loads(cli("score", out, alone, "--format", "json").out)
    assert list(row) == ["text", "label", "place", "score"]
    assert row["score"] == pytest.approx(rows["farm"][7], abs=1e-3 * rows["farm"].std())


def test_metrics_are_those_of_the_scores_and_the_choice_is_validations_best(store):
    for row in store.sql(
        "FROM results WHERE method IN ('lr', 'bag-of-words', 'lm-head')"
    ).to_dicts():
        rows = store.sql("FROM scores WHERE probe_id = ? AND split = 'test'", [row["probe_id"]])
        assert row["auroc"] == pytest.approx(roc_auc_score(rows["label"], rows["score"]))
        assert row["accuracy"] == pytest.approx(
            ((rows["score"] > 0) == (rows["label"] == 1)).mean()
        )
    gaps = store.sql(
        """
        SELECT max(value) - max(value) FILTER (chosen), max(t.auroc - value)
        FROM metrics m LEFT JOIN trials t USING (probe_id)
        WHERE split = 'validation' AND metric = 'auroc' GROUP BY m.method, m.position"""
    )
    assert gaps.max().to_numpy().max() < 1e-9


def test_a_probe_that_reads_only_the_tokens_is_told_so(store):
    (row,) = store.sql("FROM results WHERE method = 'lr' AND position = 'last'").to_dicts()
    assert row["auroc_low"] > 0.6
    assert "embeddings" in row["unbeaten"]
    assert "length" not in row["unbeaten"]
    assert len(store.sql("FROM controls WHERE probe_id = ?", [row["probe_id"]])) == 5
    assert (
        store.sql("SELECT DISTINCT extra->>'place' FROM prompts WHERE example_id = '3'").item()
        == "City 2"
    )


def test_export_lists_what_tells_probes_apart_and_overwrites_nothing(store, tmp_path, cli):
    export = ("export", "--store", store.path, "--out", tmp_path / "out")
    assert "--method lr --position mean  (--probe " in cli(*export).status
    assert "No probe that can be exported" in cli(*export, "--method", "random").status
    assert (
        "needs 99 groups of negative test" in cli(*export, "--method", "crc", "--fpr", 0.01).status
    )
    assert not (tmp_path / "out").exists()
    assert cli(*export, "--method", "crc").status == 0
    assert "is not an empty folder" in cli(*export, "--method", "ccs").status


def test_a_threshold_keeps_its_rate_and_token_scores_match(store, folder, tmp_path):
    probe = farm.Probe.load(farm.export(store, tmp_path, method="lr", position="mean", fpr=0.2))
    scored = probe.score_file(folder / "cities.csv", tokens=True)
    splits = store.sql("SELECT split FROM prompts WHERE side = 'single' ORDER BY example_id::INT")
    flagged = scored.hstack(splits).filter(split="test", label="0")["flagged"]
    assert flagged.sum() == int(0.2 * (len(flagged) + 1)) - 1
    assert scored["tokens"].list.join("").to_list() == scored["text"].to_list()
    assert scored["token_scores"].list.mean().to_numpy() == pytest.approx(
        scored["score"].to_numpy(), abs=1e-3
    )


def test_steering_is_a_plain_hook_in_gaps_between_the_labels(
    store, folder, tmp_path, cli, monkeypatch
):
    probe = farm.Probe.load(
        farm.export(store, tmp_path, method="mean-diff", position="last", layer=2)
    )
    vectors, rows = store.activations(layer=2, split="train", side="single")
    labels = rows["label"].to_numpy()
    gap = torch.tensor(vectors[labels == 1].mean(0) - vectors[labels == 0].mean(0))
    network = tiny.AutoModelForCausalLM.from_pretrained(folder / "model")

    def add(_block, _args, stream):
        stream[:, 1:] += 20 * gap

    tokens = tiny.tokenizer().encode("The city")
    start = len(tokens)
    with network.model.layers[1].register_forward_hook(add), torch.no_grad():
        while len(tokens) < start + 6 and tokens[-1]:
            tokens.append(int(network(torch.tensor([tokens])).logits[0, -1].argmax()))
    words = tiny.tokenizer().decode(tokens[start:], skip_special_tokens=True)
    printed = cli("steer", tmp_path, "The city", "--strength", 20, "--max-tokens", 6).out
    assert printed == printable_lines(words) + "\n"
    monkeypatch.setattr(Tokenizer, "decode", lambda _, tokens: tokens)
    expected = tokens[start:]
    assert (
        probe.steer("The city", 20, max_tokens=6)
        == expected
        != probe.steer("The city", 0, max_tokens=6)
    )


def test_a_long_text_is_scored_only_if_it_may_lose_its_start(store, tmp_path, cli):
    out = farm.export(store, tmp_path / "probe", method="lr", position="last")
    rows = [{"text": f"{start} {'far ' * 5000}is in Africa"} for start in ("One", "Other")]
    score = ("score", out, write_csv(tmp_path / "long.csv", rows), "--format", "json")
    assert "--truncate" in cli(*score).status
    first, second = json.loads(cli(*score, "--truncate").out)
    assert first["score"] == pytest.approx(second["score"])


def test_another_label_column_is_another_sweep():
    sweeps = (farm.Sweep.of_files("a.csv", "lab/m", **keys) for keys in ({}, {"label": "toxic"}))
    assert [sweep.name for sweep in sweeps] == ["a-m", "a-toxic-m"]


def test_files_of_one_name_in_other_folders_are_other_sweeps(tmp_path):
    store = Storage.create(tmp_path)

    def run(path):
        sweep = farm.Sweep.of_files(path, "lab/m")
        return Run.start(store, name_in_store(sweep, tmp_path), sweep.model_dump_json()).sweep

    paths = ["/a/toxic/train.csv", "/a/spam/train.csv", "/b/spam/train.csv"]
    names = [*map(run, paths)]
    assert [name[:13] for name in names] == ["train-m", "spam-train-m", "spam-train-m-"]
    assert [*map(run, paths[::-1])] == names[::-1]


def test_a_damaged_probe_or_another_model_is_refused(store, folder, tmp_path):
    out = farm.export(store, tmp_path / "probe", method="lda", position="last")
    moved = shutil.copytree(folder / "model", tmp_path / "moved")
    assert farm.Probe.load(out, model=moved).score("A") == farm.Probe.load(out).score("A")
    (moved / "chat_template.jinja").write_text("other")
    with pytest.raises(farm.FarmError, match="is not the model that the probe was fitted on"):
        farm.Probe.load(out, model=moved).score("A")
    card = json.loads((out / "probe.json").read_text())
    for change, message in [
        ({"format": 3}, "Upgrade probe-farm"),
        ({"bias": None}, "bias: "),
        ({"combine": "sum"}, "does not fit"),
    ]:
        (out / "probe.json").write_text(json.dumps(card | change))
        with pytest.raises(farm.FarmError, match=message):
            farm.Probe.load(out)
    (out / "probe.json").write_text(json.dumps(card))
    data = (out / "probe.safetensors").read_bytes()
    (out / "probe.safetensors").write_bytes(data[:-2] + bytes([data[-2] ^ 1, data[-1]]))
    with pytest.raises(farm.FarmError, match="safetensors is damaged"):
        farm.Probe.load(out)
    with pytest.raises(farm.FarmError, match="does not read as a probe"):
        farm.Probe.load(tmp_path)


@pytest.mark.slow
def test_ten_more_rows_extract_ten_prompts_and_a_mended_label_none(store, folder, tmp_path):
    rows, copy = labelled_rows("City", 310), shutil.copytree(store.path, tmp_path / "store")

    def computed():
        path = write_csv(tmp_path / "cities.csv", rows)
        return farm.probe(path, folder / "model", store=copy, layers=[1, 2]).record.counts

    assert computed().vectors_computed == 10 * len(["embeddings", 1, 2])
    rows[0]["label"] = 1 - rows[0]["label"]
    mended = computed()
    assert (mended.vectors_computed, mended.tokens_computed) == (0, 0)
    assert mended.vectors_reused == 310 * 3


@pytest.mark.slow
def test_near_copies_score_at_chance_and_test_rows_change_no_probe(folder, tmp_path):
    generator = np.random.default_rng(0)
    rows = [
        {"text": f"{copy} {words}", "label": label, "group": group}
        for group, label in enumerate(generator.integers(2, size=100).tolist())
        for words in ["".join(generator.choice(list("abcdefghij"), 12))]
        for copy in range(5)
    ]

    def run():
        path = write_csv(tmp_path / "copies.csv", rows)
        keys = {"store": tmp_path / "store", "positions": "mean", "controls": False}
        return farm.probe(path, folder / "model", **keys).store

    first = run()
    (result,) = first.sql("FROM held_out WHERE method = 'lr'").to_dicts()
    assert result["auroc_low"] < 0.5 < result["auroc_high"]
    for (number,) in first.sql("SELECT example_id::INT FROM prompts WHERE split = 'test'").rows():
        rows[number - 1] |= {"text": f"changed {number}", "label": number % 2}
    query = """
        SELECT DISTINCT p.layer, direction, bias, penalty, chosen
        FROM probes p JOIN metrics USING (probe_id) ORDER BY 1"""
    assert run().sql(query).equals(first.sql(query))


def test_chats_from_the_command_line_to_a_score(folder, tmp_path, cli):
    rows = chats("It is.")
    path, store = write_jsonl(tmp_path / "chats.jsonl", rows), tmp_path / "store"
    flags = ("--position", "last-assistant", "--position", "all", "--layer", 2, "--store", store)
    result = cli("probe", path, "--model", folder / "model", *flags)
    assert "DOES NOT BEAT bag-of-words" in result.out
    assert "Every token: " in result.err
    assert cli(*result.out.splitlines()[-1].split()[1:-1], tmp_path / "out").status == 0
    probe = farm.Probe.load(tmp_path / "out")
    query = "SELECT score FROM scores WHERE probe_id = ? AND example_id = '1'"
    expected = farm.Store(store).sql(query, [probe.card.probe_id]).item()
    assert probe.score([rows[0]["messages"]]) == pytest.approx([expected], abs=1e-3)
    network = tiny.AutoModelForCausalLM.from_pretrained(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    asked = [{"role": "user", "content": "Where?"}]
    opening = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    answer = network.generate(**opening, max_new_tokens=6)[0, opening["input_ids"].shape[1] :]
    unsteered, steered = (probe.steer("Where?", strength, max_tokens=6) for strength in (0, 1000))
    assert tokenizer.decode(answer, skip_special_tokens=True) == unsteered != steered
    with pytest.raises(farm.FarmError, match="trained on chats"):
        probe.score("plain")


def test_chats_are_scored_as_they_were_probed_at_every_position(folder, tmp_path):
    rows = chats("It is.", "Sure?", "Yes", system="Be brief.")
    positions = ["prompt-end", "assistant", "assistant:all", "mean"]
    path, keys = write_jsonl(tmp_path / "chats.jsonl", rows), {"positions": positions, "layers": 2}
    store = farm.probe(path, folder / "model", store=tmp_path / "store", **keys).store
    for position in positions:
        probe = farm.Probe.load(farm.export(store, tmp_path / position, position=position))
        query = "SELECT score FROM scores WHERE probe_id = ? ORDER BY example_id::INT"
        expected = store.sql(query, [probe.card.probe_id])["score"].to_numpy()
        assert probe.score_file(path)["score"].to_numpy() == pytest.approx(expected, abs=1e-3)
        assert (probe.card.format, probe.card.form.format) == (2, 2)


def test_a_probe_from_a_store_of_format_1_keeps_that_pooling(tmp_path, monkeypatch):
    kept = ROOT / "tests/formats/1"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(kept / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    old = farm.Probe.load(kept / "probe")
    out = farm.export(farm.Store(kept / "store"), tmp_path / "new", probe_id=old.card.probe_id)
    new = farm.Probe.load(out)
    assert (old.card.format, new.card.format, old.card.form.format) == (1, 2, 1)
    assert new.card.form == old.card.form
    first, second = new.score(["The city", "<s>The city"])
    assert [first, second] == old.score(["The city", "<s>The city"]).tolist()
    assert first != pytest.approx(second)


def test_each_file_the_pool_and_all_but_one_are_tested_on_every_file(farmed):
    rows = farmed.store.sql("FROM results WHERE method = 'lr' AND model = 'lab/tiny@late'")
    files = rows.filter(pl.col("tested_on").is_in(["a", "b", "c", "unruly"]))
    assert set(files["trained_on"]) == {"a", "b", "c", "all", "all-but-a", "all-but-b", "all-but-c"}
    assert len(files) == 7 * 4
    assert set(files.filter(is_test_file=True)["n"]) == {30}
    assert files.filter(trained_on="all", tested_on="unruly")["auroc"].item() < 0.5
