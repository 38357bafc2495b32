"""A fine-tune that was saved with a tokenizer or a chat template is read with those."""

import json
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import farm
from farm.api.resolve import ResolvedModel
from farm.api.sweep import ModelSettings
from farm.errors import FarmError
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Model
from farm.models.network import load_network
from farm.models.reference import make_check_pass
from farm.models.tokens import Tokenizer
from farm.pipeline.extraction import ExtractionPlan, ShardTask
from farm.prompts import LAST
from farm.requests import Extract
from farm.store.index import Index
from farm.store.shards import read_vectors
from tests import literal, tiny
from tests.helpers import (
    hub_snapshot,
    labelled_rows,
    open_backend,
    prompts,
    write_jsonl,
    write_sweep,
)
from tests.pipeline.test_replica import ReplicaHarness

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CPU = torch.device("cpu")
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
TEXT = "<turn>The city<end> is"
# The ways in which PEFT trains and saves resized embeddings.
WAYS = {
    "frozen": {},
    "copied": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "lora": {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
    "tokens": {"trainable_token_indices": [tiny.VOCABULARY, tiny.VOCABULARY + 1]},
}


def own_tokenizer():
    tokenizer = deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([f"<unused{n}>" for n in range(len(tokenizer), tiny.VOCABULARY)])
    tokenizer.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": ["<turn>"]})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_adapter(folder, rows=tiny.VOCABULARY + 8, way="frozen", **changes):
    """Returns the network as it was when it was saved."""
    network = tiny.network(**changes)
    network.resize_token_embeddings(rows, mean_resizing=False)
    tuned = get_peft_model(network, LoraConfig(r=2, **{"target_modules": ["v_proj"]} | WAYS[way]))
    for weight in tuned.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained(folder, save_embedding_layers=True)
    own_tokenizer().save_pretrained(folder)
    return tuned.get_base_model().eval()


def tuned_model(base, adapter):
    checkpoint = find_checkpoint(str(base))
    return Model("m", checkpoint, "float32", tuning=find_tuning(str(adapter), checkpoint))


def chat_text(model):
    tokenizer = Tokenizer(model.checkpoint, model.tuning)
    return tokenizer.encode_prompt("Hi", is_chat=True, room=1).prompt.text


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("way", WAYS)
def test_added_tokens_have_the_vectors_that_they_were_trained_to(tmp_path, way, tied):
    folder = tiny.save(tmp_path / "base", tiny.network(tie_word_embeddings=tied))
    trained = save_adapter(tmp_path / "adapter", way=way, tie_word_embeddings=tied)
    model, harness = tuned_model(folder, tmp_path / "adapter"), ReplicaHarness(tmp_path / "store")
    (encoding,) = Tokenizer(model.checkpoint, model.tuning).encode(prompts(TEXT))
    assert list(encoding.tokens) == own_tokenizer()(TEXT).input_ids
    assert max(encoding.tokens) > tiny.VOCABULARY
    clean = harness.vector(model.without_adapter())
    harness.open(model)
    task = ShardTask([make_check_pass(encoding)], (3,), 1, False)
    keys = harness.replica.extract(task).result().shards[0].keys
    actual = read_vectors(harness.storage, Index(harness.storage, model.key).locate(keys, 3))
    expected = literal.run_alone(trained, encoding.tokens)[0][3]
    assert literal.relative_error(actual, np.stack([expected[-1], expected[1:].mean(0)])) < 1e-5
    np.testing.assert_array_equal(harness.vector(model.without_adapter()), clean)
    assert harness.loads == 1
    assert farm.check(folder, adapter=str(tmp_path / "adapter"), gpus=0)["agrees"].all()


def test_an_adapter_may_shrink_embeddings_that_were_padded(tmp_path):
    folder = tiny.save(tmp_path / "base", tiny.network(vocab_size=384))
    trained = save_adapter(tmp_path / "adapter", vocab_size=384)
    loaded, tokens = load_network(tuned_model(folder, tmp_path / "adapter"), CPU), (3, 321, 5)
    for actual, expected in zip(
        *(literal.run_alone(n, tokens) for n in (loaded, trained)), strict=True
    ):
        assert literal.relative_error(np.asarray(actual), np.asarray(expected)) < 1e-5


@pytest.mark.parametrize(
    ("way", "dropped", "message"),
    [
        ("frozen", ("lm_head.weight",), "lacks their embeddings or their rows"),
        (
            "frozen",
            ("embed_tokens.weight",),
            "lacks their embeddings or their rows",
        ),
        ("lora", ("base_layer.weight",), "size mismatch for .*embed_tokens"),
    ],
)
def test_rows_that_an_adapter_lacks_are_not_made_up(tmp_path, model_folder, way, dropped, message):
    save_adapter(tmp_path, way=way)
    file = tmp_path / "adapter_model.safetensors"
    save_file({k: w.clone() for k, w in load_file(file).items() if not k.endswith(dropped)}, file)
    with pytest.raises(FarmError, match=message):
        load_network(tuned_model(model_folder, tmp_path), CPU)


def test_an_adapter_with_weights_for_another_block_is_refused(tmp_path, model_folder):
    save_adapter(tmp_path, way="copied", num_hidden_layers=tiny.DEPTH + 1)
    with pytest.raises(FarmError, match=r"unexpected adapter keys, such as .*layers\.3"):
        load_network(tuned_model(model_folder, tmp_path), CPU)


def test_a_token_with_no_embedding_is_refused_only_where_it_is_used(tmp_path, model_folder):
    save_adapter(tmp_path, rows=tiny.VOCABULARY)
    model = tuned_model(model_folder, tmp_path)
    encodings = Tokenizer(model.checkpoint, model.tuning).encode(prompts("The city", TEXT))
    backend, _ = open_backend(model, encodings)
    assert np.isfinite(backend.run([make_check_pass(encodings[0])], [3]).vectors).all()
    with pytest.raises(FarmError, match="row 2: the model has no embedding for its token 321"):
        backend.run([make_check_pass(encodings[1])], [3])


@pytest.mark.parametrize("on_hub", [False, True], ids=["folder", "hub"])
@pytest.mark.parametrize("saved", ["all", "template", "settings", "vocabulary", "nothing"])
def test_a_chat_template_is_the_adapters_if_it_has_one(
    tmp_path, model_folder, monkeypatch, saved, on_hub
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = hub_snapshot(tmp_path, "lab/adapter", "main", "a" * 40)
    save_adapter(folder)
    if saved in ("settings", "vocabulary", "nothing"):
        (folder / "chat_template.jinja").unlink()
    for file in folder.glob("token*") if saved not in ("all", "vocabulary") else ():
        file.unlink()
    if saved == "settings":
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    model = tuned_model(model_folder, "lab/adapter" if on_hub else folder)
    bases = {
        "vocabulary": "<s>[user] Hi<end>[assistant] ",
        "nothing": "<s>[user] Hi<s>[assistant] ",
    }
    assert chat_text(model) == bases.get(saved, "<turn>user: Hi<end><turn>assistant: ")


def test_a_404_means_no_tokenizer_and_other_hub_errors_are_raised(
    tmp_path, model_folder, monkeypatch
):
    class Hub(BaseHTTPRequestHandler):
        status = 404

        def do_HEAD(self):
            self.send_error(self.status)

    LoraConfig().save_pretrained(hub_snapshot(tmp_path, "lab/adapter", "main", "a" * 40))
    checkpoint = find_checkpoint(str(model_folder))
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}" + "/{repo_id}/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        assert not find_tuning("lab/adapter", checkpoint, "a" * 40).has_tokenizer
        Hub.status = 403
        with pytest.raises(FarmError, match="did not say whether lab/adapter has a tokenizer"):
            find_tuning("lab/adapter", checkpoint, "a" * 40)
        server.shutdown()


def test_added_tokens_without_their_tokenizer_are_refused(tmp_path, model_folder):
    save_adapter(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "added_tokens.json").write_text('{"<turn>": 321}')
    with pytest.raises(FarmError, match="only part of a tokenizer"):
        tuned_model(model_folder, tmp_path)


def test_a_full_fine_tune_uses_its_own_tokenizer(tmp_path, model_folder):
    tiny.network(vocab_size=328).save_pretrained(tmp_path)
    with pytest.raises(FarmError, match="was not made from"):
        tuned_model(model_folder, tmp_path)
    own_tokenizer().save_pretrained(tmp_path)
    resolved = ResolvedModel.of(ModelSettings(name=str(model_folder), label="m")).with_fine_tune(
        str(tmp_path)
    )
    assert (
        list(resolved.tokenizer.encode(prompts(TEXT))[0].tokens) == own_tokenizer()(TEXT).input_ids
    )
    assert farm.check(model_folder, adapter=str(tmp_path), gpus=0)["agrees"].all()


def test_vectors_that_the_bases_tokenizer_gave_are_reused_only_for_the_same_tokens(
    tmp_path, model_folder
):
    save_adapter(tmp_path)
    model, request = tuned_model(model_folder, tmp_path), Extract(prompts("A", TEXT), [LAST], [3])
    old, new = (
        ExtractionPlan(request, model, Tokenizer(model.checkpoint, tuning)).vectors["last"].keys
        for tuning in (None, model.tuning)
    )
    assert (old[0] == new[0], old[1] == new[1]) == (True, False)


def test_a_plan_a_run_and_its_exported_probe_all_use_the_adapters_template(tmp_path, model_folder):
    trained, tokenizer = save_adapter(tmp_path / "adapter", way="copied"), own_tokenizer()
    rows = [
        {"messages": [{"role": "user", "content": row["text"]}], "label": row["label"]}
        for row in labelled_rows("City")
    ]
    file = write_jsonl(tmp_path / "chats.jsonl", rows)
    study = {"kind": "classify", "files": [file], "layers": [3], "methods": ["mean-diff"]}
    model = {"name": model_folder, "adapter": tmp_path / "adapter", "cpus": 1, "replicas": 1}
    sweep = write_sweep(tmp_path / "sweep.yaml", [model], study)
    planned = farm.plan(sweep, store=tmp_path / "store")["tokens"].item()
    store = farm.run(sweep, store=tmp_path / "store").store
    assert store.sql("SELECT tokens_computed FROM runs").item() == planned

    probe = farm.Probe.load(farm.export(store, tmp_path / "probe", method="mean-diff"))
    chats = [row["messages"] for row in rows[:4]]
    stored = store.sql(
        "SELECT score FROM scores WHERE probe_id = ? ORDER BY example_id::INT LIMIT 4",
        [probe.card.probe_id],
    )["score"].to_numpy()
    tokens = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    expected = probe(np.stack([literal.run_alone(trained, ids)[0][3, -1] for ids in tokens]))
    assert stored == pytest.approx(expected, abs=1e-3)
    assert probe.score(chats) == pytest.approx(expected, abs=1e-3)

    opening = tokenizer("<turn>user: Hi<end><turn>assistant: ", add_special_tokens=False).input_ids
    ends = [0, tokenizer.eos_token_id]
    whole = trained.generate(torch.tensor([opening]), max_new_tokens=12, eos_token_id=ends)
    answer = tokenizer.decode(whole[0, len(opening) :], skip_special_tokens=True)
    assert probe.steer("Hi", 0, max_tokens=12) == answer != ""

    # One of format 1 was fitted on the base's rendering.
    card = probe.card.model_dump(mode="json") | {"format": 1}
    del card["form"]["format"]
    (tmp_path / "probe/probe.json").write_text(json.dumps(card))
    tokens = [tiny.tokenizer().apply_chat_template(chat, return_dict=False) for chat in chats]
    before = probe(np.stack([literal.run_alone(trained, ids)[0][3, -1] for ids in tokens]))
    assert farm.Probe.load(tmp_path / "probe").score(chats) == pytest.approx(before, abs=1e-3)
    assert before != pytest.approx(expected, abs=1e-2)
