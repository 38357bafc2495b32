"""A quantised checkpoint gives the vectors of its rounded weights, or is refused in one line."""

import json
from dataclasses import replace
from importlib.util import find_spec

import bitsandbytes
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import farm
from farm.errors import FarmError
from farm.models.architectures import TREE_ARCHITECTURES
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.util.hashing import digest
from tests import literal, tiny
from tests.helpers import write_sweep
from tests.models.test_parity import open_model
from tests.pipeline.test_replica import TOKENS, ReplicaHarness
from tests.quirky.test_tuning import FULL, LORA, plan_of

pytestmark = pytest.mark.filterwarnings("ignore")

FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 16


def base(case="mistral+window"):
    """Its weights are those of bfloat16, in which a checkpoint keeps what it does not quantise."""
    network = tiny.network(case, intermediate_size=64)
    for weight in network.parameters():
        weight.data = weight.data.bfloat16().float()
    return network


def matrices(network):
    return {name: w.data for name, w in network.named_parameters() if name.endswith("proj.weight")}


def set_quantisation(folder, **quantisation):
    file = folder / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": quantisation})
    )
    return folder


def rewrite(folder, tensors, dropped=()):
    file = folder / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(file).items() if name not in dropped}
    save_file(kept | tensors, file, {"format": "pt"})


# Each of these saves a checkpoint, and returns a plain network with the weights that it stands for.
def fp8(folder, suffix="_scale_inv"):
    network, tensors = base(), {}
    tiny.save(folder, base().bfloat16())
    for name, weight in matrices(network).items():
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK)[0] / 448
        spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        tensors |= {name: (weight / spread).to(FP8), name + suffix: scales}
        weight.copy_(tensors[name].float() * spread)
    rewrite(folder, tensors)
    set_quantisation(
        folder, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[BLOCK] * 2
    )
    return network


def mxfp4(folder):
    network, tensors = base("gpt_oss+window"), {}
    tiny.save(folder, base("gpt_oss+window").bfloat16())
    experts = {name: w.data for name, w in network.named_parameters() if name.endswith("_proj")}
    for name, weight in experts.items():
        count, inputs, outputs = weight.shape
        codes = torch.randint(16, (count, outputs, inputs // 32, 32))
        powers = torch.randint(-5, -3, codes.shape[:-1])
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = (powers + 127).byte()
        weight.copy_((FP4[codes] * 2.0 ** powers[..., None]).flatten(2).mT)
    rewrite(folder, tensors, experts)
    set_quantisation(folder, quant_method="mxfp4")
    return network


def through_bitsandbytes(folder, **options):
    network = base()
    quantised = AutoModelForCausalLM.from_pretrained(
        tiny.save(folder / "whole", base().bfloat16()),
        quantization_config=BitsAndBytesConfig(**options),
    )
    tiny.save(folder, quantised)
    for name, weight in matrices(network).items():
        packed = quantised.get_parameter(name)
        if packed.dtype == torch.int8:
            weight.copy_(packed.data * packed.SCB[:, None] / 127)
        else:
            weight.copy_(bitsandbytes.functional.dequantize_4bit(packed.data, packed.quant_state))
    return network


def nf4(folder):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return through_bitsandbytes(folder, load_in_4bit=True, **options)


def int8(folder):
    return through_bitsandbytes(folder, load_in_8bit=True)


def compressed_fp8(folder):
    network, quantised = base(), base().bfloat16()
    scheme = QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(quantised, scheme)
    for name, weight in matrices(network).items():
        scales = 2 ** (weight.abs().amax(dim=1, keepdim=True) / 448).log2().ceil()
        quantised.get_parameter(f"{name}_scale").data.copy_(scales)
        weight.copy_((weight / scales).to(FP8).float() * scales)
    compressor = ModelCompressor.from_pretrained_model(quantised, "float-quantized")
    compressor.compress_model(quantised)
    compressor.update_config(tiny.save(folder, quantised))
    return network


@pytest.fixture(scope="module", params=[fp8, mxfp4, nf4, int8, compressed_fp8])
def quantised(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.__name__)
    rounded = request.param(folder)
    assert any(w.itemsize == 1 for w in load_file(folder / "model.safetensors").values())
    return folder, rounded


def last_vector(network):
    return literal.run_alone(network, TOKENS)[0][3, -1]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 0.01), ("bfloat16", 0.05)]
)
def test_a_replica_stores_the_vectors_of_the_rounded_weights(quantised, tmp_path, dtype, tolerance):
    folder, rounded = quantised
    actual = ReplicaHarness(tmp_path).vector(Model("m", find_checkpoint(str(folder)), dtype))
    assert literal.relative_error(actual, last_vector(rounded)) < tolerance


def test_the_check_is_as_strict_as_ever_and_a_wrong_mask_fails_it(quantised, monkeypatch, cli):
    folder, rounded = quantised
    rows = json.loads(cli("check", folder, "--format", "json").out)
    assert {(r["way"], r["tolerance"], r["agrees"]) for r in rows} == {("prefix trees", 1e-4, True)}
    monkeypatch.setitem(TREE_ARCHITECTURES, rounded.config.model_type, "none")
    rows = farm.check(folder, gpus=0).filter(prompt="long")
    assert rows["way", "agrees"].rows() == [("prefix trees", False), ("padded batches", True)]
    assert "as prefix trees differ" in open_model(folder)[1]


@pytest.mark.parametrize("schedule", [LORA, FULL], ids=["lora", "full"])
def test_a_fine_tune_is_that_of_the_rounded_weights(quantised, tmp_path, schedule):
    folder, rounded = quantised
    harness, vectors = ReplicaHarness(tmp_path / "store"), []
    for source in (folder, tiny.save(tmp_path / "rounded", rounded)):
        vectors.append(
            harness.vector(harness.fine_tune(plan_of(source, replace(schedule, steps=2))))
        )
    assert (
        literal.relative_error(*vectors)
        < 1e-3
        < literal.relative_error(vectors[0], last_vector(rounded))
    )


def test_a_plan_counts_the_dequantised_weights(quantised, tmp_path):
    folder, rounded = quantised
    sweep = write_sweep(tmp_path / "sweep.yaml", [folder, tiny.save(tmp_path / "plain", rounded)])
    assert farm.plan(sweep).head(2)["gpu_bytes"].n_unique() == 1


def test_vectors_that_the_first_release_may_have_got_wrong_are_not_reused(tmp_path):
    def is_reused(checkpoint, backend):
        first_key = digest(checkpoint.commit, "float32", backend)
        return Model("m", checkpoint, "float32", backend).key == first_key

    fp8(tmp_path)
    quantised = find_checkpoint(str(tmp_path))
    plain = replace(quantised, is_dequantised=False)
    split = replace(plain, model_type="glm_moe_dsa")
    assert [is_reused(c, "transformers") for c in (plain, quantised, split)] == [True, False, True]
    assert not is_reused(replace(plain, model_type="gemma2"), "transformers")
    assert [is_reused(c, "vllm") for c in (plain, quantised, split)] == [True, True, False]


def test_scales_that_transformers_leaves_out_are_noticed(tmp_path):
    """AutoFP8 gives them this name, and plain transformers is then as wrong as any fast path."""
    fp8(tmp_path, "_scale")
    with pytest.raises(FarmError, match=r"misreads, as it leaves out .*\.weight_scale\."):
        farm.check(tmp_path, gpus=0)


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"quant_method": "gptq", "bits": 4}, "optimum|gptqmodel"),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"quant_method": "quanto"}, "optimum"),
    ],
)
def test_a_missing_package_is_named_before_any_weights_are_read(tmp_path, settings, package):
    if any(map(find_spec, package.split("|"))):
        pytest.skip(f"{package} is installed")
    base().config.save_pretrained(tmp_path)
    with pytest.raises(
        FarmError, match=f"is quantised with .*pip install.*({package}).*every node"
    ):
        find_checkpoint(str(set_quantisation(tmp_path, **settings)))


@pytest.mark.parametrize("settings", [{"quant_method": "modelopt"}, {"group_size": 64, "bits": 4}])
def test_an_unknown_method_is_refused(tmp_path, settings):
    with pytest.raises(FarmError, match="which transformers does not read"):
        find_checkpoint(str(set_quantisation(tiny.save(tmp_path), **settings)))


def test_weights_that_stay_quantised_are_not_fine_tuned(tmp_path):
    folder = set_quantisation(tiny.save(tmp_path / "model"), quant_method="gptq", bits=4)
    study = {"kind": "quirky", "dataset": "addition", "samples": 400, "intervene": False}
    with pytest.raises(FarmError, match="cannot be fine-tuned in gptq"):
        farm.plan(write_sweep(tmp_path / "sweep.yaml", [folder], study))
