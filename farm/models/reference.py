"""The prompts that a fast path is checked on, and its distance from plain transformers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from farm.models.devices import Device
from farm.models.model import Checkpoint, Model
from farm.models.passes import Backend, Pass, PassOutputs
from farm.models.plain import run_reference
from farm.models.tokens import Encoding
from farm.models.trie import shared_length
from farm.prompts import Span

TOLERANCE = 1e-4
# Two right ways differ by a few times a model's own noise.
NOISE_MULTIPLE = 4
# However noisy a model is, a wrong mask must show.
MAX_TOLERANCE = 5e-3


def pick_check_prompts(encodings: Iterable[Encoding]) -> list[Encoding]:
    """Picks the shortest prompt, the longest, and the two that share the longest prefix."""
    ordered = sorted({e.tokens: e for e in encodings}.values(), key=lambda e: e.tokens)
    by_length = sorted(ordered, key=lambda e: len(e.tokens))
    pairs = pairwise(ordered)
    closest = max(pairs, key=lambda p: shared_length(p[0].tokens, p[1].tokens), default=())
    return list(dict.fromkeys([by_length[0], by_length[-1], *closest]))


def make_check_pass(encoding: Encoding, max_tokens: int | None = None) -> Pass:
    """Makes a pass of up to `max_tokens` that reads the last token, the mean, and an answer."""
    tokens = encoding.tokens[:max_tokens]
    body = Span(encoding.body.start, min(encoding.body.stop, len(tokens)))
    last = Span(body.stop - 1, body.stop)
    return Pass(encoding.name, tokens, (last, body), (last,) * (last.start > 0))


@dataclass(frozen=True)
class CheckPrompts:
    """What a replica is checked on, against plain transformers."""

    passes: Sequence[Pass]
    longest: int
    """The tokens of the longest prompt that it will be given."""

    @classmethod
    def of(cls, encodings: Iterable[Encoding], checkpoint: Checkpoint) -> Self:
        picked = pick_check_prompts(encodings)
        # The check runs with no adapter, and so without the tokens that one may have added.
        size = checkpoint.vocab_size
        known = [replace(e, tokens=tuple(token % size for token in e.tokens)) for e in picked]
        passes = dict.fromkeys(make_check_pass(e, checkpoint.check_tokens) for e in known)
        return cls(list(passes), max(len(e.tokens) for e in picked))


@dataclass(frozen=True, eq=False)
class Reference:
    """What plain transformers gives for some passes, on a model's first blocks."""

    model: Model
    device: Device
    blocks: int
    expected: dict[Pass, PassOutputs]

    @classmethod
    def of(cls, model: Model, device: Device, passes: Sequence[Pass], blocks: int) -> Self:
        return cls(model, device, blocks, run_reference(model, device, passes, blocks))

    def errors(self, backend: Backend) -> dict[Pass, float]:
        """Returns each pass's largest relative error, over its layers, reads and answers."""
        outputs = backend.run(list(self.expected), range(self.blocks + 1)).by_pass()
        return {p: _error(actual, self.expected[p]) for p, actual in outputs.items()}

    @cached_property
    def tolerance(self) -> float:
        """Scales the tolerance to how far float32's rounding moves this model. It loads again."""
        passes = list(self.expected)
        perturbed = run_reference(self.model, self.device, passes, self.blocks, perturbed=True)
        noise = max(_error(perturbed[p], expected) for p, expected in self.expected.items())
        return min(max(TOLERANCE, NOISE_MULTIPLE * noise), MAX_TOLERANCE)


def _error(actual: PassOutputs, expected: PassOutputs) -> float:
    norms = np.linalg.norm(expected.vectors, axis=2).clip(1e-12)
    errors = np.linalg.norm(actual.vectors - expected.vectors, axis=2) / norms
    gaps = np.abs(actual.log_probs - expected.log_probs) / np.maximum(1, -expected.log_probs)
    return float(np.concatenate([errors.flatten(), gaps]).max())
