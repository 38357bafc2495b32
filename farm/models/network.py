"""Loads a model's weights and any fine-tune of them."""

import warnings
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from farm.errors import FarmError, first_line
from farm.memory import keep_freed_memory
from farm.models.architectures import keep_first_blocks
from farm.models.checkpoints import read_config
from farm.models.model import Model, Tuning
from farm.products import use_onednn

Device = torch.device | Literal["balanced"]
"""`balanced` spreads a model's blocks over all the GPUs that the process sees."""


def best_device(gpus: int = 1) -> Device:
    if not gpus or not torch.cuda.is_available():
        return torch.device("cpu")
    return "balanced" if gpus > 1 else torch.device("cuda")


def load_network(model: Model, device: Device, *, blocks: int | None = None) -> PreTrainedModel:
    """`blocks` loads only so many of the first."""
    # What transformers would only warn of is an error below.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    source = model.weights.source
    try:
        config = read_config(model.checkpoint, model.weights)
        if blocks:
            keep_first_blocks(config, blocks)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            dtype=getattr(torch, model.dtype),
            device_map=device,
            output_loading_info=True,
            revision=model.weights.pinned_revision,
            trust_remote_code=model.checkpoint.trust_remote_code,
        )
    except torch.OutOfMemoryError as error:
        raise _too_large(source) from error
    except Exception as error:  # Each weight format and download step has its own error type.
        raise FarmError(f"{source}: its weights do not load ({first_line(error)}).") from error
    network: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        # transformers has filled these with random numbers.
        raise FarmError(f"{source} lacks the weights {missing[0]}. Name a whole language model.")
    if device == "balanced" and not all(weight.is_cuda for weight in network.parameters()):
        raise _too_large(source)
    if model.tuning and model.tuning.method == "lora":
        network = _adapted(network, model.tuning, is_whole=not blocks)
    if network.device.type == "cpu":
        keep_freed_memory()
        if model.dtype == "float32":
            use_onednn(network)
    return network


def _too_large(source: str) -> FarmError:
    return FarmError(
        f"{source} does not fit in GPU memory. Raise `gpus`; `farm plan` tells its size."
    )


def _adapted(network: PreTrainedModel, tuning: Tuning, *, is_whole: bool) -> PreTrainedModel:
    # Imported here, as PEFT takes seconds to load and most processes never need it.
    from peft import LoraConfig, NoMatchingPeftModuleError, PeftModel

    strictness: Literal["error", "ignore"] = "error" if is_whole else "ignore"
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
    # Merging into narrower weights would round much of the adapter away.
    merge = network.dtype == torch.float32
    adapted: PreTrainedModel = tuned.merge_and_unload() if merge else tuned.get_base_model()
    return adapted
