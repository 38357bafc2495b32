"""The prompts that a fast path is checked on, and its distance from plain transformers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from farm.models.devices import Device
from farm.models.model import Checkpoint, Model
from farm.models.passes import Backend, Pass, Taken
from farm.models.plain import run_plainly
from farm.models.tokens import Encoding
from farm.models.trie import shared_length
from farm.prompts import Span

TOLERANCE = 1e-4
# Two right ways differ by a few times a model's own noise.
NOISES = 4
# However noisy a model is, a wrong mask must show.
MOST_TOLERANCE = 5e-3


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
        passes = dict.fromkeys(check_pass(each, checkpoint.check_tokens) for each in known)
        return cls(list(passes), max(len(each.tokens) for each in picked))


@dataclass(frozen=True, eq=False)
class Reference:
    """What plain transformers gives for some passes, on a model's first blocks."""

    model: Model
    device: Device
    blocks: int
    taken: dict[Pass, Taken]

    @classmethod
    def of(cls, model: Model, device: Device, passes: Sequence[Pass], blocks: int) -> Self:
        return cls(model, device, blocks, run_plainly(model, device, passes, blocks))

    def errors(self, backend: Backend) -> dict[Pass, float]:
        """Returns each pass's largest relative error, over its layers, reads and answers."""
        outputs = backend.run(list(self.taken), range(self.blocks + 1)).by_pass()
        return {p: _error(actual, self.taken[p]) for p, actual in outputs.items()}

    @cached_property
    def tolerance(self) -> float:
        """Follows how far float32's own rounding moves this model. It costs another load."""
        shaken = run_plainly(self.model, self.device, list(self.taken), self.blocks, shaken=True)
        noise = max(_error(shaken[one], taken) for one, taken in self.taken.items())
        return min(max(TOLERANCE, NOISES * noise), MOST_TOLERANCE)


def _error(actual: Taken, expected: Taken) -> float:
    norms = np.linalg.norm(expected.vectors, axis=2).clip(1e-12)
    errors = np.linalg.norm(actual.vectors - expected.vectors, axis=2) / norms
    gaps = np.abs(actual.log_probs - expected.log_probs) / np.maximum(1, -expected.log_probs)
    return float(np.concatenate([errors.flatten(), gaps]).max())
