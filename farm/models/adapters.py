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
FULL_MATRIX_KEY = re.compile(r"base_model\.model\.(.+?)(\.token_adapter)?(\.base_layer)?\.weight")
# For an adapter that was trained on a vision wrapper, of which only the language model is loaded.
UNWRAPPED = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.",
    r"^language_model\.": "",
}
TOWER = re.compile(r"\.(vis|audio|embed_vision|embed_audio|multi_modal_projector)")


def share_weights(network: "PreTrainedModel") -> "PreTrainedModel":
    """Returns a network with the same tensors in new modules, which PEFT is free to replace."""
    return deepcopy(network, {id(weight): weight for weight in network.parameters()})


def checksums(network: "PreTrainedModel") -> list[int]:
    """Sums each weight's bits, to detect writes, as by an adapter with biases or embeddings."""
    # Integers wrap, so their sum is the same in any order and on any number of threads.
    flat = (weight.detach().flatten() for weight in network.parameters())
    words = (w.view(torch.uint8 if w.nbytes % 4 else torch.int32) for w in flat)
    return [int(w.sum(dtype=w.dtype)) for w in words]


def _embeddings(network: "PreTrainedModel") -> dict[str, Any]:
    """Returns the input embeddings and the LM head, by their paths."""
    modules = network.get_input_embeddings(), network.get_output_embeddings()
    return {name: module for name, module in network.named_modules() if module in modules}


def saved_vocabulary(network: "PreTrainedModel", tuning: Tuning) -> int | None:
    """Returns the vocabulary size of an adapter that resized the embeddings, or else None."""
    from peft import load_peft_weights

    rows = {name: len(module.weight) for name, module in _embeddings(network).items()}
    weights = load_peft_weights(tuning.source, "cpu", revision=tuning.pinned_revision)
    for key, weight in weights.items():
        match = FULL_MATRIX_KEY.fullmatch(key)
        if match and len(weight) != rows.get(match[1], len(weight)):
            return len(weight)
    return None


def _resize(network: "PreTrainedModel", rows: int) -> None:
    """Resizes the embeddings. New rows are NaN, to show any that the adapter does not fill."""
    before = list(_embeddings(network).values())
    kept = len(before[0].weight)
    # transformers resizes a weight in place, and it may be shared with another network.
    copies = {module.weight: torch.nn.Parameter(module.weight.data) for module in before}
    for module in before:
        module.weight = copies[module.weight]
    network.resize_token_embeddings(rows, mean_resizing=False)
    for module in _embeddings(network).values():
        module.weight.data[kept:] = torch.nan


@torch.no_grad()
def _has_no_nan_rows(network: "PreTrainedModel", rows: int) -> bool:
    """Tells whether every token has an embedding and a logit."""
    modules: Any = network.get_input_embeddings(), network.get_output_embeddings()
    embedded = modules[0](torch.arange(rows, device=modules[0].weight.device))
    logits = modules[1](embedded[:1].to(modules[1].weight.device))
    return not (embedded.isnan().any() or logits.isnan().any())


def _load(network: "PreTrainedModel", tuning: Tuning, *, is_whole: bool) -> Any:
    """Loads PEFT's model. In a whole network, a missing or unexpected weight is an error."""
    from peft import PeftModel

    # Beside embeddings that it resized, PEFT saves copies of them which its strict check refuses.
    parts = "modules_to_save", "original_module", "token_adapter"
    copies = tuple(f"base_model.model.{path}.{p}." for path in _embeddings(network) for p in parts)
    options: Any = {"revision": tuning.pinned_revision, "strict_adapter_check": "ignore"}
    is_wrapper = any(path.endswith("language_model") for path, _ in network.named_modules())
    renamed = getattr(network, "_checkpoint_conversion_mapping", {})
    options["key_mapping"] = renamed if is_wrapper else renamed | UNWRAPPED
    with warnings.catch_warnings(action="ignore"):
        tuned: Any = PeftModel.from_pretrained(network, tuning.source, **options)
        if is_whole:
            # Only a second load tells which weights it found.
            keys = tuned.load_adapter(tuning.source, tuned.active_adapter, **options)
            if keys.missing_keys:
                raise ValueError(f"missing adapter keys, such as {keys.missing_keys[0]}")
            of_text = (key for key in keys.unexpected_keys if not TOWER.search(key))
            if unexpected := [key for key in of_text if not key.startswith(copies)]:
                raise ValueError(f"unexpected adapter keys, such as {unexpected[0]}")
    return tuned


def attach(
    network: "PreTrainedModel", tuning: Tuning, *, is_whole: bool = True, is_shared: bool = False
) -> "PreTrainedModel":
    """Applies an adapter in place. Unless `is_whole`, the network may lack its later blocks."""
    # Imported here, as PEFT takes seconds to load and most processes never need it.
    from peft import LoraConfig, NoMatchingPeftModuleError

    try:
        if rows := saved_vocabulary(network, tuning):
            _resize(network, rows)
        modules = _embeddings(network)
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
    if rows and not _has_no_nan_rows(network, rows):
        raise FarmError(
            f"{tuning.source} adds tokens, but lacks their embeddings or their rows of the LM "
            "head. Save it with `save_embedding_layers=True`."
        )
    is_in_blocks = modules == _embeddings(network)
    # Merging is faster. But it spoils shared weights, it changes both the embeddings and a head
    # that is tied to them, and fewer bits would round much of it away.
    is_float32 = network.dtype == torch.float32 and not getattr(network, "is_quantized", False)
    merge = is_float32 and (tuning.is_always_merged or (is_in_blocks and not is_shared))
    adapted: PreTrainedModel = tuned.merge_and_unload() if merge else tuned.get_base_model()
    return adapted
