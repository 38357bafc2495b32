"""Adapters as others save them give PEFT's own vectors, or are refused."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

import farm
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Model
from tests import literal, tiny
from tests.models import library
from tests.pipeline.test_replica import TOKENS, ReplicaHarness

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapted(folder, network, **options):
    """Saves a network and a random adapter of it. Returns their `Model`, and PEFT's own."""
    checkpoint = find_checkpoint(str(tiny.save(folder / "base", network)))
    torch.manual_seed(0)
    options = {"target_modules": ["v_proj", "down_proj"], "init_lora_weights": False} | options
    (tuned := get_peft_model(network, LoraConfig(r=2, **options))).save_pretrained(folder / "a")
    tuning = find_tuning(str(folder / "a"), checkpoint)
    return Model("m", checkpoint, "float32", tuning=tuning), tuned.eval()


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4", "mllama", "gemma3", "qwen2_5_vl"])
def test_an_adapter_that_was_trained_on_a_whole_vision_wrapper(tmp_path, kind):
    model, tuned = adapted(tmp_path, library.build(kind))
    harness, expected = ReplicaHarness(tmp_path / "store"), literal.run_alone(tuned, TOKENS)[0]
    assert literal.relative_error(harness.vector(model), expected[3, -1]) < 1e-4
    assert literal.relative_error(harness.vector(model.without_adapter()), expected[3, -1]) > 1e-2
    assert farm.check(tmp_path / "base", adapter=tmp_path / "a")["agrees"].all()


@pytest.mark.parametrize(
    "options", [{"alora_invocation_tokens": [4, 5]}, {"layer_replication": [(0, 2), (1, 3)]}]
)
def test_an_adapter_that_changes_more_than_weights_is_refused(tmp_path, options):
    with pytest.raises(farm.FarmError, match=f"sets {min(options)}, which is not supported"):
        adapted(tmp_path, tiny.network(), task_type="CAUSAL_LM", **options)


def test_the_check_refuses_an_adapter_that_matches_no_module(tmp_path, model_folder):
    adapted(tmp_path, tiny.network("gpt_neox"), target_modules=["query_key_value"])
    with pytest.raises(farm.FarmError, match="does not load"):
        farm.check(model_folder, adapter=tmp_path / "a")


def test_vectors_of_an_adapter_once_merged_into_tied_embeddings_are_not_reused(tmp_path):
    model, _ = adapted(tmp_path, tiny.network("bloom"), target_modules=["word_embeddings"])
    assert model.key != replace(model, tuning=replace(model.tuning, is_on_embeddings=False)).key
