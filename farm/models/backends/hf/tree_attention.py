"""Attention over a prefix tree on any device, in memory that grows in line with the tree.

Nodes are in depth-first order, so all that a run of them attends to is itself and the ancestors of
its first node. Each run becomes a row of a batch, which the model's own kind of attention takes.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from farm.models.backends.hf.attention import Attended, Heads, causal_attention
from farm.models.devices import to_device
from farm.models.trie import Tree

# Fused attention kernels want lengths that are multiples of this.
ALIGNMENT = 16
# Runs are taken a few at a time, so that a mask has at most about so many entries.
MASK_ENTRIES = 2**22
# A first path of at least so many nodes is worth a call of its own, which needs no mask.
MIN_TRUNK = 1024

Keys = Int[Tensor, "run key"]
Mask = Float[Tensor, "run 1 query key"]


def run_length(tree: Tree) -> int:
    """Picks a run's length. Short runs waste less on siblings; long ones copy ancestors less."""
    depth = int(tree.depths.max()) + 1
    return _aligned(max(32, min(depth // 4, MASK_ENTRIES // depth)))


class RunAttention:
    def __init__(
        self, tree: Tree, window: int | None, device: torch.device, dtype: torch.dtype, eager: bool
    ) -> None:
        """Plans the attention over a tree that is padded to a whole number of runs."""
        self._length = length = run_length(tree)
        self._window, self._dtype, self._is_eager = window, dtype, eager
        self._depths, self._ends = to_device(tree.depths, device), to_device(tree.ends, device)
        depths = tree.depths.reshape(-1, length)
        # No query of a run sees an ancestor of less depth than this.
        floors = (depths.min(axis=1) - (window or len(tree)) + 1).clip(0)
        self._floors, self._ancestors = to_device(floors, device), depths[:, 0] - floors

        trunk = min(int((tree.depths == np.arange(len(tree))).sum()), window or len(tree))
        first = trunk // length if trunk >= MIN_TRUNK and not eager else 0
        self._trunk = first * length
        count = max(1, MASK_ENTRIES // (length * (length + int(self._ancestors.max()))))
        starts = range(first, len(depths), count)
        self._groups = [slice(start, min(start + count, len(depths))) for start in starts]
        # More than one mask would take quadratic memory, so then each layer builds them anew.
        self._cached_mask = self._keys_and_mask(self._groups[0]) if len(self._groups) == 1 else None

    def __call__(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, options: Mapping[str, Any]
    ) -> Attended:
        parts = []
        if self._trunk:
            on_trunk = [heads[:, :, : self._trunk] for heads in (query, key, value)]
            parts.append(causal_attention(module, on_trunk[0], on_trunk[1], on_trunk[2], options))
        queries = query[0].transpose(0, 1).unflatten(0, (-1, self._length)).transpose(1, 2)
        for runs in self._groups:
            keys, mask = self._cached_mask or self._keys_and_mask(runs)
            inputs = queries[runs], _gather(key, keys), _gather(value, keys), mask
            if self._is_eager:
                eager = sys.modules[type(module).__module__].eager_attention_forward
                parts.append(eager(module, *inputs, **options)[0].flatten(0, 1)[None])
            else:
                parts.append(_fused(*inputs, options.get("scaling")))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _keys_and_mask(self, runs: slice) -> tuple[Keys, Mask]:
        """Returns each run's keys (its first node's ancestors by depth, then itself) and mask."""
        nodes = torch.arange(runs.stop * self._length, device=self._depths.device)
        depths, ends = self._depths[: len(nodes)], self._ends[: len(nodes)]
        queries = nodes.view(-1, self._length)[runs]
        firsts, width = queries[:, :1], _aligned(int(self._ancestors[runs].max()))
        # Other nodes go to a spare column. Picking the ancestors out would wait for the device.
        columns = depths - self._floors[runs, None]
        columns = columns.where((nodes < firsts) & (firsts < ends) & (columns >= 0), width)
        ancestors = nodes.new_full((len(queries), width + 1), -1)
        ancestors.scatter_(1, columns, nodes.expand_as(columns))
        keys = torch.cat([ancestors[:, :width], queries], dim=1)
        key, query = keys[:, None], queries[:, :, None]
        allowed = (key <= query) & (query < ends[key].where(key >= 0, 0))
        if self._window:
            allowed &= depths[query] < depths[key] + self._window
        # Eager attention adds the mask to its logits, so a boolean one would be silently wrong.
        mask = torch.full_like(allowed, torch.finfo(self._dtype).min, dtype=self._dtype)
        return keys.clamp_min(0), mask.masked_fill_(allowed, 0)[:, None]


def _gather(heads: Heads, keys: Keys) -> Heads:
    by_node = heads[0].transpose(0, 1).index_select(0, keys.flatten())
    return torch.unflatten(by_node, 0, keys.shape).transpose(1, 2)


def _fused(queries: Heads, key: Heads, value: Heads, mask: Mask, scale: float | None) -> Attended:
    # Heads that share their keys become more queries of one head, so the keys are not repeated.
    runs, heads, length, _ = queries.shape
    group = heads // key.shape[1]
    queries = queries.unflatten(1, (-1, group)).flatten(2, 3)
    mask = mask.tile(group, 1) if group > 1 else mask
    attended = nn.functional.scaled_dot_product_attention(queries, key, value, mask, scale=scale)
    attended = torch.unflatten(attended, 2, (group, length)).permute(0, 3, 1, 2, 4)
    return attended.reshape(1, runs * length, heads, -1)


def _aligned(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT
