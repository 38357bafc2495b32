"""The fast path against plain transformers, one prompt at a time."""

import random
import re

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from farm.errors import FarmError
from farm.models.architectures import TREE_ARCHITECTURES, TREE_WRAPPERS
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.passes import Pass
from farm.prompts import Span
from tests import literal, tiny
from tests.helpers import ROOT

LAYERS = range(tiny.DEPTH + 1)
BUDGET = 100


def branching_passes():
    """From 1 to 40 tokens, on both sides of every window and RoPE limit, with forks throughout."""
    generator = random.Random(0)

    def fresh(count):
        return tuple(generator.randrange(2, tiny.VOCABULARY) for _ in range(count))

    trunk = fresh(40)
    forks = [(0, 1), (0, 5), (3, 2), (3, 17), (12, 4), (12, 8), (30, 10), (5, 0), (40, 0), (0, 33)]
    sequences = [trunk[:shared] + fresh(own) for shared, own in forks]
    generator.shuffle(sequences)
    return [
        Pass(
            f"row {row}",
            tokens,
            reads=(Span(len(tokens) - 1, len(tokens)), Span(0, len(tokens))),
            answers=(Span(len(tokens) - 3, len(tokens)),) if len(tokens) > 3 else (),
        )
        for row, tokens in enumerate(sequences)
    ]


def expected_outputs(network, passes):
    vectors, log_probs = [], []
    for forward_pass in passes:
        streams, logs = literal.run_alone(network, forward_pass.tokens)
        vectors += [streams[:, start:stop].mean(axis=1) for start, stop in forward_pass.reads]
        log_probs += [
            literal.log_prob(logs, forward_pass.tokens, *span) for span in forward_pass.answers
        ]
    return np.stack(vectors, axis=1), log_probs


@pytest.mark.parametrize("case", tiny.CONFIGS)
def test_batches_equal_one_prompt_at_a_time(case):
    """Short prompts beside long ones, past sliding windows and the limits of scaled RoPE."""
    network, passes = tiny.network(case), branching_passes()
    backend = TransformersBackend(network, BUDGET)
    assert backend.trees == (case in tiny.TREE_CONFIGS)
    outputs = backend.run(passes, LAYERS)
    vectors, log_probs = expected_outputs(network, outputs.passes)
    assert sorted(p.name for p in outputs.passes) == sorted(p.name for p in passes)
    assert literal.relative_error(outputs.vectors, vectors) < 1e-4
    assert outputs.log_probs == pytest.approx(log_probs, rel=1e-4)


@pytest.mark.parametrize("case", ["llama", "mistral+window", "gemma2+window"])
def test_the_mask_is_right_under_eager_attention(case):
    network = tiny.network(case)
    network.set_attn_implementation("eager")
    outputs = TransformersBackend(network, BUDGET).run(branching_passes(), LAYERS)
    vectors, _ = expected_outputs(network, outputs.passes)
    assert literal.relative_error(outputs.vectors, vectors) < 1e-4


def test_every_architecture_that_gets_trees_is_tested_and_documented():
    configs = [*map(tiny.config, tiny.TREE_CONFIGS)]
    tested = {part.model_type for c in configs for part in (c, c.get_text_config())}
    assert tested == {*TREE_ARCHITECTURES, *TREE_WRAPPERS}
    page = (ROOT / "docs/sweeps.md").read_text()
    rows = re.findall(r"^\| [^|]*prefix trees[^|]*\|(.*)\|$", page, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == tested


def test_the_comparison_notices_a_window_that_is_ignored(monkeypatch):
    monkeypatch.setitem(TREE_ARCHITECTURES, "mistral", "none")
    network = tiny.network("mistral+window")
    outputs = TransformersBackend(network, BUDGET).run(branching_passes(), LAYERS)
    vectors, _ = expected_outputs(network, outputs.passes)
    assert literal.relative_error(outputs.vectors, vectors) > 0.01


def test_padding_does_not_shift_learned_positions():
    backend = TransformersBackend(tiny.network("gpt2"), trees=False)
    short = Pass("short", (7,), reads=(Span(0, 1),))
    long = Pass("long", tuple(range(10, 50)), reads=(Span(39, 40),))
    beside = backend.run([short, long], LAYERS)
    alone = backend.run([short], LAYERS).vectors[:, 0]
    assert literal.relative_error(beside.vectors[:, beside.passes.index(short)], alone) < 1e-5


@pytest.mark.parametrize("layer", [1, tiny.DEPTH])
def test_a_layer_is_a_block_output_whether_or_not_the_pass_stops_there(layer):
    network = tiny.network()
    backend = TransformersBackend(network)
    forward_pass = Pass("one", (5, 6, 7), reads=(Span(2, 3),))
    alone = backend.run([forward_pass], [layer]).vectors[0, 0]
    np.testing.assert_array_equal(alone, backend.run([forward_pass], LAYERS).vectors[layer, 0])
    expected = literal.run_alone(network, forward_pass.tokens)[0][layer, -1]
    assert literal.relative_error(alone, expected) < 1e-5
    states = network(torch.tensor([forward_pass.tokens]), output_hidden_states=True).hidden_states
    is_normed = literal.relative_error(states[layer][0, -1].detach(), alone) > 0.1
    assert is_normed == (layer == tiny.DEPTH)


def test_a_pass_stops_after_the_last_wanted_layer():
    network, calls = tiny.network(), []
    network.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    TransformersBackend(network).run([Pass("one", (5, 6), reads=(Span(1, 2),))], [1])
    assert not calls


def test_the_order_of_passes_changes_no_bit():
    backend, passes = TransformersBackend(tiny.network(), BUDGET), branching_passes()
    forwards, backwards = backend.run(passes, LAYERS), backend.run(passes[::-1], LAYERS)
    assert forwards.passes == backwards.passes
    np.testing.assert_array_equal(forwards.vectors, backwards.vectors)


def test_a_last_token_does_not_keep_its_whole_stream_alive():
    network, streams, alive = tiny.network(), [], []

    def count(_block, _inputs, stream):
        streams.append(StorageWeakRef(stream.untyped_storage()))
        alive.append(sum(not ref.expired() for ref in streams))

    for block in network.model.layers:
        block.register_forward_hook(count)
    passes = [Pass(str(n), (n,) * 300, reads=(Span(299, 300),)) for n in range(200)]
    outputs = TransformersBackend(network).run(passes, LAYERS)
    assert len(streams) > 50
    assert max(alive) <= tiny.DEPTH
    assert all(ref.expired() for ref in streams)
    assert outputs.vectors.base is None


def test_bfloat16_does_not_round_the_gap_between_two_answers():
    network, inputs = tiny.network().bfloat16(), []
    network.lm_head.weight.data[9] = network.lm_head.weight.data[8]
    network.lm_head.weight.data[8:10, 0] = torch.tensor([0.001, 0.002])
    network.model.norm.register_forward_hook(lambda *args: inputs.append(args[2][0, 1].double()))
    passes = [Pass(str(n), (3, 4, n), answers=(Span(2, 3),)) for n in (8, 9)]
    first, second = TransformersBackend(network).run(passes, []).log_probs
    logits = network.lm_head.weight.detach().double() @ inputs[0]
    assert first - second == pytest.approx(float(logits[8] - logits[9]), abs=2e-6)
    assert 2e-5 < abs(first - second) < 0.01


def test_a_nan_stops_the_run_and_names_its_own_row():
    network = tiny.network()
    network.model.embed_tokens.weight.data[9] = float("nan")
    passes = [Pass(f"row {n}", (3, 4, n), reads=(Span(2, 3),)) for n in range(5, 12)]
    with pytest.raises(FarmError, match=r"^row 9: the model gives NaN"):
        TransformersBackend(network).run(passes, LAYERS)
