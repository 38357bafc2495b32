"""A sequence of tokens to run, what to take from it, and the back ends that do so."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from jaxtyping import Float

from farm.errors import FarmError
from farm.keys import digest
from farm.models.edits import Edit
from farm.prompts import Span


@dataclass(frozen=True)
class Pass:
    name: str
    """How an error names the prompt."""
    tokens: tuple[int, ...]
    reads: tuple[Span, ...] = ()
    """Each gives a vector at every layer: the mean over those tokens."""
    answers: tuple[Span, ...] = ()
    """Each gives the summed log-probability of those tokens."""
    edit: Edit | None = None
    edited: tuple[int, ...] = ()
    """The indices of the tokens that `edit` changes."""

    @cached_property
    def symbols(self) -> tuple[int, ...]:
        """The tokens, each marked with its edit. Passes may share a prefix only of these."""
        if self.edit is None:
            return self.tokens
        mark, edited = int(self.edit.key, 16) << 32, set(self.edited)
        return tuple(token + mark * (index in edited) for index, token in enumerate(self.tokens))

    @cached_property
    def identity(self) -> str:
        """Equal for passes that compute the same thing, whatever is taken from them."""
        return digest(self.symbols)

    def key(self, model_key: str, span: Span) -> str:
        """The address in the store of the vector or log-probability at `span`."""
        return digest(model_key, self.identity, span)


@dataclass(frozen=True, eq=False)
class Outputs:
    """One entry for each read and each answer, in the order of `passes`."""

    passes: Sequence[Pass]
    vectors: Float[np.ndarray, "layer read width"]
    log_probs: Float[np.ndarray, " answer"]


class Backend(Protocol):
    def run(self, passes: Sequence[Pass], layers: Sequence[int]) -> Outputs:
        """Runs the passes in an order of its own choosing, which the outputs give."""


def not_finite(one: Pass) -> FarmError:
    return FarmError(
        f"{one.name}: the model gives NaN or infinity. "
        "Check its weights, or use a dtype with more range (bfloat16 or float32)."
    )
