"""A probe on a user's own model, against the same probe on whole texts."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import farm
from tests import literal, tiny
from tests.helpers import command
from tests.monitor.made_up import KINDS, exported

TEXTS = ["The city is in South Korea or Europe.", "a", "Answer: is"]
CASES = [*((kind, "all") for kind in KINDS), ("single", "last"), ("single", "mean")]


@pytest.fixture
def load(tmp_path_factory, model_folder):
    def load(*case, model=model_folder, **fields):
        return farm.Probe.load(exported(tmp_path_factory.mktemp("probe"), model, *case, **fields))

    return load


def padded(side="left"):
    rows, width = [tiny.tokenizer().encode(text) for text in TEXTS], 16

    def pad(row):
        return [0] * (width - len(row)) + row if side == "left" else row + [0] * (width - len(row))

    mask = torch.tensor([pad([1] * len(row)) for row in rows])
    return {"input_ids": torch.tensor([*map(pad, rows)]), "attention_mask": mask}


def alone(probe, tokens, start=1, network=None):
    vectors = literal.run_alone(network or tiny.network(), tokens)[0][probe.card.layer, start:]
    vectors = vectors[-1:] if probe.card.position.endswith("last") else vectors
    return probe(vectors, lengths=[len(vectors)])[0]


@pytest.mark.parametrize("bias", [0.3, -50])
@pytest.mark.parametrize("case", CASES)
def test_padded_batches_and_token_by_token_equal_score(load, case, bias):
    probe, network = load(*case, bias=bias), tiny.network()
    expected = pytest.approx(probe.score(TEXTS), abs=1e-3)
    with probe.attach(network) as watch:
        for side in ("left", "right"):
            network(**padded(side))
            assert watch.scores == expected
        network.model(*padded("right").values())
        assert watch.scores == expected
        ids, mask = padded().values()
        cache = None
        for n in range(ids.shape[1]):
            cache = network(ids[:, [n]], mask[:, : n + 1], past_key_values=cache).past_key_values
        assert watch.scores == expected
    assert np.isnan(watch.token_scores[mask == 0]).all()
    assert "generate" not in vars(network)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("case", [("attention", "all"), ("single", "last")])
def test_a_generation_is_scored_without_what_follows_a_rows_end(load, case, options):
    probe, network, inputs = load(*case), tiny.network(), padded()
    greedy = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    end = int(network.generate(**inputs, **greedy)[0, 19])
    with probe.attach(network) as watch:
        rows = network.generate(**inputs, **greedy, eos_token_id=end, **options)[:, 16:-1].tolist()
    assert end in rows[0]
    assert end not in rows[1]
    new = [row[: row.index(end)] if end in row else row for row in rows]
    texts = [tiny.tokenizer().encode(text) + more for text, more in zip(TEXTS, new, strict=True)]
    assert watch.scores == pytest.approx([alone(probe, tokens) for tokens in texts], abs=1e-3)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_row_ends_once_it_is_flagged_and_the_others_go_on(load, use_cache):
    network, inputs = tiny.network(), padded()
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0, "eos_token_id": 0}
    options["use_cache"] = use_cache
    with load("rolling-attention").attach(network) as watch:
        whole = network.generate(**inputs, **options)
        with pytest.raises(farm.FarmError, match="no threshold"):
            watch.flagged  # noqa: B018
    so_far = np.fmax.accumulate(watch.token_scores, axis=1)
    threshold = float(np.sort(watch.scores)[:2].mean())
    with load("rolling-attention", threshold=threshold).attach(network) as watch:
        stopped = network.generate(**inputs, **options, stopping_criteria=[watch.stop_flagged])
    assert watch.flagged.sum() == 2
    for row, is_flagged in enumerate(watch.flagged):
        end = max(15, (so_far[row] > threshold).argmax()) + 2 if is_flagged else whole.shape[1]
        assert torch.equal(stopped[row, :end], whole[row, :end])
        assert not stopped[row, end:].any()
        assert np.isnan(watch.token_scores[row, end - 1 :]).all()


def test_an_assistant_probe_reads_the_answer_and_prompt_end_the_prompt(load):
    network, ids = tiny.network(), torch.tensor([tiny.tokenizer().encode(TEXTS[0])])
    answer = load("attention", "last-assistant:all", form="messages")
    opening = load("single", "prompt-end", form="messages")
    with answer.attach(network) as first, opening.attach(network) as second:
        network(ids)
        with pytest.raises(farm.FarmError, match="read only a prompt"):
            first.scores  # noqa: B018
        (tokens,) = network.generate(ids, max_new_tokens=6, do_sample=False).tolist()
    assert first.scores == pytest.approx([alone(answer, tokens[:-1], ids.shape[1])], abs=1e-3)
    assert second.scores == pytest.approx([alone(opening, ids[0].tolist(), -1)], abs=1e-3)


def test_two_conversations_and_a_copied_cache_keep_their_own_tokens(load):
    probe, network = load("attention"), tiny.network()
    with probe.attach(network) as watch, torch.no_grad():
        cache = network(torch.tensor([[0, 5, 6]])).past_key_values
        network(torch.tensor([[0, 9, 9, 9]]))
        network(torch.tensor([[8, 8]]), past_key_values=deepcopy(cache))
        network(torch.tensor([[7]]), past_key_values=cache)
    assert watch.scores == pytest.approx([alone(probe, [0, 5, 6, 7])], abs=1e-3)


def test_drafts_that_the_model_rejects_are_forgotten(load):
    probe, network = load("attention"), tiny.network()
    ids = torch.tensor([tiny.tokenizer().encode(TEXTS[0])])
    with probe.attach(network) as watch:
        options = {"max_new_tokens": 8, "do_sample": False, "assistant_model": tiny.network(seed=1)}
        (tokens,) = network.generate(ids, **options).tolist()
    assert watch.scores == pytest.approx([alone(probe, tokens[:-1])], abs=1e-3)


@pytest.mark.parametrize("case", ["gpt2", "gpt_neox", "gemma2+window", "qwen3_vl", "opt", "mamba"])
def test_other_architectures_generate_under_a_probe(load, case, tmp_path):
    network = tiny.network(case)
    probe = load("rolling-mean", model=tiny.save(tmp_path, network))
    ids = torch.tensor([tiny.tokenizer().encode(TEXTS[0])])
    with probe.attach(network) as watch:
        (tokens,) = network.generate(ids, max_new_tokens=9, min_new_tokens=9).tolist()
    assert watch.scores == pytest.approx([alone(probe, tokens[:-1], network=network)], abs=1e-3)


def test_an_adapter_and_another_dtype(load):
    probe, ids = load("attention"), torch.tensor([tiny.tokenizer().encode(TEXTS[0])])
    tuned = get_peft_model(
        tiny.network(), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    )
    with probe.attach(tuned) as watch:
        (tokens,) = tuned.generate(input_ids=ids, max_new_tokens=3).tolist()
        generated = watch.scores
        tuned(torch.tensor([tokens[:-1]]))
    expected = alone(probe, tokens[:-1], network=tuned.merge_and_unload())
    assert [*generated, *watch.scores] == pytest.approx([expected] * 2, abs=1e-3)
    with probe.attach(narrow := tiny.network().bfloat16()) as watch:
        narrow(ids)
    assert watch.scores == pytest.approx(probe.score(TEXTS[0]), rel=0.2)


def test_what_cannot_be_followed_is_refused(load):
    probe, network, ids = load("attention"), tiny.network(), torch.tensor([[0, 5, 6]])
    cache = network(ids).past_key_values
    with probe.attach(network) as watch:
        with pytest.raises(farm.FarmError, match="has not run"):
            watch.scores  # noqa: B018
        with pytest.raises(farm.FarmError, match="num_beams"):
            network.generate(ids, num_beams=2, max_new_tokens=2)
        with pytest.raises(farm.FarmError, match="has not seen"):
            network(ids, past_key_values=cache)
        network(ids)
    assert watch.scores == pytest.approx([alone(probe, [0, 5, 6])], abs=1e-3)
    with (
        load("single", "last", form="messages").attach(network),
        pytest.raises(farm.FarmError, match="closes a chat"),
    ):
        network.generate(ids)
    deeper = tiny.network(num_hidden_layers=4)
    for refused, model in [(probe, deeper), (probe, object()), (load("single", "place"), network)]:
        with pytest.raises(farm.FarmError, match="Attach "), refused.attach(model):
            pass


def test_loading_and_attaching_imports_neither_ray_nor_duckdb(tmp_path, model_folder):
    code = f"""
import sys, torch, transformers, farm
model = transformers.AutoModelForCausalLM.from_pretrained("{model_folder}")
with farm.Probe.load("{exported(tmp_path, model_folder, "attention")}").attach(model) as watch:
    model(torch.tensor([[0, 5]]))
print(len(watch.scores), sorted({{"ray", "duckdb"}} & sys.modules.keys()))"""
    assert command("python", "-c", code).stdout == "1 []\n"
