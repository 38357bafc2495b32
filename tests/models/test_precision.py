import numpy as np
import pytest
import torch
from transformers import AutoConfig

import farm
from farm.api.resolve import ResolvedModel
from farm.api.sweep import ModelSettings
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.devices import tf32
from farm.models.model import Model, Schedule
from farm.models.network import load_network
from farm.models.parity import trees_are_safe
from farm.models.passes import Pass
from farm.models.reference import CheckPrompts
from farm.models.tokens import Tokenizer
from farm.models.training import Training
from farm.prompts import Span
from tests import literal, tiny
from tests.helpers import prompts

PASS = Pass("", (3, 4, 5), (Span(2, 3),), (Span(2, 3),))


@pytest.mark.parametrize(
    ("layers", "saved", "keys", "on_cpu", "on_gpu", "to_fine_tune"),
    [
        (8, "bfloat16", {}, "float32", "tf32", "tf32"),
        (8, "float16", {"backend": "vllm"}, "float32", "float32", "bfloat16"),
        (32, "float16", {}, "float32", "float16", "bfloat16"),
        (32, "bfloat16", {}, "float32", "bfloat16", "bfloat16"),
        (32, "float32", {}, "float32", "bfloat16", "bfloat16"),
        (32, None, {}, "float32", "bfloat16", "bfloat16"),
        (8, "float16", {"dtype": "float32"}, "float32", "float32", "float32"),
        (32, "float16", {"dtype": "float16"}, "float16", "float16", "float16"),
    ],
)
def test_the_default_follows_size_device_and_checkpoint(
    tmp_path, layers, saved, keys, on_cpu, on_gpu, to_fine_tune
):
    """Llama has 1.9B parameters with 8 blocks, and 6.7B with 32."""
    AutoConfig.for_model("llama", num_hidden_layers=layers, dtype=saved).save_pretrained(tmp_path)
    resolved = ResolvedModel.of(ModelSettings.of({"name": tmp_path, **keys}), planning=True)
    model = resolved.model(on_gpu=True)
    assert resolved.model(on_gpu=False).dtype == on_cpu
    assert (model.dtype, model.for_tuning().dtype) == (on_gpu, to_fine_tune)


def test_tf32_has_a_key_of_its_own_and_float32s_weights(model_folder):
    exact, rounded = (
        Model("m", find_checkpoint(str(model_folder)), d) for d in ("float32", "tf32")
    )
    assert exact.key != rounded.key
    assert exact.load_key == rounded.load_key
    assert load_network(rounded, torch.device("cpu")).dtype == torch.float32


def is_tf32_allowed():
    return torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("of_process", [False, True])
@pytest.mark.parametrize("asked", [False, True])
def test_tf32_is_for_the_blocks_of_a_model_that_asks_for_it(of_process, asked):
    network, seen = tiny.network(), []
    for module in (network.model.rotary_emb, network.model.layers[-1].mlp, network.lm_head):
        module.register_forward_hook(lambda *_: seen.append(is_tf32_allowed()))
    with tf32(of_process):
        TransformersBackend(network, tf32=asked).run([PASS], [1])
        assert (seen, is_tf32_allowed()) == ([False, asked, False], of_process)


@pytest.mark.parametrize("asked", [False, True])
def test_gradients_take_the_models_precision(asked):
    network, seen = tiny.network(), []
    network.model.norm.weight.register_hook(lambda _: seen.append(is_tf32_allowed()))
    schedule = Schedule("full", 1, 1e-3, 1, 1, 1, "published")
    with tf32(not asked):
        Training(network, schedule, [PASS], [PASS], tf32=asked).advance()
    assert seen == [asked]


def test_the_load_check_never_uses_tf32(model_folder):
    model, seen = Model("m", find_checkpoint(str(model_folder)), "tf32"), set()
    check_prompts = CheckPrompts.of(
        Tokenizer(model.checkpoint).encode(prompts("A b")), model.checkpoint
    )
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(is_tf32_allowed())
    )
    with tf32(True), hook:
        trees_are_safe(model, torch.device("cpu"), check_prompts.passes)
    assert seen == {False}


def test_farm_check_tells_how_far_each_dtype_moves_vectors(model_folder, cli):
    from farm.api.check import PREDICATES, SUBJECTS

    def last_tokens(dtype):
        network = tiny.AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype)
        rows = [tiny.tokenizer().encode(f"{a} {b}.") for a in SUBJECTS for b in PREDICATES]
        return np.stack([literal.run_alone(network, row)[0][1:, -1] for row in rows], axis=1)

    exact, rows = last_tokens(torch.float32), farm.drifts(model_folder, gpus=0)
    assert rows["dtype"].to_list() == ["bfloat16", "float16"]
    for dtype, median in rows.select("dtype", "median").rows():
        gaps = ((last_tokens(getattr(torch, dtype)) - exact) ** 2).mean(axis=(1, 2))
        shares = np.sqrt(gaps / exact.var(axis=1).mean(axis=1))
        # Batches round otherwise than single prompts do.
        assert median == pytest.approx(np.median(shares), rel=0.25)
    told = f"bfloat16 moves vectors by {rows['median'][0]:.2%} of their spread"
    assert told in cli("check", model_folder, "--gpus", 0).err


def test_a_dtype_that_overflows_gets_no_figure(tmp_path):
    network = tiny.network()
    network.model.embed_tokens.weight.data[:, 0] = 1e5
    rows = farm.drifts(tiny.save(tmp_path, network), gpus=0)
    assert rows["median"].is_null().to_list() == [False, True]
