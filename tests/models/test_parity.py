"""The check against plain transformers catches what is planted, and passes what is right."""

import json

import numpy as np
import pytest
import torch

import farm
from farm.models.architectures import TREE_ARCHITECTURES
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.backends.hf.batches import Batch
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.tokens import Tokenizer
from tests import literal, tiny
from tests.helpers import open_backend, prompts
from tests.models.test_backend import LAYERS, branching_passes, expected_outputs

TEXTS = ("A", "The city is in South Korea", "The city is in South Africa", "1 2 3 4 5 6 7 8 9 " * 3)


def opened(folder, dtype="bfloat16"):
    model = Model("m", find_checkpoint(str(folder)), dtype)
    return open_backend(model, Tokenizer(model.checkpoint).encode(prompts(*TEXTS)))


@pytest.mark.parametrize("case", tiny.CONFIGS)
def test_a_sound_model_keeps_its_fast_path(tmp_path, case):
    backend, remark = opened(tiny.save(tmp_path, tiny.network(case)))
    assert (backend.trees, remark) == (case.partition("+")[0] in TREE_ARCHITECTURES, "")


def test_a_wrong_mask_in_a_late_kind_of_block_is_caught_in_bfloat16(tmp_path, monkeypatch, cli):
    kinds = {
        "num_hidden_layers": 5,
        "layer_types": ["full_attention"] * 3 + ["sliding_attention"] * 2,
    }
    folder = tiny.save(tmp_path, tiny.network("qwen2+window", **kinds).bfloat16())
    assert find_checkpoint(str(folder)).check_blocks == 4
    assert cli("check", folder).err.startswith("A run will use prefix trees")
    monkeypatch.setitem(TREE_ARCHITECTURES, "qwen2", "none")
    backend, remark = opened(folder)
    assert not backend.trees
    assert "padded batches, as prefix trees differ" in remark
    rows = json.loads(cli("check", folder, "--format", "json").out)
    verdicts = {(row["way"], row["prompt"]): row["agrees"] for row in rows}
    assert (verdicts["prefix trees", "short"], verdicts["prefix trees", "long"]) == (True, False)
    assert all(row["agrees"] for row in rows if row["way"] == "padded batches")
    assert rows[1]["last_read"] == "'.'"


def test_a_model_that_no_way_gets_right_is_stopped(model_folder, monkeypatch, cli):
    laid_out = Batch.of

    def shifted(*arguments, **options):
        batch = laid_out(*arguments, **options)
        batch.tokens[:] = np.roll(batch.tokens, 1, axis=1)
        return batch

    monkeypatch.setattr(Batch, "of", shifted)
    with pytest.raises(farm.FarmError, match="none of its vectors is used"):
        opened(model_folder)
    assert "does not agree" in cli("check", model_folder).status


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
