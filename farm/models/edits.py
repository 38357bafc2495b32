"""An edit of the residual stream, as data."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from farm.models.devices import to_device
from farm.util.hashing import digest

Vectors = Float[Tensor, "token width"]

# Its multiples spread evenly over [0, 1).
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class Edit:
    """Changes some tokens' vectors at some layers. A layer is read after its edit.

    `add` adds `strength` times `direction`. `project-out` takes away, and `reflect` reverses, the
    part of a vector's offset from `centre` that lies along `direction`, at a `strength` of 1.
    """

    name: str
    kind: Literal["add", "project-out", "reflect"]
    layers: tuple[int, ...]
    direction: Float[np.ndarray, " width"]
    strength: float = 1.0
    centre: Float[np.ndarray, " width"] | None = None
    span: str | None = None
    """The prompt's named ranges that are edited; by default its whole text."""
    tokens: Literal["all", "last"] = "all"

    @cached_property
    def key(self) -> str:
        """Hashes what is done to a token, and not which tokens it is done to."""
        centre = None if self.centre is None else self.centre.tolist()
        layers = sorted(set(self.layers))
        return digest(self.kind, layers, self.direction.tolist(), float(self.strength), centre)

    def __call__(self, vectors: Vectors) -> Vectors:
        before = vectors.float()
        direction = to_device(self.direction, before.device).float()
        if self.kind == "add":
            change = direction
        else:
            unit = torch.nn.functional.normalize(direction, dim=0)
            centre = 0 if self.centre is None else to_device(self.centre, before.device).float()
            factor = -2 if self.kind == "reflect" else -1
            change = torch.outer((before - centre) @ unit, unit) * factor
        return _round_dithered(before + self.strength * change, vectors.dtype)


def _round_dithered(exact: Vectors, dtype: torch.dtype) -> Vectors:
    """Rounds each channel at its own fixed threshold, so a small edit arrives whole on average.

    Rounding to the nearest would undo, in bfloat16, every change below 0.2% of a value.
    """
    spare_bits = 23 + int(math.log2(torch.finfo(dtype).eps))
    channels = torch.arange(exact.shape[1], device=exact.device)
    thresholds = (channels * GOLDEN_RATIO % 1 * 2**spare_bits).int()
    bits: Tensor = exact.view(torch.int32) + thresholds
    return bits.bitwise_and(-(2**spare_bits)).view(torch.float32).to(dtype)
