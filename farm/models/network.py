"""Loads a model's weights and any fine-tune of them."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from farm.errors import FarmError, first_line
from farm.models.model import Model, Tuning
from farm.models.products import use_onednn


def load_network(model: Model, device: torch.device) -> PreTrainedModel:
    tuning = model.tuning
    weights = tuning if tuning and tuning.method == "full" else model.checkpoint
    source = weights.source
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            revision=weights.pinned_revision,
            dtype=getattr(torch, model.dtype),
            device_map=device,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # Each weight format and download step has its own error type.
        raise FarmError(f"{source}: its weights do not load ({first_line(error)}).") from error
    network: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        # transformers has filled these with random numbers.
        raise FarmError(f"{source} lacks the weights {missing[0]}. Name a whole language model.")
    if tuning and tuning.method == "lora":
        network = _adapted(network, tuning)
    if device.type == "cpu" and model.dtype == "float32":
        use_onednn(network)
    return network


def _adapted(network: PreTrainedModel, tuning: Tuning) -> PreTrainedModel:
    # Imported here, as PEFT takes seconds to load and most processes never need it.
    from peft import LoraConfig, PeftModel

    try:
        tuned: Any = PeftModel.from_pretrained(
            network, tuning.source, revision=tuning.pinned_revision, strict_adapter_check="error"
        )
    except Exception as error:
        raise FarmError(f"{tuning.source}: it does not load ({first_line(error)}).") from error
    if not isinstance(tuned.active_peft_config, LoraConfig):
        raise FarmError(f"{tuning.source} is not a LoRA adapter. Merge it into a whole model.")
    # Merging into narrower weights would round much of the adapter away.
    merge = network.dtype == torch.float32
    adapted: PreTrainedModel = tuned.merge_and_unload() if merge else tuned.get_base_model()
    return adapted
