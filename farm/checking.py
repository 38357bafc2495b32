"""A model's fast path against plain transformers, on prompts that are made to trip it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import psutil
import torch

from farm.models.checkpoints import read_config
from farm.models.model import Checkpoint
from farm.models.network import best_device
from farm.models.parity import check_transformers, check_vllm
from farm.models.reference import check_pass
from farm.models.sizes import parameter_count
from farm.models.tokens import Tokenizer
from farm.prompts import Prompt
from farm.resolve import Found
from farm.sweep import ModelSettings

LONG = 600
LONGEST = 10_000
PREMISE = 'The statement "Lima is a city in Peru." is correct.\nThe statement "Lima is in Asia." is'


def check(model: str | Path, **keys: Any) -> pl.DataFrame:
    """A row for each way of running the model and each prompt. `keys` are a model's in a sweep."""
    found = Found.of(ModelSettings.of({"name": model, **keys}))
    exact, checkpoint = replace(found.model(on_gpu=False), dtype="float32"), found.checkpoint
    length = _long_enough(checkpoint)
    texts = {
        "short": "Yes",
        "shared prefix 1": f"{PREMISE} correct.",
        "shared prefix 2": f"{PREMISE} incorrect.",
        "long": "".join(f"Note {n} is about {n * n}. " for n in range(length // 4)).strip(),
    }
    tokenizer = Tokenizer(replace(checkpoint, context=length), truncate=True)
    prompts = [
        Prompt("", name, "", "plain", "single", "test", 0, texts[name], name) for name in texts
    ]
    encodings = {check_pass(each): each for each in tokenizer.encode(prompts)}

    gpus = torch.cuda.device_count() if found.settings.gpus is None else found.settings.gpus
    device = best_device(gpus)
    free = psutil.virtual_memory().available
    if device != torch.device("cpu"):
        free = sum(torch.cuda.mem_get_info(n)[0] for n in range(gpus))
    blocks = (
        checkpoint.layers if 4 * parameter_count(checkpoint) < free / 2 else checkpoint.check_blocks
    )
    if exact.backend == "vllm":
        in_float32 = blocks == checkpoint.layers and not (
            exact.tuning and torch.cuda.is_available()
        )
        engine = exact if in_float32 else found.model(on_gpu=bool(gpus))
        verdicts = [check_vllm(engine, device, list(encodings), blocks, gpus)[1]]
    else:
        verdicts = check_transformers(exact, device, list(encodings), blocks)
    return pl.DataFrame(
        {
            "way": verdict.way,
            "blocks": f"{verdict.blocks} of {checkpoint.layers}",
            "prompt": one.name,
            "tokens": len(one.tokens),
            "last_read": repr(encoding.pieces()[-1]),
            "error": verdict.errors[one],
            "agrees": verdict.errors[one] <= verdict.tolerance,
        }
        for verdict in verdicts
        for one, encoding in encodings.items()
    )


def _long_enough(checkpoint: Checkpoint) -> int:
    """Past any sliding window, and any length at which rotary frequencies change."""
    config = read_config(checkpoint)
    names = ("sliding_window", "window_size", "original_max_position_embeddings")
    edges = [getattr(config.get_text_config(), name, None) or 0 for name in names]
    wanted = max([LONG, *(edge + 64 for edge in edges if edge < LONGEST)])
    return min(wanted, checkpoint.context or wanted)
