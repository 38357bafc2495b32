"""Hooks that edit a forward pass and take what is wanted from it, on the device where it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from farm.models.backends.hf.batches import Batch
from farm.models.edits import Edit

Stream = Float[Tensor, "row node width"]

HEAD_ROWS_AT_ONCE = 8192


class _PassIsDone(Exception):
    """Unwinds a forward pass whose remaining layers nobody wants."""


@contextmanager
def tapped(
    blocks: nn.ModuleList, *visitors: Callable[[int, Stream], None], stop_after: int | None
) -> Iterator[None]:
    """Shows `visitors` the residual stream at each layer, and ends the pass after `stop_after`.

    Layer 0 enters the first block and layer ℓ leaves block ℓ, so none has had the final norm.
    """

    def at(layer: int, stream: Stream) -> None:
        for visit in visitors:
            visit(layer, stream)
        if layer == stop_after:
            raise _PassIsDone

    def before(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        at(0, args[0] if args else kwargs["hidden_states"])

    def after(layer: int, _block: nn.Module, _args: Any, output: Any) -> None:
        at(layer, output[0] if isinstance(output, tuple) else output)

    with ExitStack() as hooks, suppress(_PassIsDone):
        hooks.enter_context(blocks[0].register_forward_pre_hook(before, with_kwargs=True))
        for layer, block in enumerate(blocks, start=1):
            hooks.enter_context(block.register_forward_hook(partial(after, layer)))
        yield


class EditTap:
    """Makes a batch's edits in place, once on each node however many passes share it."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        targets: dict[str, tuple[Edit, set[int]]] = {}
        for one, path in batch.paths:
            if one.edit and one.edited:
                _, nodes = targets.setdefault(one.edit.key, (one.edit, set()))
                nodes.update(path[index] for index in one.edited)
        self._length = batch.length
        self._targets = [
            (edit, torch.tensor(sorted(nodes), device=device)) for edit, nodes in targets.values()
        ]

    def change(self, layer: int, stream: Stream) -> None:
        for edit, nodes in self._targets:
            if layer in edit.layers:
                here = nodes.to(stream.device)
                where = here // self._length, here % self._length
                stream[where] = edit(stream[where])


class VectorTap:
    """Gathers a batch's reads, in the order of its passes."""

    def __init__(
        self, batch: Batch, layers: Sequence[int], width: int, device: torch.device
    ) -> None:
        reads = [path[start:stop] for one, path in batch.paths for start, stop in one.reads]
        self._nodes = torch.tensor([node for read in reads for node in read], device=device)
        self._lengths = torch.tensor([len(read) for read in reads], device=device)
        self._slots = {layer: slot for slot, layer in enumerate(layers)} if reads else {}
        self.vectors: Float[Tensor, "layer read width"] = torch.empty(
            len(layers), len(reads), width, dtype=torch.float32, device=device
        )

    def take(self, layer: int, stream: Stream) -> None:
        if layer in self._slots:
            wanted = stream.flatten(0, 1)[self._nodes.to(stream.device)].to(self.vectors)
            if len(wanted) > len(self._lengths):
                wanted = torch.segment_reduce(wanted, "mean", lengths=self._lengths, unsafe=True)
            self.vectors[self._slots[layer]] = wanted


class AnswerTap:
    """Scores a batch's answers, in the order of its passes."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        rows: dict[int, int] = {}
        steps, self._lengths = [], []
        for one, path in batch.paths:
            for start, stop in one.answers:
                self._lengths.append(stop - start)
                for index in range(start, stop):
                    steps.append((rows.setdefault(path[index - 1], len(rows)), one.tokens[index]))
        self._nodes = torch.tensor(list(rows), device=device)
        self._steps = torch.tensor(steps, device=device)

    def __len__(self) -> int:
        return len(self._lengths)

    def narrow(self, _head: nn.Module, args: tuple[Stream]) -> tuple[Stream]:
        """A pre-hook for the LM head, which keeps the model's own logit scaling and capping."""
        return (args[0].flatten(0, 1)[self._nodes.to(args[0].device)][None],)

    @staticmethod
    def widen(head: nn.Linear, args: tuple[Stream], logits: Tensor) -> Tensor:
        """A hook for the LM head. bfloat16 logits near 20 move in steps of 1/8, and so tie."""
        if logits.dtype == torch.float32:
            return logits
        normed = args[0].to(head.weight.device, torch.float32)
        parts = [normed @ rows.float().T for rows in head.weight.split(HEAD_ROWS_AT_ONCE)]
        return torch.cat(parts, dim=-1) + (0 if head.bias is None else head.bias)

    def log_probs(self, logits: Float[Tensor, "1 node vocabulary"]) -> Float[Tensor, " answer"]:
        rows, tokens = self._steps.to(logits.device).T
        # In float64 the normaliser cancels exactly between two answers, so a tie stays a tie.
        each = logits[0, rows, tokens].double() - logits[0].float().logsumexp(dim=-1)[rows]
        lengths = torch.tensor(self._lengths, device=each.device)
        return torch.segment_reduce(each, "sum", lengths=lengths)
