"""A model's fast path against plain transformers, on prompts that are made to trip it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import polars as pl
import torch

from farm.api.resolve import ResolvedModel
from farm.api.sweep import ModelKeys, ModelSettings, Source
from farm.errors import FarmError
from farm.models.architectures import length_to_check
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import read_config
from farm.models.devices import CPU, Device
from farm.models.model import Dtype
from farm.models.network import best_device, free_memory, load_network
from farm.models.parity import check_transformers, check_vllm
from farm.models.passes import Pass
from farm.models.precision import drift
from farm.models.reference import make_check_pass
from farm.models.sizes import has_room_for_float32
from farm.models.tokens import Tokenizer
from farm.prompts import LAST, Prompt

LONG = 600
PREMISE = 'The statement "Lima is a city in Peru." is correct.\nThe statement "Lima is in Asia." is'
SUBJECTS = ("Lima", "The old bridge", "My sister's cat", "Water", "The committee", "Seventeen")
PREDICATES = (
    "is in Peru",
    "was much larger than anyone had expected",
    "cannot be divided by three",
    "has never been seen again",
    "costs more in winter than in summer",
)


def check(model: Source, **model_keys: Unpack[ModelKeys]) -> pl.DataFrame:
    """Compares a model's fast path with plain transformers, on a few prompts.

    `model` is a Hub id or a folder, and `model_keys` are a model's keys in a sweep file. Returns a
    row for each `way` of running it and each `prompt`: its relative `error`, and if it `agrees`.
    """
    return check_parity(ResolvedModel.of(ModelSettings.of({"name": model, **model_keys})))


def drifts(model: Source, **model_keys: Unpack[ModelKeys]) -> pl.DataFrame:
    """Measures how far each dtype moves a model's vectors from float32, as a share of their spread.

    Takes the arguments of `check`. Returns a row for each `dtype`, with the `median` and the `most`
    over layers. Both are null if the dtype overflows, or cannot run the model.
    """
    return measure_drifts(ResolvedModel.of(ModelSettings.of({"name": model, **model_keys})))


def check_parity(resolved: ResolvedModel) -> pl.DataFrame:
    exact, checkpoint = replace(resolved.model(on_gpu=False), dtype="float32"), resolved.checkpoint
    length = length_to_check(read_config(checkpoint).get_text_config(), LONG)
    texts = {
        "short": "Yes",
        "shared prefix 1": f"{PREMISE} correct.",
        "shared prefix 2": f"{PREMISE} incorrect.",
        "long": "".join(f"Note {n} is about {n * n}. " for n in range(length // 4)).strip(),
    }
    tokenizer = Tokenizer(replace(checkpoint, context=length), resolved.tuning, truncate=True)
    encodings = {make_check_pass(e): e for e in tokenizer.encode(_prompts(texts))}

    gpus, device, blocks = _plan_check(resolved)
    if exact.backend == "vllm":
        in_float32 = blocks == checkpoint.layers and not (exact.tuning and device != CPU)
        engine = exact if in_float32 else resolved.model(on_gpu=bool(gpus))
        results = [check_vllm(engine, device, list(encodings), blocks, gpus, length)[1]]
    else:
        results = check_transformers(exact, device, list(encodings), blocks)
    return pl.DataFrame(
        {
            "way": result.way,
            "blocks": f"{blocks} of {checkpoint.layers}",
            "prompt": forward_pass.name,
            "tokens": len(forward_pass.tokens),
            "last_read": repr(encoding.pieces()[-1]),
            "error": result.errors[forward_pass],
            "tolerance": result.tolerance,
            "agrees": result.errors[forward_pass] <= result.tolerance,
        }
        for result in results
        for clean, encoding in encodings.items()
        for forward_pass in result.errors
        if forward_pass.tokens == clean.tokens
    )


def measure_drifts(resolved: ResolvedModel) -> pl.DataFrame:
    _, device, blocks = _plan_check(resolved)
    exact = replace(resolved.model(on_gpu=False), dtype="float32", backend="transformers")
    tokenizer = Tokenizer(exact.checkpoint, exact.tuning, truncate=True)
    texts = {f"{a} {b}.": f"{a} {b}." for a in SUBJECTS for b in PREDICATES}
    encodings = tokenizer.encode(_prompts(texts))
    passes = [Pass(e.name, e.tokens, (e.locate(LAST),)) for e in encodings]

    def vectors(dtype: Dtype) -> np.ndarray[Any, Any]:
        free_memory()
        network = load_network(replace(exact, dtype=dtype), device, blocks=blocks)
        backend = TransformersBackend(network, trees=False, tf32=dtype == "tf32")
        return backend.run(passes, range(1, blocks + 1)).vectors

    exact_vectors, default, rows = vectors("float32"), resolved.model(on_gpu=True).dtype, []
    dtypes: list[Dtype] = ["bfloat16", "float16"]
    for dtype in dtypes if device == CPU else [*dtypes, "tf32"]:
        try:
            shares = drift(exact_vectors, vectors(dtype))
        except FarmError:  # It overflows, or cannot take the adapter.
            shares = np.full(blocks, np.nan)
        rows.append((dtype, dtype == default, blocks, np.median(shares), shares.max()))
    columns = ["dtype", "is_default_on_gpu", "blocks", "median", "most"]
    return pl.DataFrame(rows, columns, orient="row").fill_nan(None)


def _prompts(texts: Mapping[str, str]) -> list[Prompt]:
    return [Prompt("", name, "", "plain", "single", "test", 0, texts[name], name) for name in texts]


def _plan_check(resolved: ResolvedModel) -> tuple[int, Device, int]:
    """Returns the GPUs and the device to check on, and how many blocks it holds in float32."""
    gpus = torch.cuda.device_count() if resolved.settings.gpus is None else resolved.settings.gpus
    device, checkpoint = best_device(gpus), resolved.checkpoint
    has_room = has_room_for_float32(checkpoint, 0 if device == CPU else gpus)
    return gpus, device, checkpoint.layers if has_room else checkpoint.check_blocks
