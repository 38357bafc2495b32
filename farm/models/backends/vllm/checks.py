"""The extra parity checks for a vLLM engine: edited passes, and agreement between ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float

from farm.errors import FarmError
from farm.models.edits import Edit
from farm.models.model import Model
from farm.models.passes import Pass
from farm.models.reference import TOLERANCE


def edited_passes(passes: Sequence[Pass], width: int, blocks: int) -> list[Pass]:
    """Copies the longest pass, with its second half edited at layer 0, layer 1, or the last."""
    longest = max(passes, key=lambda p: len(p.tokens))
    end = max(stop for _, stop in longest.answers or [(0, len(longest.tokens))])
    generator, edited = np.random.default_rng(0), []
    for layer in sorted({0, 1, blocks}):
        direction = generator.normal(size=width).astype(np.float32)
        # It moves a vector by about its own length, whatever the scale of the model's stream.
        edit = Edit("check", "project-out", (layer,), direction, strength=math.sqrt(width))
        name = f"{longest.name}, edited at layer {layer}"
        edited.append(replace(longest, name=name, edit=edit, edited=tuple(range(end // 2, end))))
    return edited


def check_ranks(model: Model, vectors: Float[np.ndarray, "rank layer read width"]) -> None:
    """Refuses a model whose ranks differ at any layer by more than a rounding.

    Some blocks hand on each rank's share of their output, and leave the sum to the next block.
    """
    norms = np.linalg.norm(vectors[0], axis=-1).clip(1e-12)
    gaps = (np.linalg.norm(vectors - vectors[0], axis=-1) / norms).max(axis=(0, 2))
    differs = gaps > max(TOLERANCE, torch.finfo(getattr(torch, model.weights_dtype)).eps)
    if differs.any():
        layer = int(differs.argmax())
        raise FarmError(
            f"{model.label}: vLLM's ranks differ by {gaps[layer]:.1e} at layer {layer}, so none "
            "holds the whole residual stream. Set `gpus: 1`, or use `backend: transformers`."
        )
