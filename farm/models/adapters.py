"""Lays a LoRA adapter over a network, so that one load of the weights serves any number of them."""

import warnings
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Literal

import torch

from farm.errors import FarmError, first_line
from farm.models.model import Tuning

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def share_weights(network: "PreTrainedModel") -> "PreTrainedModel":
    """A network with the same tensors in modules of its own, which PEFT is free to replace."""
    return deepcopy(network, {id(weight): weight for weight in network.parameters()})


def checksums(network: "PreTrainedModel") -> list[int]:
    """Tells whether weights were written to, as by an adapter that has biases or embeddings."""
    # Integers wrap, so their sum is the same in any order and on any number of threads.
    words = (
        w.detach().flatten().view(torch.uint8 if w.nbytes % 4 else torch.int32)
        for w in network.parameters()
    )
    return [int(each.sum(dtype=each.dtype)) for each in words]


def attach(
    network: "PreTrainedModel", tuning: Tuning, *, is_whole: bool = True, is_shared: bool = False
) -> "PreTrainedModel":
    """Changes `network`. One that is not whole may lack blocks that the adapter has weights for."""
    # Imported here, as PEFT takes seconds to load and most processes never need it.
    from peft import LoraConfig, NoMatchingPeftModuleError, PeftModel

    strictness: Literal["error", "ignore"] = "error" if is_whole else "ignore"
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    try:
        with warnings.catch_warnings(action="ignore"):
            tuned: Any = PeftModel.from_pretrained(
                network,
                tuning.source,
                revision=tuning.pinned_revision,
                strict_adapter_check=strictness,
            )
    except Exception as error:
        if isinstance(error, NoMatchingPeftModuleError) and not is_whole:
            return network
        raise FarmError(f"{tuning.source}: it does not load ({first_line(error)}).") from error
    if not isinstance(tuned.active_peft_config, LoraConfig):
        raise FarmError(f"{tuning.source} is not a LoRA adapter. Merge it into a whole model.")
    is_in_blocks = ends == (network.get_input_embeddings(), network.get_output_embeddings())
    # Merging is faster. But it spoils shared weights, it changes both the embeddings and a head
    # that is tied to them, and 16 bits would round much of it away.
    may_merge = tuning.is_always_merged or (is_in_blocks and not is_shared)
    merge = may_merge and network.dtype == torch.float32
    adapted: PreTrainedModel = tuned.merge_and_unload() if merge else tuned.get_base_model()
    return adapted
