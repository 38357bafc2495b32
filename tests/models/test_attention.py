"""Each kind of attention against the dense mask and against one prompt at a time."""

import random

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import flex_attention as integration

from farm.models.backends.hf import tree_attention
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.backends.hf.batches import Batch
from farm.models.backends.hf.fast_paths import FLEX
from farm.models.backends.hf.flex_attention import BLOCK, block_mask
from farm.models.edits import Edit
from farm.models.passes import Pass
from farm.models.trie import build_trie, in_prefix_order
from farm.prompts import Span
from tests import literal, tiny
from tests.models.test_backend import LAYERS, branching_passes, expected_outputs

CPU = torch.device("cpu")
TREE_CASES = list(tiny.TREE_CONFIGS)
# No fused kernel has their soft cap, or their sinks.
EAGER = ("gemma2", "gpt_oss")


def deep_passes(seed=0, length=500, count=6):
    """They fork anywhere along a long trunk, and one shares nothing."""
    generator = random.Random(seed)

    def fresh(size):
        return tuple(generator.choices(range(2, tiny.VOCABULARY), k=size))

    rows = [fresh(length), fresh(length // 3)]
    for _ in range(count):
        start = generator.choice(rows)[: generator.randrange(1, length)]
        rows.append((start + fresh(generator.randrange(1, 200)))[:length])
    return in_prefix_order(
        Pass(str(n), row, (Span(len(row) - 1, len(row)), Span(0, len(row))))
        for n, row in enumerate(dict.fromkeys(rows))
    )


def wide_window_network(case, **changes):
    """A window that spans whole blocks of flex attention."""
    is_windowed = tiny.CONFIGS[case].get("sliding_window")
    return tiny.network(case, **({"sliding_window": 300} if is_windowed else {}) | changes)


def dense_mask_of(mask):
    """A compiled kernel skips unlisted blocks, and applies the rule to partial ones alone."""

    def listed(counts, indices):
        blocks = torch.zeros(indices.shape[2:], dtype=torch.bool)
        for row, (count, order) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
            blocks[row, order[:count].long()] = True
        return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    whole = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & whole).any()
    return whole | partial & create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, "cpu")[0, 0]


@pytest.mark.parametrize("window", [None, 1, 8, 128, 129, 255, 256, 257, 300])
@pytest.mark.parametrize("seed", range(3))
def test_flex_masks_and_lists_of_blocks_equal_the_dense_mask(seed, window):
    tree, paths = build_trie(deep_passes(seed, length=700))
    size = -(-len(tree) // BLOCK) * BLOCK
    dense = np.eye(size, dtype=bool)
    for path in paths:
        for depth, node in enumerate(path):
            dense[node, path[max(0, depth + 1 - (window or size)) : depth + 1]] = True
    mask = block_mask(tree.padded(size), window, CPU)
    np.testing.assert_array_equal(dense_mask_of(mask), dense)
    blocks = dense.reshape(-1, BLOCK, size // BLOCK, BLOCK)
    assert mask.full_kv_num_blocks.sum() == blocks.all(axis=(1, 3)).sum()
    if window is None:
        assert (mask.kv_num_blocks + mask.full_kv_num_blocks).sum() == blocks.any(axis=(1, 3)).sum()


def test_flex_attention_skips_the_blocks_beyond_a_window():
    mask = block_mask(build_trie(unshared_passes([32 * BLOCK]))[0], 2 * BLOCK, CPU)
    assert (mask.kv_num_blocks + mask.full_kv_num_blocks).max() == 3


# Only a GPU runs flex attention with sinks.
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", [case for case in TREE_CASES if case != "gpt_oss+window"])
def test_flex_attention_on_its_lists_of_blocks_equals_one_prompt_at_a_time(case, monkeypatch):
    masks = []

    def uncompiled(*heads, block_mask, training, **options):
        masks.append(block_mask)
        visible = dense_mask_of(block_mask)
        mask = create_block_mask(lambda _b, _h, q, k: visible[q, k], 1, 1, *visible.shape, "cpu")
        return flex_attention(*heads, block_mask=mask, **options)

    monkeypatch.setattr(integration, "compile_friendly_flex_attention", uncompiled)
    network, passes = wide_window_network(case), deep_passes()
    if case.endswith("dynamic-rope"):
        passes = [p for p in passes if len(p.tokens) == 500]
    with torch.inference_mode(), torch.compiler.set_stance("force_eager"):
        vectors, _ = TransformersBackend(network).forward(
            Batch.of(passes, is_tree=True), LAYERS, FLEX
        )
    assert literal.relative_error(vectors, expected_outputs(network, passes)[0]) < 1e-4
    assert [bool(mask.full_kv_num_blocks.any()) for mask in masks] == [True] * tiny.DEPTH


@pytest.mark.parametrize(
    "case", ["llama", "gpt2", "mistral+window", "gemma2+window", "gpt_oss+window", "deepseek_v3"]
)
@pytest.mark.parametrize("seed", range(2))
def test_a_deep_tree_in_groups_of_runs_equals_one_prompt_at_a_time(case, seed, monkeypatch):
    monkeypatch.setattr(tree_attention, "MASK_ENTRIES", 40_000)
    monkeypatch.setattr(tree_attention, "MIN_TRUNK", 100)
    network, passes = wide_window_network(case), deep_passes(seed)
    with torch.inference_mode():
        vectors, _ = TransformersBackend(network).forward(Batch.of(passes, is_tree=True), LAYERS)
    assert literal.relative_error(vectors, expected_outputs(network, passes)[0]) < 1e-4


def unshared_passes(lengths):
    """All start with the same first token, as a tokenizer's texts do."""
    generator = random.Random(0)
    rows = [(0, n + 2, *generator.choices(range(300), k=k - 2)) for n, k in enumerate(lengths)]
    return [Pass(str(n), row, (Span(len(row) - 1, len(row)),)) for n, row in enumerate(rows)]


@pytest.mark.parametrize("case", TREE_CASES)
def test_rows_that_share_nothing_take_causal_attention_where_that_is_exact(case):
    network, passes = (
        wide_window_network(case),
        unshared_passes([100, 99, 98, 97, 60, 60, 59, 59, 58, 58]),
    )
    backend = TransformersBackend(network, 400)
    if not case.endswith("dynamic-rope"):
        shapes = [batch.tokens.shape for batch in backend.prepare(passes) if batch.tree is None]
        assert shapes == ([] if case.startswith(EAGER) else [(4, 100), (6, 60)])
    outputs = backend.run(passes, LAYERS)
    expected, _ = expected_outputs(network, outputs.passes)
    assert literal.relative_error(outputs.vectors, expected) < 1e-4


@pytest.mark.parametrize(
    ("case", "lengths", "trees"),
    [
        ("mistral+window", [300], [False]),
        ("mistral+window", [301], [True]),
        ("llama", [400, 150, 80, 40], [False, True]),
    ],
)
def test_rows_past_a_window_or_of_uneven_lengths_go_in_a_tree(case, lengths, trees):
    batches = TransformersBackend(wide_window_network(case), 400).prepare(unshared_passes(lengths))
    assert [batch.tree is not None for batch in batches] == trees


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (t.untyped_storage().nbytes() for t in tree_leaves(result) if torch.is_tensor(t))
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("case", ["llama", "mistral+window", "gemma2+window", "deepseek_v3"])
@pytest.mark.parametrize("fork", [None, 0.5, 0.99])
def test_no_tensor_grows_with_the_square_of_a_texts_length(case, fork, monkeypatch):
    monkeypatch.setattr(tree_attention, "MASK_ENTRIES", 2**16)
    backend = TransformersBackend(tiny.network(case, num_hidden_layers=2, layer_types=None))

    def largest(length):
        (forward_pass,) = unshared_passes([length])
        passes = [forward_pass]
        if fork:
            at = int(fork * length)
            passes.append(
                Pass(
                    "",
                    forward_pass.tokens[:at] + forward_pass.tokens[at:][::-1],
                    forward_pass.reads,
                )
            )
        with LargestTensor() as watch:
            backend.run(passes, [2])
        return watch.size

    assert largest(4096) <= 2.2 * largest(2048)


# In these two, transformers itself reads positions or the choice of experts back.
@pytest.mark.parametrize(
    "case", [c for c in TREE_CASES if c not in ("llama+dynamic-rope", "mixtral+window")]
)
def test_a_batch_is_launched_without_reading_anything_back(case):
    """The meta device holds no values, and raises if one is asked for."""
    edit = Edit("", "reflect", (1,), np.ones(tiny.WIDTH), centre=np.ones(tiny.WIDTH))
    passes = [*branching_passes(), Pass("", (3, 4, 5), (Span(2, 3),), edit=edit, edited=(1,))]
    backend = TransformersBackend(wide_window_network(case).bfloat16().to("meta"), 100)
    batches = backend.prepare(passes) + backend.prepare(unshared_passes([50, 50]))
    assert case.startswith(EAGER) or {b.tree is None for b in batches} == {True, False}
    wait = backend.launch(batches, LAYERS)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        wait()


def test_a_flex_mask_is_built_without_reading_anything_back():
    tree, _ = build_trie(deep_passes())
    assert block_mask(tree.padded(2048), 300, torch.device("meta")).kv_indices.is_meta


def test_tokens_leave_the_device_in_the_models_dtype_and_means_in_float32():
    backend = TransformersBackend(tiny.network().bfloat16())
    last, mean = (Pass("", (3, 4, 5), (Span(start, 3),)) for start in (2, 0))
    dtypes = [backend.run([p], LAYERS).parts[0].dtype for p in (last, mean)]
    assert dtypes == [torch.bfloat16, torch.float32]
