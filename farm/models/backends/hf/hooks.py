"""Hooks that edit a forward pass and take what is wanted from it, on the device where it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from farm.errors import FarmError
from farm.models.architectures import is_image_block
from farm.models.backends.hf.batches import Batch
from farm.models.devices import to_device

Stream = Float[Tensor, "row node width"]

HEAD_ROWS_AT_ONCE = 8192


class _PassIsDone(Exception):
    """Unwinds a forward pass whose remaining layers nobody wants."""


@contextmanager
def hook_layers(
    blocks: nn.ModuleList,
    *visitors: Callable[[int, Stream], None],
    stop_after: int | None,
    is_one_pass: bool = True,
) -> Iterator[None]:
    """Calls `visitors` on the residual stream at each layer, and ends the pass after `stop_after`.

    Layer 0 enters the first block and layer ℓ leaves block ℓ, so none has had the final norm.
    Each layer is shown once and in order, or it is an error: no read or edit is ever left out.
    """
    due, depth = 0, len(blocks)

    def at(layer: int, stream: Stream) -> None:
        nonlocal due
        if layer != (due if is_one_pass else due % (depth + 1)):
            raise _out_of_order_error(due, layer)
        if not isinstance(stream, Tensor) or stream.dim() != 3:
            raise FarmError(f"The model has no single stream at layer {layer}. Use another model.")
        due = layer + 1
        for visit in visitors:
            visit(layer, stream)
        if layer == stop_after:
            raise _PassIsDone
        if layer < depth and is_image_block(blocks[layer]):
            at(layer + 1, stream)

    def before(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        at(0, args[0] if args else kwargs["hidden_states"])

    def after(layer: int, _block: nn.Module, _args: Any, output: Any) -> None:
        at(layer, output[0] if isinstance(output, tuple | list) else output)

    with ExitStack() as hooks, suppress(_PassIsDone):
        first = next((block for block in blocks if not is_image_block(block)), blocks[0])
        hooks.enter_context(first.register_forward_pre_hook(before, with_kwargs=True))
        for layer, block in enumerate(blocks, start=1):
            hooks.enter_context(block.register_forward_hook(partial(after, layer)))
        yield
        if due <= depth:
            raise _out_of_order_error(due, depth + 1)


def _out_of_order_error(due: int, actual: int) -> FarmError:
    fault = f"skips block {max(due, 1)}" if actual > due else f"runs block {max(actual, 1)} again"
    return FarmError(f"The model {fault} on text, so its layers cannot be read. Use another model.")


class EditHook:
    """Makes a batch's edits in place."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._targets = [(edit, to_device(nodes, device)) for edit, nodes in batch.edits]

    def change(self, layer: int, stream: Stream) -> None:
        for edit, nodes in self._targets:
            if layer in edit.layers:
                local, length = nodes.to(stream.device), stream.shape[1]
                where = local // length, local % length
                stream[where] = edit(stream[where])


class ReadHook:
    """Gathers a batch's reads: tokens in the stream's own dtype, and means in float32."""

    def __init__(
        self, batch: Batch, layers: Sequence[int], width: int, device: torch.device
    ) -> None:
        self._nodes = to_device(batch.reads.nodes, device)
        self._lengths = to_device(batch.reads.lengths, device)
        self._layers, self._width = layers, width
        self._vectors: dict[int, Float[Tensor, "read width"]] = {}

    def take(self, layer: int, stream: Stream) -> None:
        if layer in self._layers and len(self._nodes):
            vectors = stream.flatten(0, 1)[self._nodes.to(stream.device)].to(self._nodes.device)
            if len(vectors) > len(self._lengths):
                vectors, lengths = vectors.float(), self._lengths
                vectors = torch.segment_reduce(vectors, "mean", lengths=lengths, unsafe=True)
            self._vectors[layer] = vectors

    def vectors(self) -> Float[Tensor, "layer read width"]:
        if not len(self._nodes) or not self._layers:
            shape = len(self._layers), len(self._lengths), self._width
            return torch.empty(shape, device=self._nodes.device)
        return torch.stack([self._vectors[layer] for layer in self._layers])


class AnswerHook:
    """Scores a batch's answers."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._nodes = to_device(batch.answers.nodes, device)
        self._steps = to_device(batch.answers.steps, device)
        self._lengths = to_device(batch.answers.lengths, device)

    def __len__(self) -> int:
        return len(self._lengths)

    def select_rows(self, _head: nn.Module, args: tuple[Stream]) -> tuple[Stream]:
        """Feeds the LM head only the needed rows, keeping the model's logit scaling and capping."""
        return (args[0].flatten(0, 1)[self._nodes.to(args[0].device)][None],)

    @staticmethod
    def upcast_logits(head: nn.Linear, args: tuple[Stream], logits: Tensor) -> Tensor:
        """Redoes the logits in float32, as bfloat16 ones near 20 move in steps of 1/8, and tie."""
        if logits.dtype == torch.float32:
            return logits
        normed = args[0].to(head.weight.device, torch.float32)
        parts = [normed @ rows.float().T for rows in head.weight.split(HEAD_ROWS_AT_ONCE)]
        return torch.cat(parts, dim=-1) + (0 if head.bias is None else head.bias)

    def log_probs(self, logits: Float[Tensor, "1 node vocabulary"]) -> Float[Tensor, " answer"]:
        rows, tokens = self._steps.to(logits.device).T
        # In float64 the normaliser cancels exactly between two answers, so a tie stays a tie.
        steps = logits[0, rows, tokens].double() - logits[0].float().logsumexp(dim=-1)[rows]
        lengths = self._lengths
        return torch.segment_reduce(steps.to(lengths.device), "sum", lengths=lengths, unsafe=True)
