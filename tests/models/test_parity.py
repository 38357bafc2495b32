"""The check against plain transformers catches what is planted, and passes what is right."""

import json
import warnings

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import farm
from farm.models import parity, plain
from farm.models.architectures import TREE_ARCHITECTURES
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.backends.hf.batches import Batch
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Model
from farm.models.reference import MAX_TOLERANCE, TOLERANCE
from farm.models.tokens import Tokenizer
from tests import literal, tiny
from tests.helpers import open_backend, prompts, write_sweep
from tests.models.test_backend import LAYERS, branching_passes, expected_outputs

TEXTS = ("A", "The city is in South Korea", "The city is in South Africa", "1 2 3 4 5 6 7 8 9 " * 3)


def open_model(folder, dtype="bfloat16"):
    model = Model("m", find_checkpoint(str(folder)), dtype)
    return open_backend(model, Tokenizer(model.checkpoint).encode(prompts(*TEXTS)))


@pytest.mark.parametrize("case", tiny.CONFIGS)
def test_a_correct_model_keeps_its_fast_path(tmp_path, case):
    backend, remark = open_model(tiny.save(tmp_path, tiny.network(case)))
    padded = f" It runs in padded batches, as {case.partition('+')[0]} gets no prefix trees."
    assert (backend.trees, remark) == ((True, "") if case in tiny.TREE_CONFIGS else (False, padded))


def test_a_plan_says_which_models_are_padded_and_counts_their_prompts_whole(tmp_path):
    models = [tiny.save(tmp_path / case, tiny.network(case)) for case in ("llama", "bloom")]
    trees, padded = farm.plan(write_sweep(tmp_path / "sweep.yaml", models, {})).to_dicts()
    assert "padded" not in trees["remark"]
    assert padded["remark"].startswith("It runs in padded batches, as bloom gets no prefix trees.")
    assert padded["tokens"] > 1.5 * trees["tokens"]


def test_a_wrong_mask_in_a_late_kind_of_block_is_caught_in_bfloat16(tmp_path, monkeypatch, cli):
    kinds = {
        "num_hidden_layers": 5,
        "layer_types": ["full_attention"] * 3 + ["sliding_attention"] * 2,
    }
    folder = tiny.save(tmp_path, tiny.network("qwen2+window", **kinds).bfloat16())
    assert find_checkpoint(str(folder)).check_blocks == 4
    assert cli("check", folder).err.startswith("A run will use prefix trees")
    monkeypatch.setitem(TREE_ARCHITECTURES, "qwen2", "none")
    backend, remark = open_model(folder)
    assert not backend.trees
    assert "padded batches, as prefix trees differ" in remark
    rows = json.loads(cli("check", folder, "--format", "json").out)
    verdicts = {(row["way"], row["prompt"]): row["agrees"] for row in rows}
    assert (verdicts["prefix trees", "short"], verdicts["prefix trees", "long"]) == (True, False)
    assert all(row["agrees"] for row in rows if row["way"] == "padded batches")
    assert rows[1]["last_read"] == "'.'"


def test_a_model_that_fails_on_every_path_is_refused(model_folder, monkeypatch, cli):
    batch_of = Batch.of

    def shifted(*arguments, **options):
        batch = batch_of(*arguments, **options)
        batch.tokens[:] = np.roll(batch.tokens, 1, axis=1)
        return batch

    monkeypatch.setattr(Batch, "of", shifted)
    with pytest.raises(farm.FarmError, match="none of its vectors is used"):
        open_model(model_folder)
    assert "does not agree" in cli("check", model_folder).status


def test_a_fault_in_loading_is_not_shared_by_the_reference(model_folder, monkeypatch):
    def spoil(network):
        network.model.layers[0].mlp.up_proj.weight.data *= 1.1

    monkeypatch.setattr("farm.models.network.use_onednn", spoil)
    assert not farm.check(model_folder, gpus=0)["agrees"].any()


def test_a_fault_in_the_hooks_is_not_shared_by_the_reference(model_folder, monkeypatch):
    def off_by_one(layer_hook, layer):
        return lambda block, args, _output: layer_hook(layer, block, args, args[0])

    monkeypatch.setattr("farm.models.backends.hf.hooks.partial", off_by_one)
    assert not farm.check(model_folder, gpus=0)["agrees"].any()


def test_the_reference_is_pefts_own_model_with_nothing_merged(tmp_path):
    """A merge into an LM head that is tied would change the input embeddings too."""
    folder, adapter = tiny.save(tmp_path / "base", tiny.network("gemma")), tmp_path / "adapter"
    lora = LoraConfig(r=2, target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    with pytest.warns(UserWarning, match="tie|embedding"):
        get_peft_model(tiny.network("gemma"), lora).save_pretrained(adapter)
    checkpoint = find_checkpoint(str(folder))
    model = Model("m", checkpoint, "float32", tuning=find_tuning(str(adapter), checkpoint))
    passes = branching_passes()
    taken = plain.run_reference(model, torch.device("cpu"), passes, tiny.DEPTH).values()
    with warnings.catch_warnings(action="ignore"):
        own = PeftModel.from_pretrained(tiny.network("gemma"), adapter)
    vectors, log_probs = expected_outputs(own, passes)
    assert literal.relative_error(np.hstack([output.vectors for output in taken]), vectors) < 1e-5
    assert np.hstack([output.log_probs for output in taken]) == pytest.approx(log_probs, rel=1e-5)


def test_a_model_with_little_rounding_noise_gets_the_minimum_tolerance(model_folder, monkeypatch):
    def spoil(network):
        network.model.embed_tokens.weight.data *= 1 + 3 * TOLERANCE

    monkeypatch.setattr("farm.models.network.use_onednn", spoil)
    rows = farm.check(model_folder, gpus=0)
    assert (set(rows["tolerance"]), rows["agrees"].any()) == ({TOLERANCE}, False)


@pytest.mark.slowest
def test_a_noisy_model_agrees_and_a_wrong_mask_in_it_still_fails(monkeypatch):
    rows = farm.check("EleutherAI/pythia-160m", gpus=0)
    assert (set(rows["way"]), rows["agrees"].all()) == ({"prefix trees"}, True)
    assert TOLERANCE < rows["tolerance"].max() <= MAX_TOLERANCE
    # The mildest of wrong masks: the long prompt's last tokens do not see its first.
    monkeypatch.setattr("farm.models.backends.hf.inputs.sliding_window", lambda _: 590)
    monkeypatch.setattr("farm.models.backends.hf.batches.sliding_window", lambda _: 590)
    rows = farm.check("EleutherAI/pythia-160m", gpus=0)
    assert rows.filter(~rows["agrees"]).select("way", "prompt").rows() == [("prefix trees", "long")]


def test_a_model_that_does_not_load_in_part_is_checked_whole(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, tiny.network("gemma4_text+per-layer-inputs"))
    assert find_checkpoint(str(folder)).check_blocks == tiny.DEPTH
    monkeypatch.setattr("farm.models.architectures.DEPTH_DEPENDENT_KEYS", ())
    assert find_checkpoint(str(folder)).check_blocks == 2
    assert "gets no prefix trees" in open_model(folder)[1]
    monkeypatch.setattr(parity, "has_room_for_float32", lambda *_, **__: False)
    with pytest.raises(farm.FarmError, match="plain transformers does not run it"):
        open_model(folder)


def test_a_models_own_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    folder = tiny.save(tmp_path / "own")
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(farm.FarmError, match="needs its own code"):
        farm.check(folder)
    assert not (tmp_path / "ran").exists()
    assert farm.check(folder, trust_remote_code=True)["agrees"].all()


@pytest.mark.parametrize("trees", [True, False])
def test_a_batch_that_runs_out_of_memory_is_halved(trees):
    network, sizes, most = tiny.network(), [], 70

    def spend(_block, inputs):
        sizes.append(inputs[0].shape[:2].numel())
        if sizes[-1] > most:
            raise torch.OutOfMemoryError

    network.model.layers[1].register_forward_pre_hook(spend)
    backend = TransformersBackend(network, trees=trees)
    outputs = backend.run(branching_passes(), LAYERS)
    assert max(sizes) > most
    vectors, log_probs = expected_outputs(network, outputs.passes)
    assert len(set(outputs.passes)) == len(branching_passes())
    assert literal.relative_error(outputs.vectors, vectors) < 1e-4
    assert outputs.log_probs == pytest.approx(log_probs, rel=1e-4)
    most = 0
    with pytest.raises(farm.FarmError, match="too little memory even for this prompt"):
        backend.run(branching_passes(), LAYERS)
