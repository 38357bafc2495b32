"""Plain transformers, one prompt at a time in float32, as the measure of every fast path."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from jaxtyping import Float

from farm.models.architectures import find_blocks
from farm.models.backends.hf.hooks import hooked
from farm.models.devices import tf32
from farm.models.kernels import no_hub_kernels
from farm.models.model import Checkpoint
from farm.models.passes import Backend, Pass
from farm.models.tokens import Encoding
from farm.models.trie import shared_length
from farm.prompts import Span

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOLERANCE = 1e-4


def pick_check_prompts(encodings: Iterable[Encoding]) -> list[Encoding]:
    """The shortest prompt, the longest, and the two that share the longest prefix."""
    ordered = sorted({each.tokens: each for each in encodings}.values(), key=lambda e: e.tokens)
    by_length = sorted(ordered, key=lambda each: len(each.tokens))
    kin = max(pairwise(ordered), key=lambda p: shared_length(p[0].tokens, p[1].tokens), default=())
    return list(dict.fromkeys([by_length[0], by_length[-1], *kin]))


def check_pass(encoding: Encoding, most: int | None = None) -> Pass:
    """A pass of at most so many tokens, which takes the last, their mean, and an answer."""
    tokens = encoding.tokens[:most]
    body = Span(encoding.body.start, min(encoding.body.stop, len(tokens)))
    last = Span(body.stop - 1, body.stop)
    return Pass(encoding.name, tokens, (last, body), (last,) * (last.start > 0))


@dataclass(frozen=True)
class Samples:
    """What a replica is checked on, against plain transformers."""

    passes: Sequence[Pass]
    longest: int
    """The tokens of the longest prompt that it will be given."""

    @classmethod
    def of(cls, encodings: Iterable[Encoding], checkpoint: Checkpoint) -> Self:
        picked = pick_check_prompts(encodings)
        passes = dict.fromkeys(check_pass(each, checkpoint.check_tokens) for each in picked)
        return cls(list(passes), max(len(each.tokens) for each in picked))


@dataclass(frozen=True, eq=False)
class Reference:
    """For passes that `check_pass` made."""

    vectors: dict[Pass, Float[np.ndarray, "layer read width"]]
    log_probs: dict[Pass, float]

    @classmethod
    @torch.inference_mode()
    @tf32(False)
    @no_hub_kernels()
    def of(cls, network: "PreTrainedModel", passes: Sequence[Pass]) -> Self:
        vectors, log_probs = {}, {}
        taken: list[torch.Tensor] = []

        def take(_layer: int, stream: torch.Tensor) -> None:
            taken.append(torch.stack([stream[0, slice(*span)].mean(0) for span in one.reads]).cpu())

        for one in passes:
            tokens = torch.tensor([one.tokens], device=network.device)
            # Dynamic RoPE keeps the frequencies of a long prompt until a short one comes.
            network(tokens[:, :1], use_cache=False)
            taken.clear()
            kept = len(one.tokens) - one.reads[0][0] + 1
            with hooked(find_blocks(network), take, stop_after=None):
                logits = network(tokens, use_cache=False, logits_to_keep=kept).logits[0]
            vectors[one] = torch.stack(taken).numpy()
            for at, _ in one.answers:
                log_probs[one] = float(logits[-kept].log_softmax(dim=0)[one.tokens[at]])
        return cls(vectors, log_probs)

    def errors(self, backend: Backend, *, answers: bool = True) -> dict[Pass, float]:
        """Each pass's largest relative error, over its layers, reads and answer."""
        layers = range(len(next(iter(self.vectors.values()))))
        outputs = backend.run(list(self.vectors), layers)
        found, errors = iter(outputs.log_probs), {}
        for number, one in enumerate(outputs.passes):
            expected = self.vectors[one]
            gaps = np.linalg.norm(
                outputs.vectors[:, 2 * number : 2 * number + 2] - expected, axis=2
            )
            errors[one] = float((gaps / np.linalg.norm(expected, axis=2).clip(1e-12)).max())
            if one.answers and answers:
                gap = abs(next(found) - self.log_probs[one]) / max(1, -self.log_probs[one])
                errors[one] = max(errors[one], float(gap))
        return errors
