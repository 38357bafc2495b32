"""Loads a model's weights and any fine-tune of them."""

import gc
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from farm.errors import FarmError, OutOfMemoryError, first_line
from farm.models.adapters import attach
from farm.models.architectures import auto_class, keep_first_blocks
from farm.models.checkpoints import read_config
from farm.models.devices import CPU, Device
from farm.models.kernels import drop_config_kernels, no_hub_kernels
from farm.models.model import Model
from farm.models.quantisation import finish_dequantising, unused_scale
from farm.util.malloc import keep_freed_memory
from farm.util.onednn import use_onednn


def best_device(gpus: int = 1) -> Device:
    if not gpus or not torch.cuda.is_available():
        return CPU
    return "balanced" if gpus > 1 else torch.device("cuda")


def load_network(model: Model, device: Device, *, blocks: int | None = None) -> PreTrainedModel:
    """Loads a model with any adapter. Given `blocks`, it loads only that many of the first."""
    # What transformers would only warn of is an error below.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    source, trust = model.weights.source, model.checkpoint.trust_remote_code
    try:
        config = read_config(model.checkpoint, model.weights)
        if blocks and blocks < model.checkpoint.layers:
            keep_first_blocks(config, blocks)
        drop_config_kernels(config)
        with no_hub_kernels():
            loaded: Any = auto_class(config, trust).from_pretrained(
                source,
                config=config,
                dtype=getattr(torch, model.weights_dtype),
                device_map=device,
                output_loading_info=True,
                revision=model.weights.pinned_revision,
                trust_remote_code=trust,
                use_kernels=False,
            )
        network = finish_dequantising(loaded[0], config)
    except torch.OutOfMemoryError as error:
        raise _too_large(source) from error
    except Exception as error:  # Each weight format and download step has its own error type.
        raise FarmError(f"{source}: its weights do not load ({first_line(error)}).") from error
    if missing := sorted(loaded[1]["missing_keys"]):
        # transformers has filled these with random numbers.
        raise FarmError(f"{source} lacks the weights {missing[0]}. Name a whole language model.")
    if scale := unused_scale(network, loaded[1]["unexpected_keys"]):
        raise FarmError(
            f"{source} is quantised in a way that transformers misreads, as it leaves out {scale}. "
            "Use the unquantised model."
        )
    if device == "balanced" and not all(weight.is_cuda for weight in network.parameters()):
        raise _too_large(source)
    if model.adapter:
        network = attach(network, model.adapter, is_whole=blocks in (None, model.checkpoint.layers))
    if network.device.type == "cpu":
        keep_freed_memory()
        if model.weights_dtype == "float32":
            use_onednn(network)
    return network


def free_memory() -> None:
    """Gives back the memory of networks that are out of use."""
    gc.collect()  # Hooks and compiled blocks keep a network in a cycle.
    torch.cuda.empty_cache()


def _too_large(source: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{source} does not fit in GPU memory. Raise `gpus`; `farm plan` tells its size."
    )
