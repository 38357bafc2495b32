"""A forward pass: the tokens to run, the outputs wanted, and the interface of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from farm.errors import FarmError
from farm.models.edits import Edit
from farm.prompts import EachToken, Read, Span, vector_count
from farm.util.hashing import digest


@dataclass(frozen=True)
class Pass:
    name: str
    """How an error names the prompt."""
    tokens: tuple[int, ...]
    reads: tuple[Read, ...] = ()
    """Each gives a vector, or one for each of its tokens, at every layer."""
    answers: tuple[Span, ...] = ()
    """Each gives the summed log-probability of those tokens."""
    edit: Edit | None = None
    edited: tuple[int, ...] = ()
    """The indices of the tokens that `edit` changes."""

    @cached_property
    def symbols(self) -> tuple[int, ...]:
        """Returns the tokens, each marked with its edit. Only a prefix of these may be shared."""
        if self.edit is None:
            return self.tokens
        mark, symbols = int(self.edit.key, 16) << 32, list(self.tokens)
        for index in self.edited:
            symbols[index] = self.tokens[index] + mark
        return tuple(symbols)

    @cached_property
    def identity(self) -> str:
        """Returns a hash shared by passes that compute the same thing, whatever is read."""
        return digest(self.symbols)

    def key(self, model_key: str, span: Read) -> str:
        """Returns the address in the store of the vector or log-probability at `span`."""
        where = ("each", *span.ranges) if isinstance(span, EachToken) else span
        return digest(model_key, self.identity, where)

    @property
    def vector_count(self) -> int:
        return sum(map(vector_count, self.reads))


class PassOutputs(NamedTuple):
    """One pass's reads and answers."""

    vectors: Float[np.ndarray, "layer read width"]
    log_probs: Float[np.ndarray, " answer"]


@dataclass(frozen=True, eq=False)
class Outputs:
    """One entry for each vector and each answer, in the order of `passes`."""

    passes: Sequence[Pass]
    parts: Sequence[Float[Tensor, "layer read width"]]
    """Each batch's reads, on the host and in the dtype in which they left the device."""
    log_probs: Float[np.ndarray, " answer"]

    @cached_property
    def vectors(self) -> Float[np.ndarray, "layer read width"]:
        return np.concatenate([part.float().numpy() for part in self.parts], axis=1)

    def by_pass(self) -> dict[Pass, PassOutputs]:
        vectors = np.split(self.vectors, np.cumsum([p.vector_count for p in self.passes]), axis=1)
        log_probs = np.split(self.log_probs, np.cumsum([len(p.answers) for p in self.passes]))
        return {p: PassOutputs(vectors[n], log_probs[n]) for n, p in enumerate(self.passes)}

    def by_layer(self) -> Iterator[Float[np.ndarray, "read width"]]:
        """Yields `vectors` by layer, so that only one layer at a time is in float32."""
        for layer in zip(*self.parts, strict=True):
            yield np.concatenate([part.float().numpy() for part in layer])


class Backend(ABC):
    """Runs passes in three steps, so that the model's thread need take only the second."""

    def prepare(self, passes: Sequence[Pass]) -> Sequence[Any]:
        """Prepares the passes on the host, before the model's own work."""
        return passes

    @abstractmethod
    def launch(
        self, prepared: Sequence[Any], layers: Sequence[int], *, compiled: bool = False
    ) -> Callable[[], Outputs]:
        """Starts the model's work, and returns a function that waits for the outputs.

        `compiled` says that the request is large enough to pay for compiling.
        """

    def run(self, passes: Sequence[Pass], layers: Sequence[int]) -> Outputs:
        """Runs the passes in an order of its own choosing, which the outputs give."""
        return self.launch(self.prepare(list(passes)), layers)()


def not_finite_error(forward_pass: Pass) -> FarmError:
    return FarmError(
        f"{forward_pass.name}: the model gives NaN or infinity. "
        "Check its weights, or use a dtype with more range (bfloat16 or float32)."
    )
