"""Edited passes against a plain hook on one prompt."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from farm.errors import FarmError
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.edits import Edit
from farm.models.generation import generate
from farm.models.passes import Pass
from farm.models.tokens import Tokenizer
from farm.models.trie import in_prefix_order, new_nodes
from farm.prompts import Span
from tests import literal, tiny
from tests.helpers import Extraction, prompt

LAYERS = range(tiny.DEPTH + 1)
DIRECTION, CENTRE = np.random.default_rng(0).normal(size=(2, tiny.WIDTH)).astype(np.float32)
ADD = Edit("up", "add", (1, 2), DIRECTION, strength=2)
CLEAN = Pass("clean", tuple(range(10, 30)), (Span(3, 4), Span(19, 20)), answers=(Span(18, 20),))
EDITED_TOKENS = (8, 9, 14)


def edited(edit, forward_pass=CLEAN, at=EDITED_TOKENS):
    return replace(forward_pass, name=edit.name, edit=edit, edited=at)


def by_pass(network, passes):
    """Each pass's vectors by layer and read, and its answer."""
    outputs = TransformersBackend(network).run(passes, LAYERS)
    vectors = np.split(outputs.vectors, len(passes), axis=1)
    results = dict(zip(outputs.passes, zip(vectors, outputs.log_probs, strict=True), strict=True))
    return [results[p] for p in passes]


def formula(kind, strength):
    direction, centre = torch.tensor(DIRECTION), torch.tensor(CENTRE)
    projection = torch.outer(direction, direction) / (direction @ direction)
    return {
        "add": lambda h: h + strength * direction,
        "project-out": lambda h: h - strength * projection @ (h - centre),
        "reflect": lambda h: h - 2 * strength * projection @ (h - centre),
    }[kind]


@pytest.mark.parametrize("case", ["llama", "gpt2", "gemma2+window", "bloom"])
def test_edits_in_one_batch_equal_plain_hooks_and_leave_the_clean_prompt_alone(case):
    network = tiny.network(case)
    fork = replace(CLEAN, tokens=(*CLEAN.tokens[:16], 5, 6, 7, 8))
    edits = [
        Edit(kind, kind, layers, DIRECTION, strength, CENTRE)
        for kind in ("add", "project-out", "reflect")
        for layers, strength in [((1, 2), 1), ((0, 3), 0.5)]
    ]
    passes = [CLEAN, fork]
    passes += [edited(e, p, at) for e in edits for p in passes for at in (EDITED_TOKENS, (8, 19))]
    for forward_pass, (vectors, answer) in zip(passes, by_pass(network, passes), strict=True):
        how = (
            (formula(forward_pass.edit.kind, forward_pass.edit.strength), forward_pass.edit.layers)
            if forward_pass.edit
            else ()
        )
        streams, logs = literal.run_alone(
            network, forward_pass.tokens, *how, at=forward_pass.edited
        )
        assert literal.relative_error(vectors, streams[:, [3, 19]]) < 1e-4
        assert answer == pytest.approx(
            literal.log_prob(logs, forward_pass.tokens, 18, 20), rel=1e-4
        )


@pytest.mark.parametrize("kind", ["add", "project-out", "reflect"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strength_zero_is_the_clean_run(kind, dtype):
    network = tiny.network().to(dtype)
    ((clean, clean_answer),) = by_pass(network, [CLEAN])
    ((vectors, answer),) = by_pass(network, [edited(replace(ADD, kind=kind, strength=0))])
    np.testing.assert_array_equal(vectors, clean)
    assert answer == clean_answer


def test_a_later_token_changes_one_layer_after_the_first_edit_and_an_earlier_one_never():
    network = tiny.network()
    ((clean, _),), ((vectors, _),) = (by_pass(network, [p]) for p in (CLEAN, edited(ADD)))
    np.testing.assert_array_equal(vectors[:, 0], clean[:, 0])
    np.testing.assert_array_equal(vectors[:2, 1], clean[:2, 1])
    assert literal.relative_error(vectors[2, 1], clean[2, 1]) > 0.01


def test_projecting_out_leaves_nothing_along_the_direction_and_reflecting_twice_undoes():
    vectors, centre = torch.randn(5, tiny.WIDTH), torch.tensor(CENTRE)
    flat = Edit("", "project-out", (1,), DIRECTION, centre=CENTRE)(vectors)
    assert ((flat - centre) @ torch.tensor(DIRECTION)).abs().max() < 1e-4
    mirror = Edit("", "reflect", (1,), DIRECTION, centre=CENTRE)
    torch.testing.assert_close(mirror(mirror(vectors)), vectors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_edit_smaller_than_the_dtypes_steps_is_not_rounded_away(dtype):
    torch.manual_seed(0)
    vectors = torch.randn(50, 4096).to(dtype)
    direction = torch.randn(4096) * torch.finfo(dtype).eps / 30

    def arrived(after):
        return float((after.float() - vectors.float()).mean(0) @ direction / direction.norm() ** 2)

    assert arrived((vectors.float() + direction).to(dtype)) < 0.5
    assert arrived(Edit("", "add", (1,), direction.numpy())(vectors)) == pytest.approx(1, abs=0.1)


def test_only_the_prefix_before_the_first_edited_token_is_shared():
    passes = [CLEAN, edited(ADD), edited(replace(ADD, strength=3))]
    assert sum(new_nodes(in_prefix_order(passes))) == 8 + 3 * 12


def test_no_hook_survives_an_exception():
    network = tiny.network()
    ((before, _),) = by_pass(network, [CLEAN])
    with network.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError):
            by_pass(network, [edited(ADD)])
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())
    np.testing.assert_array_equal(by_pass(network, [CLEAN])[0][0], before)


@pytest.mark.parametrize("skipped", range(tiny.DEPTH))
def test_an_image_block_passes_its_input_through_and_takes_edits(skipped):
    network = tiny.network("mllama", cross_attention_layers=[skipped])
    before, after = (edited(replace(ADD, layers=(n,)), at=(3,)) for n in (skipped, skipped + 1))
    (clean, _), (early, answer), (late, same) = by_pass(network, [CLEAN, before, after])
    np.testing.assert_array_equal(clean[skipped + 1], clean[skipped])
    np.testing.assert_array_equal(late[skipped], clean[skipped])
    np.testing.assert_allclose(late[skipped + 1, 0], clean[skipped, 0] + 2 * DIRECTION, atol=1e-6)
    assert literal.relative_error(late[skipped + 1 :], early[skipped + 1 :]) < 1e-5
    assert same == pytest.approx(answer, rel=1e-5)


@pytest.mark.parametrize(
    ("order", "layers", "message"),
    [
        ((0, 2), [2], "skips block 2"),
        ((0, 2), [3], "skips block 2"),
        ((0, 1), [3], "skips block 3"),
        ((1, 2), [0], "skips block 1"),
        ((0, 1, 1, 2), [3], "runs block 2 again"),
    ],
)
def test_a_layer_or_an_edit_that_is_not_visited_once_is_an_error(order, layers, message):
    class Reordered(torch.nn.ModuleList):
        def __getitem__(self, at):
            return [self[n] for n in order] if isinstance(at, slice) else super().__getitem__(at)

    network = tiny.network()
    network.model.layers.__class__ = Reordered
    with pytest.raises(FarmError, match=message):
        TransformersBackend(network).run([replace(edited(ADD), answers=())], layers)


def test_a_block_that_gives_several_streams_is_an_error():
    network = tiny.network()
    network.model.layers[1].register_forward_hook(lambda *args: torch.stack([args[2]] * 2))
    with pytest.raises(FarmError, match="no single stream at layer 2"):
        by_pass(network, [CLEAN])


@pytest.mark.parametrize("case", ["llama", "mllama", "qwen3_vl"])
def test_generation_is_greedy_whatever_the_checkpoint_asks_for(model_folder, case):
    network = tiny.network(case)
    (encoding,) = Tokenizer(find_checkpoint(str(model_folder))).encode([prompt("The city is")])
    tokens = list(encoding.tokens)
    while len(tokens) < len(encoding.tokens) + 30:
        tokens.append(int(literal.run_alone(network, tokens)[1][-1].argmax()))
    greedy = tokens[len(encoding.tokens) :]
    asked = {"repetition_penalty": 5.0, "num_beams": 2, "suppress_tokens": greedy[:1]}
    network.generation_config.update(eos_token_id=None, **asked)
    assert generate(network, encoding, replace(ADD, strength=0), 30) == greedy
    network.generation_config.eos_token_id = greedy[3]
    stopped = generate(network, encoding, replace(ADD, strength=0), 30)
    assert stopped == greedy[: greedy.index(greedy[3]) + 1]
    assert network.generation_config.repetition_penalty == 5


def test_each_edit_is_stored_under_keys_of_its_own(tmp_path, model_folder):
    asked = [prompt("The city is in Europe.", place="city is")]

    def computed(*edits):
        return Extraction(tmp_path, model_folder, asked, [3], edits=edits).computed

    changes = [
        {},
        {"kind": "reflect"},
        {"kind": "reflect", "centre": CENTRE},
        {"layers": (1,)},
        {"direction": -DIRECTION},
        {"strength": 3},
        {"span": "place"},
        {"span": "place", "tokens": "last"},
    ]
    assert computed() == 1
    assert [computed(replace(ADD, **change)) for change in changes] == [1] * len(changes)
    assert (computed(), computed(replace(ADD, name="other", strength=2.0))) == (0, 0)
