"""Plain transformers, one prompt at a time in float32, as the measure of every fast path.

It loads and hooks a model in its own way, as a fault in code that both sides shared would not show.
"""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText
from transformers.utils import logging

from farm.errors import FarmError, first_line
from farm.models.adapters import saved_vocabulary
from farm.models.architectures import auto_class, find_blocks, keep_first_blocks
from farm.models.checkpoints import read_config
from farm.models.devices import Device, tf32
from farm.models.kernels import drop_config_kernels, no_hub_kernels
from farm.models.model import Model
from farm.models.passes import Pass, PassOutputs
from farm.models.quantisation import finish_dequantising
from farm.prompts import tokens_of


@tf32(False)
@no_hub_kernels()
def run_reference(
    model: Model, device: Device, passes: Sequence[Pass], blocks: int, *, perturbed: bool = False
) -> dict[Pass, PassOutputs]:
    """Runs the first `blocks`. If `perturbed`, adds rounding noise to each layer once read."""
    rng = torch.Generator().manual_seed(0) if perturbed else None
    try:
        network = _load(model, device, blocks)
        tuned = _with_adapter(network, model)
        return {p: _run(network, tuned, p, rng) for p in passes}
    except (FarmError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each architecture fails in its own way.
        raise FarmError(
            f"{model.label}: plain transformers does not run it on text ({first_line(error)}). "
            "Check its files, or use another model."
        ) from error


def _load(model: Model, device: Device, blocks: int) -> Any:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config, trust = read_config(model.checkpoint, model.weights), model.checkpoint.trust_remote_code
    if blocks < model.checkpoint.layers:
        keep_first_blocks(config, blocks)
    drop_config_kernels(config)
    loader = auto_class(config, trust)
    if model.adapter and config.get_text_config() is not config:
        from peft import load_peft_weights

        weights = load_peft_weights(
            model.adapter.source, "cpu", revision=model.adapter.pinned_revision
        )
        if any("language_model" in key for key in weights):
            loader = AutoModelForImageTextToText  # The adapter was trained on the whole wrapper.
    network = loader.from_pretrained(
        model.weights.source,
        config=config,
        dtype=torch.float32,
        device_map=device,
        revision=model.weights.pinned_revision,
        trust_remote_code=trust,
        use_kernels=False,
    )
    return finish_dequantising(network, config)


def _with_adapter(network: Any, model: Model) -> Any:
    """Wraps the network in PEFT's own model, with nothing merged."""
    if not model.adapter:
        return network
    # Imported here, as PEFT takes seconds to load and most processes never need it.
    from peft import NoMatchingPeftModuleError, PeftModel

    if rows := saved_vocabulary(network, model.adapter):
        network.resize_token_embeddings(rows, mean_resizing=False)
    source, revision = model.adapter.source, model.adapter.pinned_revision
    try:
        with warnings.catch_warnings(action="ignore"):
            return PeftModel.from_pretrained(
                network, source, revision=revision, strict_adapter_check="ignore"
            )
    except NoMatchingPeftModuleError:  # All that it changes is in later blocks.
        return network


@torch.inference_mode()
def _run(network: Any, tuned: Any, forward_pass: Pass, rng: torch.Generator | None) -> PassOutputs:
    ids, reads, answers = forward_pass.tokens, forward_pass.reads, forward_pass.answers
    edit, edited = forward_pass.edit, list(forward_pass.edited)
    layers: dict[int, Tensor] = {}

    def read(layer: int, stream: Tensor) -> None:
        if edit and layer in edit.layers:
            stream[0, edited] = edit(stream[0, edited])
        layers[layer] = torch.stack([stream[0, tokens_of(one)].mean(0) for one in reads]).cpu()
        if rng:
            noise = torch.randn(stream.shape, generator=rng).to(stream.device)
            stream += stream * noise * torch.finfo(torch.float32).eps

    def before(_block: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if not layers:
            read(0, args[0] if args else kwargs["hidden_states"])

    def after(layer: int, _block: nn.Module, _args: Any, output: Any) -> None:
        read(layer, output[0] if isinstance(output, tuple | list) else output)

    tokens, blocks = torch.tensor([ids], device=network.device), find_blocks(network)
    # Dynamic RoPE keeps the frequencies of a long prompt until a short one comes.
    tuned(input_ids=tokens[:, :1], use_cache=False)
    # Every token's logits would take gigabytes. Given a count, Gemma 4 would cut its stream too.
    first = min((span.start - 1 for span in answers), default=len(ids) - 1)
    kept = torch.arange(first, len(ids))
    can_keep = "logits_to_keep" in signature(network.forward).parameters
    with ExitStack() as hooks:
        for layer, block in enumerate(blocks, start=1):
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(partial(after, layer)))
        keep = {"logits_to_keep": kept} if can_keep else {}
        logits = tuned(input_ids=tokens, use_cache=False, **keep).logits[0, -len(kept) :]
    for layer in range(1, len(blocks) + 1):
        # A block that was never called has left the stream as it was.
        layers.setdefault(layer, layers[layer - 1])
    logs = logits.double().log_softmax(dim=1).cpu()
    log_probs = [sum(float(logs[i - 1 - first, ids[i]]) for i in range(*span)) for span in answers]
    vectors = torch.stack([layers[n] for n in sorted(layers)]).numpy()
    return PassOutputs(vectors, np.array(log_probs))
