"""Every architecture that transformers loads as a language model agrees with it, or is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from farm.errors import FarmError
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.edits import Edit
from farm.models.model import Model
from farm.models.network import load_network
from farm.models.parity import trees_are_safe
from farm.models.passes import Pass
from farm.prompts import Span
from tests import literal
from tests.models import library

CPU = torch.device("cpu")
SAMPLE = """
    bert cohere2 deepseek_v4 falcon_h1 gemma4_text gptj lfm2 llava mllama qwen2_5_vl qwen3_5 xlnet
"""
# Each architecture is in one of these three, or it must agree. So none goes unchecked unnoticed.
REFUSED_BEFORE_WEIGHTS = """
    bart bert big_bird bigbird_pegasus blenderbot blenderbot-small blt camembert data2vec-text
    deepseek_v4 dory electra ernie evolla florence2 gemma3n gemma3n_text gemma4_assistant glm5_next
    hrm_text hy_v4 hy_v4_vl inkling2 inkling2_loop inkling2_loop_text inkling2_text marian mbart
    megatron-bert musicgen musicgen_melody mvp paligemma pegasus pi0 pi05 pix2struct plbart
    pp_formulanet prophetnet qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text
    reformer rembert roberta roberta-prelayernorm roc_bert roformer t5gemma2 udop
    vision-encoder-decoder whisper xlm xlm-roberta xlm-roberta-xl xmod
"""
REFUSED_ON_LOADING = f"""
    bert-generation cpmant diffusion_gemma emu3 longcat_flash nemotron_h_omni shieldgemma2 xlnet
    {library.NEED_MORE_THAN_TEXT}
"""
# Shrinking gives no tiny model of these, or their vision towers need timm.
UNBUILT = "dots3_note dots3_note_text fast_vlm perception_lm"


def passes():
    """Of uneven lengths, with a shared prefix, and past every window."""
    trunk = tuple(range(20, 44))
    return [
        Pass(str(n), row, (Span(len(row) - 1, len(row)), Span(0, len(row))), (Span(2, len(row)),))
        for n, row in enumerate([trunk, (*trunk[:10], 7, 8, 9), (50, 60, 70)])
    ]


def assert_agrees(backend, built):
    text = built.config.get_text_config()
    direction = np.random.default_rng(0).normal(size=text.hidden_size).astype(np.float32)
    edit = Edit("", "add", (1,), direction)
    edited = replace(passes()[0], edit=edit, edited=(5,))
    outputs = backend.run([*passes(), edited], range(text.num_hidden_layers + 1))
    for number, forward_pass in enumerate(outputs.passes):
        streams, logs = literal.run_alone(
            built,
            forward_pass.tokens,
            lambda h: h + torch.tensor(direction),
            edit.layers,
            forward_pass.edited,
        )
        expected = np.stack(
            [streams[:, slice(*span)].mean(axis=1) for span in forward_pass.reads], axis=1
        )
        actual = outputs.vectors[:, 2 * number : 2 * number + 2]
        assert literal.relative_error(actual, expected) < 1e-4
        answer = literal.log_prob(logs, forward_pass.tokens, *forward_pass.answers[0])
        assert outputs.log_probs[number] == pytest.approx(answer, rel=1e-4)


def outcome(kind, folder):
    """Any error but a FarmError, and any wrong number, fails the test."""
    (folder / "default").mkdir()
    (folder / "default/config.json").write_text(json.dumps({"model_type": kind}))
    try:
        find_checkpoint(str(folder / "default"), planning=True)
    except FarmError as error:
        return "refused before weights", error
    try:
        built = library.build(kind)
        built.save_pretrained(folder / "tiny")
    except Exception as error:
        return "unbuilt", error
    try:
        model = Model(kind, find_checkpoint(str(folder / "tiny")), "float32")
        network = load_network(model, CPU)
        trees, remark = trees_are_safe(model, CPU, passes())
        assert trees == model.checkpoint.has_trees == (not remark)
        assert_agrees(TransformersBackend(network, trees=trees), built)
    except FarmError as error:
        return "refused on loading", error
    return "agrees", None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        k if k in SAMPLE.split() else pytest.param(k, marks=pytest.mark.slowest)
        for k in library.KINDS
    ],
)
def test_an_architecture_agrees_with_plain_transformers_or_is_refused_in_one_line(kind, tmp_path):
    lists = {
        "refused before weights": REFUSED_BEFORE_WEIGHTS,
        "refused on loading": REFUSED_ON_LOADING,
        "unbuilt": UNBUILT,
    }
    expected = next((name for name, kinds in lists.items() if kind in kinds.split()), "agrees")
    actual, error = outcome(kind, tmp_path)
    assert actual == expected, error
    if actual == "unbuilt":
        pytest.skip("no tiny model of this architecture can be built")
    assert "\n" not in str(error)
