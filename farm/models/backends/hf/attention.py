"""Puts an attention function of our own in place of a model's, for one pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

# transformers builds no mask for a name that it does not know, and so reads nothing back.
NAME = "farm"

Heads = Float[Tensor, "row head node channel"]
Attended = Float[Tensor, "row node head channel"]
Attention = Callable[[nn.Module, Heads, Heads, Heads, Mapping[str, Any]], Attended]
"""Takes a block's attention module, its queries, keys and values, and its options."""


@contextmanager
def custom_attention(config: PreTrainedConfig) -> Iterator[None]:
    """Makes the model take an `Attention` as `attention`, or as a layer type's mask."""
    before = config._attn_implementation
    config._attn_implementation = NAME
    try:
        yield
    finally:
        config._attn_implementation = before


def causal_attention(
    _module: nn.Module, query: Heads, key: Heads, value: Heads, options: Mapping[str, Any]
) -> Attended:
    """Applies causal attention with no mask, as no token sees the padding on its right."""
    group = query.shape[1] // key.shape[1]
    if group > 1 and query.device.type != "cpu":
        # Given grouped heads in float32, a GPU falls back to a kernel with quadratic memory.
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        group = 1
    channels = value.shape[3]
    if channels < query.shape[3] and query.device.type == "cpu":
        # So does a CPU, given values that are narrower than the queries, as DeepSeek's are.
        value = torch.nn.functional.pad(value, (0, query.shape[3] - channels))
    attended = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=group > 1
    )
    return attended[..., :channels].transpose(1, 2).contiguous()


def dispatch_by_device(attentions: Mapping[torch.device, Attention]) -> Attention:
    """Combines the attention functions of several devices into one that follows its queries."""
    if len(attentions) == 1:
        return next(iter(attentions.values()))
    return lambda module, query, *rest: attentions[query.device](module, query, *rest)


def _attend(
    module: nn.Module,
    query: Heads,
    key: Heads,
    value: Heads,
    attention_mask: Attention | None,
    *,
    attention: Attention,
    **options: Any,
) -> tuple[Attended, None]:
    chosen = attention if attention_mask is None else attention_mask
    return chosen(module, query, key, value, options), None


AttentionInterface.register(NAME, _attend)
