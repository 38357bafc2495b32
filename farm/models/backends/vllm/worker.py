"""Hooks inside a vLLM worker. Every rank holds the whole stream, and so makes every edit."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from farm.models.architectures import find_block_list
from farm.models.edits import Edit
from farm.models.passes import Pass
from farm.models.trie import build_trie
from farm.prompts import tokens_by_vector, tokens_of

Rows = Float[Tensor, "token width"]
RankOutputs = tuple[Float[np.ndarray, "layer read width"], Float[np.ndarray, " answer"]]


class Extension:
    """Mixed into vLLM's worker class."""

    model_runner: Any
    rank: int

    def farm_begin(self, *hook_args: Any) -> None:
        self._farm_hooks = Hooks(self.model_runner, *hook_args)

    def farm_end(self, every_rank: bool) -> RankOutputs | None:
        outputs = self._farm_hooks.close()
        return outputs if every_rank or self.rank == 0 else None


class Hooks:
    """Takes each wanted node of the passes' tree from whichever request computes it first.

    The head is given the stream after the first `blocks` of the model's `depth`.
    """

    def __init__(
        self,
        runner: Any,
        passes: Sequence[Pass],
        layers: Sequence[int],
        depth: int,
        width: int,
        blocks: int,
    ) -> None:
        self._runner, self._passes, self._width = runner, passes, width
        self._depth, self._blocks = depth, blocks
        self._paths = build_trie(passes)[1]
        self._slots = {layer: slot for slot, layer in enumerate(layers)}
        self._reads: dict[int, list[int]] = defaultdict(list)
        self._answers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._lengths: list[int] = []
        answers = 0
        for forward_pass, path in zip(passes, self._paths, strict=True):
            for read in forward_pass.reads:
                tokens = iter(tokens_of(read))
                for length in tokens_by_vector(read):
                    for at in islice(tokens, length):
                        self._reads[path[at]].append(len(self._lengths))
                    self._lengths.append(length)
            for start, stop in forward_pass.answers:
                for index in range(start, stop):
                    self._answers[path[index - 1]].append((answers, forward_pass.tokens[index]))
                answers += 1
        self._sums = torch.zeros(len(layers), len(self._lengths), width, device=runner.device)
        self._log_probs = np.zeros(answers)

        network = runner.get_model()
        # A wrapper's tower can have as many blocks as its language model.
        is_wrapper = hasattr(network, "get_language_model")
        stack = find_block_list(network.get_language_model() if is_wrapper else network, depth)
        self._hooks = hooks = ExitStack()
        hooks.enter_context(stack[0].register_forward_pre_hook(self._enter, with_kwargs=True))
        for layer, block in enumerate(stack, start=1):
            hooks.enter_context(block.register_forward_hook(partial(self._leave, layer)))
        hooks.enter_context(network.register_forward_hook(self._answer))
        # The runner keeps no record of a step's batch, so it is read as it is made.
        prepare = runner.prepare_inputs

        def prepare_inputs(*args: Any, **kwargs: Any) -> Any:
            self._find_rows(batch := prepare(*args, **kwargs))
            return batch

        runner.prepare_inputs = prepare_inputs
        hooks.callback(setattr, runner, "prepare_inputs", prepare)

    def close(self) -> RankOutputs:
        self._hooks.close()
        if self._reads or self._answers:
            raise RuntimeError("Some wanted tokens never reached a hook in vLLM.")
        lengths = np.array(self._lengths, np.float32)[:, None]
        return self._sums.cpu().numpy() / lengths, self._log_probs

    def _find_rows(self, batch: Any) -> None:
        """Maps this step's rows to nodes. Prefill comes in chunks, with requests end to end."""
        starts = batch.query_start_loc_np
        reads: list[tuple[int, int]] = []
        edits: dict[Edit, list[int]] = defaultdict(list)
        self._steps: list[tuple[int, int, int]] = []
        for slot, request in enumerate(batch.req_ids):
            number, done = int(request.partition("-")[0]), int(batch.num_computed_tokens_np[slot])
            forward_pass, (first, stop) = self._passes[number], map(int, starts[slot : slot + 2])
            for row, node in zip(range(first, stop), self._paths[number][done:], strict=False):
                reads += ((row, read) for read in self._reads.pop(node, ()))
                self._steps += ((row, *step) for step in self._answers.pop(node, ()))
            if forward_pass.edit:
                rows = (first + index - done for index in forward_pass.edited)
                edits[forward_pass.edit] += (row for row in rows if first <= row < stop)
        self._read_rows, self._read_slots = self._indices(reads).view(-1, 2).T
        self._edits = [(edit, self._indices(rows)) for edit, rows in edits.items() if rows]

    def _enter(self, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._visit(0, self._streams([*args, *kwargs.values()])[:1])

    def _leave(self, layer: int, _block: nn.Module, _args: Any, output: Any) -> None:
        self._visit(layer, self._streams(output if isinstance(output, tuple) else [output]))

    def _visit(self, layer: int, parts: Sequence[Rows]) -> None:
        """Edits and reads a layer. Many blocks output two parts, which the next block adds."""

        def stream(rows: Tensor | slice) -> Rows:
            return torch.stack([part[rows].float() for part in parts]).sum(dim=0)

        def write(rows: Tensor | slice, vectors: Rows) -> None:
            parts[0][rows] = vectors
            for part in parts[1:]:
                part[rows] = 0

        for edit, rows in self._edits:
            if layer in edit.layers:
                write(rows, edit(stream(rows).to(parts[0].dtype)))
        if layer in self._slots:
            # Rounded as the next block will round it, which also keeps 16-bit vectors compact.
            vectors = stream(self._read_rows).to(parts[0].dtype).float()
            self._sums[self._slots[layer]].index_add_(0, self._read_slots, vectors)
        if self._blocks == layer < self._depth:
            self._for_head = stream(slice(None))
        elif self._blocks < layer == self._depth:
            write(slice(None), self._for_head)

    def _answer(self, network: Any, _args: Any, normed: Rows) -> None:
        if not self._steps:
            return
        rows, answers, tokens = self._indices(self._steps).T
        distinct, row_of_step = rows.unique(return_inverse=True)
        logits = network.compute_logits(normed[distinct])
        if logits is not None:  # Only some ranks get them.
            steps = logits[row_of_step, tokens].double() - logits.float().logsumexp(1)[row_of_step]
            np.add.at(self._log_probs, answers.tolist(), steps.tolist())

    def _streams(self, values: Sequence[Any]) -> list[Rows]:
        floats = (v for v in values if isinstance(v, Tensor) and v.is_floating_point())
        return [v.view(-1, self._width) for v in floats if v.shape[-1] == self._width]

    def _indices(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._runner.device)
