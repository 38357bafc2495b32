"""Attention over a prefix tree as one block-sparse kernel, which torch compiles for a GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers.integrations.flex_attention import flex_attention_forward

from farm.models.backends.hf.attention import Heads, Mixed
from farm.models.devices import send
from farm.models.trie import Tree

BLOCK = 128
# A single block would be compiled apart from all other lengths.
LEAST_NODES = 2 * BLOCK

Blocks = Bool[np.ndarray, "query_block key_block"]


class FlexAttention:
    def __init__(self, tree: Tree, window: int | None, device: torch.device) -> None:
        """The tree is padded to a whole number of blocks."""
        self.mask = block_mask(tree, window, device)

    def __call__(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, options: Mapping[str, Any]
    ) -> Mixed:
        return flex_attention_forward(module, query, key, value, self.mask, **options)[0]


def block_mask(tree: Tree, window: int | None, device: torch.device) -> BlockMask:
    """Made from each block's extremes, as torch's own builder would visit every pair of nodes."""
    # A key is out of sight from this depth on. As data, it costs no compilation for each window.
    horizons = tree.depths + (window or len(tree))
    depths, ends, horizon = (send(each, device) for each in (tree.depths, tree.ends, horizons))

    def attends(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (depths[query] < horizon[key])

    firsts = np.arange(0, len(tree), BLOCK)
    lasts = firsts + BLOCK - 1
    (least_depth, most_depth), (least_end, most_end), (least_horizon, most_horizon) = (
        (np.minimum.reduceat(each, firsts), np.maximum.reduceat(each, firsts))
        for each in (tree.depths, tree.ends, horizons)
    )
    # The same rule, for the most and for the least favourable pair that two blocks could hold.
    some = (firsts <= lasts[:, None]) & (firsts[:, None] < most_end)
    some &= least_depth[:, None] < most_horizon
    every = (lasts <= firsts[:, None]) & (lasts[:, None] < least_end)
    every &= most_depth[:, None] < least_horizon
    masked, unmasked = _listed(some & ~every, device), _listed(every, device)
    return BlockMask.from_kv_blocks(*masked, *unmasked, BLOCK, attends)


def _listed(blocks: Blocks, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each block of queries, the number of its blocks of keys, and those first in a list."""
    counts = blocks.sum(axis=1, dtype=np.int32)
    order = np.argsort(~blocks, axis=1, kind="stable").astype(np.int32)
    return send(counts[None, None], device), send(order[None, None], device)
