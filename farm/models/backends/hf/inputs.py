"""Turns a batch into a model's arguments, with the attention function that suits it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from farm.models.architectures import TREE_ARCHITECTURES, sliding_window
from farm.models.backends.hf import flex_attention, tree_attention
from farm.models.backends.hf.attention import Attention, causal_attention, dispatch_by_device
from farm.models.backends.hf.batches import Batch
from farm.models.devices import to_device
from farm.models.trie import Tree


def model_inputs(
    batch: Batch, network: PreTrainedModel, devices: Sequence[torch.device], *, flex: bool
) -> dict[str, Any]:
    """Builds a tree architecture's inputs under `custom_attention`. Blocks are on `devices`."""
    config, device = network.config.get_text_config(), network.device
    if batch.tree is None:
        return {
            "input_ids": to_device(batch.tokens, device),
            "position_ids": to_device(np.arange(batch.tokens.shape[1])[None], device),
            "attention": causal_attention,
        }

    build: Callable[[Tree, int | None, torch.device], Attention]
    if flex:
        build, step = flex_attention.FlexAttention, flex_attention.BLOCK
    else:
        is_eager = config._attn_implementation == "eager"
        build = partial(tree_attention.RunAttention, dtype=network.dtype, eager=is_eager)
        step = tree_attention.run_length(batch.tree)
    length = -(-len(batch.tree) // step) * step
    tree = batch.tree.padded(max(length, flex_attention.MIN_NODES) if flex else length)

    def attention_for(window: int | None) -> Attention:
        return dispatch_by_device({d: build(tree, window, d) for d in devices})

    window = sliding_window(config)
    inputs: dict[str, Any] = {
        "input_ids": to_device(tree.tokens[None], device),
        "position_ids": to_device(tree.depths[None], device),
        "attention": attention_for(window),
    }
    if window and TREE_ARCHITECTURES[config.model_type] == "by-layer-type":
        windowed, full = inputs["attention"], attention_for(None)
        inputs["attention_mask"] = {"sliding_attention": windowed, "full_attention": full}
    return inputs
