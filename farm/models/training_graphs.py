"""A LoRA step's gradients on fixed shapes, which a GPU replays as a CUDA graph.

A step on short rows is thousands of tiny kernels, and launching them takes most of its time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from farm.errors import first_line
from farm.models import devices
from farm.models.architectures import sliding_window
from farm.models.kernels import no_hub_kernels
from farm.models.passes import Pass

LENGTHS = (8, 16, 24, 32, 48, 64)
"""Rows are padded to one of these. Longer ones keep a GPU busy without a graph."""
MOST_TOKENS = 2048
# Of the gradient's length. A wrong mask or position moves it by about its whole length.
TOLERANCES = {"float32": 1e-3, "rounded": 0.2}

Work = Callable[[], None]
Capture = Callable[[Work], Work]
"""Makes a function that repeats the work's kernels on the same memory."""


class CudaCapture:
    """Its graphs share their memory, as only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
            # A wait for the GPU inside a capture can leave CUDA unusable. Here it only raises.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


@dataclass
class _Graph:
    inputs: Tensor
    """For each row its tokens, then the index of its question's last one, then its answer."""
    work: Work
    """It holds the mask and positions. A graph has only their addresses, and keeps none alive."""
    replay: Work


class GraphedGradients:
    """Adds the gradients of a batch's mean loss to the weights' own, which must stay in place."""

    def __init__(
        self, network: PreTrainedModel, capture: Capture, log: Callable[[str], None], *, tf32: bool
    ) -> None:
        self._network, self._capture, self._log, self._tf32 = network, capture, log, tf32
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        self._window = sliding_window(network.config.get_text_config())
        self._graphs: dict[int, _Graph] = {}
        self._has_failed = False

    def backward(self, rows: Sequence[Pass], eager: Work) -> None:
        """Sets the gradients from a graph if one fits the rows, and otherwise from `eager`."""
        longest = max(len(row.tokens) - 1 for row in rows)
        # The mask has no window, so no row may be long enough to need one.
        most = min(MOST_TOKENS // len(rows), self._window or MOST_TOKENS)
        length = next((n for n in LENGTHS if longest <= n <= most), None)
        if length and length not in self._graphs and not self._has_failed:
            try:
                self._graphs[length] = self._checked_graph(rows, length, eager)
            except Exception as error:  # Whatever stops a capture, the eager step still works.
                self._has_failed, self._graphs = True, {}
                self._log(f"CUDA graphs are not used to fine-tune ({first_line(error)}).")
        self._clear()
        if length in self._graphs:
            self._run(self._graphs[length], rows)
        else:
            eager()

    def _checked_graph(self, rows: Sequence[Pass], length: int, eager: Work) -> _Graph:
        self._clear()
        eager()
        expected = self._gradient()
        device, dtype = self._network.device, self._network.dtype
        # The graph is captured on other tokens, so the check shows that it reads its inputs.
        inputs = torch.zeros(len(rows), length + 2, dtype=torch.long, device=device)
        mask = torch.full((1, 1, length, length), torch.finfo(dtype).min, dtype=dtype).triu(1)
        positions = torch.arange(length, device=device)[None]
        work = partial(self._backward, inputs, mask.to(device), positions)
        graph = _Graph(inputs, work, self._capture(work))
        self._clear()
        self._run(graph, rows)
        error = float((self._gradient() - expected).norm() / expected.norm())
        is_exact = dtype == torch.float32 and not self._tf32
        if not error <= TOLERANCES["float32" if is_exact else "rounded"]:
            raise ArithmeticError(f"their gradient is off by {error:.2g} of its length")
        return graph

    def _run(self, graph: _Graph, rows: Sequence[Pass]) -> None:
        inputs = np.zeros(graph.inputs.shape, np.int64)
        for padded, (*question, answer) in zip(inputs, (row.tokens for row in rows), strict=True):
            padded[: len(question)], padded[-2:] = question, (len(question) - 1, answer)
        graph.inputs.copy_(devices.to_device(inputs, graph.inputs.device))
        graph.replay()

    @no_hub_kernels()
    def _backward(self, inputs: Tensor, mask: Tensor, positions: Tensor) -> None:
        def select_last(_head: nn.Module, given: tuple[Tensor]) -> Tensor:
            return given[0].take_along_dim(inputs[:, -2, None, None], dim=1)

        head = self._network.get_output_embeddings()
        with devices.tf32(self._tf32), head.register_forward_pre_hook(select_last):
            outputs = self._network(
                inputs[:, :-2], attention_mask=mask, position_ids=positions, use_cache=False
            )
            loss = nn.functional.cross_entropy(outputs.logits[:, 0].float(), inputs[:, -1])
            loss.backward()

    def _clear(self) -> None:
        for weight in self._weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        torch._foreach_zero_([w.grad for w in self._weights if w.grad is not None])

    def _gradient(self) -> Tensor:
        return torch.cat([w.grad.flatten() for w in self._weights if w.grad is not None])
