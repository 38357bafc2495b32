"""Attention over a prefix tree as one block-sparse kernel, which torch compiles for a GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.flex_attention import flex_attention_forward

from farm.models.backends.hf.attention import Attended, Heads
from farm.models.devices import to_device
from farm.models.trie import Tree

BLOCK = 128
# A single block would be compiled apart from all other lengths.
MIN_NODES = 2 * BLOCK

Blocks = Bool[np.ndarray, "query_block key_block"]


class FlexAttention:
    def __init__(self, tree: Tree, window: int | None, device: torch.device) -> None:
        """Builds the mask of a tree that is padded to a whole number of blocks."""
        self.mask = block_mask(tree, window, device)

    def __call__(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, options: Mapping[str, Any]
    ) -> Attended:
        return flex_attention_forward(module, query, key, value, self.mask, **options)[0]


def block_mask(tree: Tree, window: int | None, device: torch.device) -> BlockMask:
    """Builds the mask from each block's extremes, as torch's builder visits every pair of nodes."""
    # A key is out of sight from this depth on. As data, it costs no compilation for each window.
    horizons = tree.depths + (window or len(tree))
    depths, ends, horizon = (to_device(a, device) for a in (tree.depths, tree.ends, horizons))

    def attends(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (depths[query] < horizon[key])

    firsts = np.arange(0, len(tree), BLOCK)
    lasts = firsts + BLOCK - 1
    (min_depth, max_depth), (min_end, max_end), (min_horizon, max_horizon) = (
        (np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts))
        for values in (tree.depths, tree.ends, horizons)
    )
    # The same rule, for the most and for the least favourable pair that two blocks could hold.
    any_pair = (firsts <= lasts[:, None]) & (firsts[:, None] < max_end)
    any_pair &= min_depth[:, None] < max_horizon
    all_pairs = (lasts <= firsts[:, None]) & (lasts[:, None] < min_end)
    all_pairs &= max_depth[:, None] < min_horizon
    masked = _block_indices(any_pair & ~all_pairs, device)
    return BlockMask.from_kv_blocks(*masked, *_block_indices(all_pairs, device), BLOCK, attends)


def _block_indices(blocks: Blocks, device: torch.device) -> tuple[Tensor, Tensor]:
    """Counts each query block's key blocks, and orders their indices with those first."""
    counts = blocks.sum(axis=1, dtype=np.int32)
    order = np.argsort(~blocks, axis=1, kind="stable").astype(np.int32)
    return to_device(counts[None, None], device), to_device(order[None, None], device)
