"""Lays a LoRA adapter over a network, so that one load of the weights serves any number of them."""

import re
import warnings
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from farm.errors import FarmError, first_line
from farm.models.model import Tuning

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# How PEFT names a whole matrix that it saves beside an adapter's own.
SAVED_WHOLE = re.compile(r"base_model\.model\.(.+?)(\.token_adapter)?(\.base_layer)?\.weight")


def share_weights(network: "PreTrainedModel") -> "PreTrainedModel":
    """A network with the same tensors in modules of its own, which PEFT is free to replace."""
    return deepcopy(network, {id(weight): weight for weight in network.parameters()})


def checksums(network: "PreTrainedModel") -> list[int]:
    """Tells whether weights were written to, as by an adapter that has biases or embeddings."""
    # Integers wrap, so their sum is the same in any order and on any number of threads.
    flat = (weight.detach().flatten() for weight in network.parameters())
    words = (w.view(torch.uint8 if w.nbytes % 4 else torch.int32) for w in flat)
    return [int(each.sum(dtype=each.dtype)) for each in words]


def _ends(network: "PreTrainedModel") -> dict[str, Any]:
    """The input embeddings and the LM head, by their paths."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    return {name: module for name, module in network.named_modules() if module in ends}


def saved_vocabulary(network: "PreTrainedModel", tuning: Tuning) -> int | None:
    """The rows of the embeddings that an adapter holds, if it resized those of `network`."""
    from peft import load_peft_weights

    rows = {name: len(module.weight) for name, module in _ends(network).items()}
    weights = load_peft_weights(tuning.source, "cpu", revision=tuning.pinned_revision)
    for key, weight in weights.items():
        found = SAVED_WHOLE.fullmatch(key)
        if found and len(weight) != rows.get(found[1], len(weight)):
            return len(weight)
    return None


def _resize(network: "PreTrainedModel", rows: int) -> None:
    """New rows are NaN, so that any which the adapter does not fill can be told."""
    before = list(_ends(network).values())
    kept = len(before[0].weight)
    # transformers resizes a weight in place, and it may be shared with another network.
    copies = {end.weight: torch.nn.Parameter(end.weight.data) for end in before}
    for end in before:
        end.weight = copies[end.weight]
    network.resize_token_embeddings(rows, mean_resizing=False)
    for end in _ends(network).values():
        end.weight.data[kept:] = torch.nan


@torch.no_grad()
def _is_filled(network: "PreTrainedModel", rows: int) -> bool:
    """Whether every token has an embedding and a logit."""
    ends: Any = network.get_input_embeddings(), network.get_output_embeddings()
    embedded = ends[0](torch.arange(rows, device=ends[0].weight.device))
    logits = ends[1](embedded[:1].to(ends[1].weight.device))
    return not (embedded.isnan().any() or logits.isnan().any())


def _load(network: "PreTrainedModel", tuning: Tuning, *, is_whole: bool) -> Any:
    """PEFT's model. In a whole network, the adapter must have just the weights that it names."""
    from peft import PeftModel

    # Beside embeddings that it resized, PEFT saves copies of them which its strict check refuses.
    parts = "modules_to_save", "original_module", "token_adapter"
    copies = tuple(f"base_model.model.{end}.{part}." for end in _ends(network) for part in parts)
    options: Any = {"revision": tuning.pinned_revision, "strict_adapter_check": "ignore"}
    options["key_mapping"] = getattr(network, "_checkpoint_conversion_mapping", {})
    with warnings.catch_warnings(action="ignore"):
        tuned: Any = PeftModel.from_pretrained(network, tuning.source, **options)
        if is_whole:
            # Only a second load tells which weights it found.
            keys = tuned.load_adapter(tuning.source, tuned.active_adapter, **options)
            if keys.missing_keys:
                raise ValueError(f"missing adapter keys, such as {keys.missing_keys[0]}")
            if stray := [key for key in keys.unexpected_keys if not key.startswith(copies)]:
                raise ValueError(f"unexpected adapter keys, such as {stray[0]}")
    return tuned


def attach(
    network: "PreTrainedModel", tuning: Tuning, *, is_whole: bool = True, is_shared: bool = False
) -> "PreTrainedModel":
    """Changes `network`. One that is not whole may lack blocks that the adapter has weights for."""
    # Imported here, as PEFT takes seconds to load and most processes never need it.
    from peft import LoraConfig, NoMatchingPeftModuleError

    try:
        if rows := saved_vocabulary(network, tuning):
            _resize(network, rows)
        ends = _ends(network)
        tuned = _load(network, tuning, is_whole=is_whole)
    except Exception as error:
        if isinstance(error, NoMatchingPeftModuleError) and not is_whole:
            return network
        # torch gives the cause on the line after a heading.
        cause = first_line(Exception(re.sub(r":\n\s*", ": ", str(error), count=1) or repr(error)))
        raise FarmError(
            f"{tuning.source}: it does not load ({cause}). Check that it was made from this "
            "model, and saved with any embeddings that it resized."
        ) from error
    if not isinstance(tuned.active_peft_config, LoraConfig):
        raise FarmError(f"{tuning.source} is not a LoRA adapter. Merge it into a whole model.")
    if rows and not _is_filled(network, rows):
        raise FarmError(
            f"{tuning.source} adds tokens, but lacks their embeddings or their rows of the LM "
            "head. Save it with `save_embedding_layers=True`."
        )
    is_in_blocks = ends == _ends(network)
    # Merging is faster. But it spoils shared weights, it changes both the embeddings and a head
    # that is tied to them, and fewer bits would round much of it away.
    is_float32 = network.dtype == torch.float32 and not getattr(network, "is_quantized", False)
    merge = is_float32 and (tuning.is_always_merged or (is_in_blocks and not is_shared))
    adapted: PreTrainedModel = tuned.merge_and_unload() if merge else tuned.get_base_model()
    return adapted
