"""Attention over a prefix tree, at a cost that grows with its depth and not with its size.

Nodes are in depth-first order, so all that a run of them attends to is itself and the ancestors of
its first node. Each run becomes a row of a batch, which the model's own attention then takes.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME = "farm_branches"
# Fused attention kernels want lengths that are multiples of this.
ALIGNMENT = 16
UNGROUPED = nn.Module()

Heads = Float[Tensor, "1 head node channel"]


def run_length(depth: int) -> int:
    """Shorter runs waste less on siblings, and longer ones copy their ancestors less often."""
    return _aligned(max(32, depth // 4))


@dataclass(frozen=True, eq=False)
class Branches:
    keys: Int[Tensor, "run key"]
    above: Bool[Tensor, "run query key"]
    distances: Int[Tensor, "run query key"]
    is_eager: bool

    @classmethod
    def of(
        cls, depths: Int[Tensor, " node"], ends: Int[Tensor, " node"], length: int, is_eager: bool
    ) -> Self:
        nodes = torch.arange(len(depths), device=depths.device)
        queries = nodes.view(-1, length)
        firsts = queries[:, :1]
        run, ancestor = ((nodes < firsts) & (firsts < ends)).nonzero(as_tuple=True)
        ancestors = nodes.new_full((len(queries), _aligned(int(depths[firsts].max()))), -1)
        ancestors[run, depths[ancestor]] = ancestor
        keys = torch.cat([ancestors, queries], dim=1)
        key, query = keys[:, None], queries[:, :, None]
        # Padding attends to itself, as a row with nothing to attend to can give NaN.
        above = (key >= 0) & (key <= query) & (query < ends[key]) | (key == query)
        return cls(keys.clamp_min(0), above, depths[query] - depths[key], is_eager)

    def mask(
        self, dtype: torch.dtype, window: int | None = None
    ) -> Float[Tensor, "run 1 query key"]:
        allowed = self.above if window is None else self.above & (self.distances < window)
        # Eager attention adds the mask to its logits, so a boolean one would be silently wrong.
        mask = torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)
        return mask[:, None]


@contextmanager
def attending_by_branch(config: PreTrainedConfig) -> Iterator[None]:
    own = config._attn_implementation
    config._attn_implementation = NAME
    try:
        yield
    finally:
        config._attn_implementation = own


def _attend(
    module: nn.Module,
    query: Heads,
    key: Heads,
    value: Heads,
    attention_mask: Tensor,
    *,
    branches: Branches,
    **options: Any,
) -> tuple[Float[Tensor, "1 node head channel"], None]:
    keys = branches.keys.to(query.device)
    queries = query[0].transpose(0, 1).unflatten(0, (len(keys), -1)).transpose(1, 2)
    key, value = (
        each[0]
        .transpose(0, 1)
        .index_select(0, keys.flatten())
        .unflatten(0, keys.shape)
        .transpose(1, 2)
        for each in (key, value)
    )
    if branches.is_eager:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        mixed, _ = eager(module, queries, key, value, attention_mask, **options)
        return mixed.flatten(0, 1)[None], None
    # Heads that share their keys become more queries of one head, so the keys are not repeated.
    group = queries.shape[1] // key.shape[1]
    queries = queries.unflatten(1, (-1, group)).flatten(2, 3)
    mask = attention_mask.tile(group, 1) if group > 1 else attention_mask
    mixed, _ = sdpa_attention_forward(UNGROUPED, queries, key, value, mask, **options)
    mixed = mixed.unflatten(1, (group, -1)).permute(0, 2, 3, 1, 4)
    return mixed.reshape(1, query.shape[2], query.shape[1], -1), None


def _aligned(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


AttentionInterface.register(NAME, _attend)
