"""A frozen probe, and the interface of whatever fits one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

Vectors = Float[Tensor, "row width"]
Labels = Int[Tensor, " row"]
Direction = Float[Tensor, " width"]

PROBABILITY_FLOOR = 1e-6


@dataclass(frozen=True, eq=False)
class Probe:
    """A direction and a bias for each side of a contrast pair, and a scale on the result.

    With a and b the two sides' sigmoids, the log-odds are `scale` · logit((a + 1 − b) / 2).
    """

    direction: Direction
    bias: float
    neg_direction: Direction
    neg_bias: float
    combine: str = "mean-probability"
    scale: float = 1.0

    def __call__(self, pos: Vectors, neg: Vectors) -> Float[Tensor, " row"]:
        # float64, as the biases cancel offsets that can be thousands of times the result.
        a = torch.sigmoid(pos.double() @ self.direction.double() + self.bias)
        b = torch.sigmoid(neg.double() @ self.neg_direction.double() + self.neg_bias)
        return self.scale * torch.logit((a + 1 - b) / 2, eps=PROBABILITY_FLOOR)

    @classmethod
    def centred(cls, direction: Direction, pos: Vectors, neg: Vectors, scale: float = 1.0) -> Self:
        """The probe that takes each side's mean over these rows as its origin."""
        bias, neg_bias = (
            -float(side.mean(dim=0, dtype=torch.float64) @ direction.double())
            for side in (pos, neg)
        )
        return cls(direction, bias, direction, neg_bias, scale=scale)

    def columns(self) -> dict[str, Any]:
        return {
            name: value.tolist() if isinstance(value, Tensor) else value
            for name, value in vars(self).items()
        }

    @classmethod
    def from_columns(cls, columns: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {
            name: torch.tensor(value) if isinstance(value, list) else value
            for name, value in columns.items()
        }
        return cls(**fields)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One outcome of a fit. Methods with random starts give one for each start."""

    probe: Probe
    seed: int | None = None
    steps: int | None = None
    loss: float | None = None


class Fitter(Protocol):
    """A frozen dataclass whose fields, with its code, are all that a fit depends on."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        """The candidates, best first; none if the input gives no direction."""


def is_constant(vectors: Vectors) -> bool:
    """Whether the rows differ by no more than float32 rounding."""
    return torch.allclose(vectors, vectors[:1], rtol=1e-6, atol=0)
