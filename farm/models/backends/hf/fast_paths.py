"""Flex attention and compiled blocks: each is checked before its first batch, and can fall back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from unittest.mock import patch

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedConfig

from farm.errors import first_line
from farm.models.architectures import blocks_to_check, length_to_check, sliding_window
from farm.models.backends.hf.batches import Batch
from farm.models.passes import Pass
from farm.models.reference import TOLERANCE
from farm.models.trie import in_prefix_order
from farm.prompts import Span

# Three whole blocks of flex attention, so that some need no mask.
CHECK_TOKENS = 400
# Two right ways differ by a few roundings of their dtype, and a wrong mask by .1 to 2.
ROUNDING_MULTIPLE = 8
DYNAMO_CONFIG = {
    # Flex attention cannot take Gemma 2's soft cap as a symbol.
    "specialize_float": True,
    # Past its limit torch would go on uncompiled, where flex attention takes quadratic memory.
    "recompile_limit": 64,
    "fail_on_recompile_limit_hit": True,
}


@dataclass(frozen=True)
class ForwardPath:
    """A way to run a batch."""

    name: str
    flex: bool = False
    compiled: bool = False


PLAIN = ForwardPath("plain attention")
FLEX = ForwardPath("flex attention", flex=True)
COMPILED_FLEX = ForwardPath("compiled blocks with flex attention", flex=True, compiled=True)
COMPILED = ForwardPath("compiled blocks", compiled=True)

Read = Callable[[Batch, Sequence[int], ForwardPath], Float[Tensor, "layer read width"]]
Log = Callable[[str], None]


class FastPaths:
    """The fast paths of one network, and what is known of each."""

    def __init__(
        self, config: PreTrainedConfig, blocks: nn.ModuleList, rounding: float, log: Log
    ) -> None:
        self._config, self._blocks, self._log = config, blocks, log
        self._tolerance = max(TOLERANCE, ROUNDING_MULTIPLE * rounding)
        self._failed: set[ForwardPath] = set()
        self._checked: set[tuple[ForwardPath, bool]] = set()

    def best(self, batch: Batch, read: Read, *, compiled: bool) -> ForwardPath:
        """Returns the fastest path that agrees with the plain one, on batches like this."""
        for path in _candidate_paths(batch, compiled):
            # torch compiles a single row apart from several.
            case = path, len(batch.tokens) == 1
            if path not in self._failed and case not in self._checked:
                self._check(path, batch, read)
                self._checked.add(case)
            if path not in self._failed:
                return path
        return PLAIN

    def disable(self, path: ForwardPath, reason: str) -> None:
        self._failed.add(path)
        fallback = FLEX if path == COMPILED_FLEX and FLEX not in self._failed else PLAIN
        self._log(f"{fallback.name} takes the place of {path.name} ({reason}).")

    @contextmanager
    def use(self, path: ForwardPath) -> Iterator[None]:
        """Switches to `path`. Only `forward` is replaced, so a block's hooks stay off its graph."""
        with ExitStack() as stack:
            if path != PLAIN:
                stack.enter_context(torch._dynamo.config.patch(DYNAMO_CONFIG))
            if path.compiled:
                for block, forward in zip(self._blocks, self._compiled, strict=True):
                    stack.enter_context(patch.object(block, "forward", forward))
            yield

    @cached_property
    def _compiled(self) -> list[Callable[..., Tensor]]:
        # Otherwise the order of a sum is picked by timing, and a resumed run could round otherwise.
        compile = partial(torch.compile, dynamic=True, options={"deterministic": True})
        return [compile(block.forward) for block in self._blocks]

    def _check(self, path: ForwardPath, like: Batch, read: Read) -> None:
        layers, errors = range(1, blocks_to_check(self._config) + 1), []
        try:
            for batch in _check_batches(self._config, like):
                plain, fast = (read(batch, layers, p).float() for p in (PLAIN, path))
                errors.append(((fast - plain).norm(dim=2) / plain.norm(dim=2)).max())
            error = float(torch.stack(errors).max())
        except Exception as failure:  # Compilers and kernels have many error types.
            self.disable(path, first_line(failure))
            return
        if not error <= self._tolerance:
            self.disable(path, f"its vectors are off by {error:.1e}")


def _candidate_paths(batch: Batch, compiled: bool) -> list[ForwardPath]:
    if batch.tree is None:
        return [COMPILED] if compiled else []
    return [COMPILED_FLEX, FLEX] if compiled else [FLEX]


def _check_batches(config: PreTrainedConfig, like: Batch) -> Iterator[Batch]:
    """Yields random batches in two sizes, as torch may compile again once a size has changed."""
    generator, longest = np.random.default_rng(0), length_to_check(config, CHECK_TOKENS)
    if like.tree is None:
        longest = min(longest, CHECK_TOKENS, sliding_window(config) or longest)

    def random_pass(start: Sequence[int], length: int) -> Pass:
        tokens = (*start, *generator.integers(config.vocab_size, size=length - len(start)).tolist())
        reads = range(length - 1, -1, -(length // 32 + 1))
        return Pass("the check", tokens, tuple(Span(at, at + 1) for at in reads))

    for count in (2, 5):
        if like.tree is None:
            rows = count if len(like.tokens) > 1 else 1
            length = max(2, longest - count)
            yield Batch.of([random_pass((), length) for _ in range(rows)], is_tree=False)
            continue
        trunk = random_pass((), longest)
        forks = [longest * n // count for n in range(count)]
        passes = [random_pass(trunk.tokens[:at], min(longest, at + 150)) for at in forks]
        yield Batch.of(in_prefix_order([trunk, *passes]), is_tree=True)
