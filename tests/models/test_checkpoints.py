import json
import os

import pytest
import torch
from platformdirs import user_cache_path
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, BertConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

import farm
from farm.errors import FarmError
from farm.models import fingerprints
from farm.models.checkpoints import find_checkpoint
from farm.models.kernels import drop_config_kernels
from farm.models.model import Model
from farm.models.network import load_network
from tests import tiny


def test_a_folder_is_known_by_its_weights_and_not_its_path(tmp_path):
    def commit(name, seed):
        return find_checkpoint(str(tiny.save(tmp_path / name, tiny.network(seed=seed)))).commit

    assert commit("here", 0) == commit("there", 0) != commit("here", 1)


def test_an_encoder_is_refused(tmp_path):
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(FarmError, match="is a bert model"):
        find_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "keys", "reason"),
    [
        *(
            (kind, {}, "several residual")
            for kind in ("gemma3n_text", "gemma3n", "qwen4", "deepseek_v4")
        ),
        ("dory", {}, "loops over its blocks"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "tokens see later ones"),
        ("paligemma", {}, "tokens see later ones"),
        ("whisper", {}, "with an encoder"),
    ],
)
def test_what_cannot_be_probed_is_refused_from_its_configuration(tmp_path, kind, keys, reason):
    AutoConfig.for_model(kind, **keys).save_pretrained(tmp_path)
    with pytest.raises(FarmError, match=f"is a {kind} model .*{reason}"):
        find_checkpoint(str(tmp_path))


def test_missing_weights_are_not_made_up(tmp_path):
    file = tiny.save(tmp_path) / "model.safetensors"
    weights = load_file(file)
    del weights["lm_head.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, file, {"format": "pt"})
    with pytest.raises(FarmError, match=r"lacks the weights lm_head\.weight"):
        load_network(Model("m", find_checkpoint(str(tmp_path)), "float32"), torch.device("cpu"))


def test_a_folder_is_hashed_again_only_once_it_has_changed(tmp_path, monkeypatch):
    folder, reads, hash_files = tiny.save(tmp_path), [], fingerprints._hash_files
    monkeypatch.setattr(fingerprints, "_hash_files", lambda f: reads.append(1) or hash_files(f))

    def commit():
        return find_checkpoint(str(folder)).commit

    # Files this young could change within one tick of their clock.
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", 600)
    first = commit()
    assert (commit(), len(reads)) == (first, 2)
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", -1)
    assert [commit(), commit(), len(reads)] == [first, first, 3]

    weights = folder / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first != commit() == fingerprints.hash_weights(folder)
    changed = commit()
    for note in user_cache_path("probe-farm").glob("hashes/*"):
        note.write_text(note.read_text().replace(changed, first))
    assert commit() == changed


def test_no_kernel_is_asked_of_the_hub(tmp_path, monkeypatch):
    """On a GPU, transformers fetches them unless it is told not to."""
    config = tiny.save(tmp_path) / "config.json"
    named = {"attn_implementation": "kernels-community/flash-attn2"}
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    asked = []
    monkeypatch.setattr(
        PreTrainedModel,
        "set_use_kernels",
        lambda _, wanted, *__: asked.append((wanted, os.environ["USE_HUB_KERNELS"])),
    )
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    model = Model("m", find_checkpoint(str(tmp_path)), "float32")
    for blocks in (None, 2):
        network = load_network(model, torch.device("cpu"), blocks=blocks)
        assert network.config._attn_implementation == "sdpa"
    assert (asked, os.environ["USE_HUB_KERNELS"]) == ([(False, "NO")] * 2, "YES")


def test_no_pass_may_fetch_a_kernel(model_folder, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(os.environ["USE_HUB_KERNELS"])
    ):
        farm.check(model_folder, gpus=0)
    assert seen == {"NO"}


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_quantisation_that_needs_a_hub_kernel_is_dequantised(method):
    config = BertConfig(quantization_config={"quant_method": method})
    drop_config_kernels(config)
    assert AutoQuantizationConfig.from_dict(config.quantization_config).dequantize
