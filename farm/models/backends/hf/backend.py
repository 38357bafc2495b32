"""The transformers back end: passes in, vectors and answer log-probabilities out."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from farm.errors import FarmError
from farm.models.architectures import TREE_ARCHITECTURES, find_blocks, remembers_length
from farm.models.backends.hf.batches import Batch, pack
from farm.models.backends.hf.hooks import AnswerTap, EditTap, VectorTap, tapped
from farm.models.backends.hf.tree_attention import attending_by_branch
from farm.models.passes import Outputs, Pass, not_finite

BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}

Taken = tuple[Float[Tensor, "layer read width"], Float[Tensor, " answer"]]


class TransformersBackend:
    def __init__(
        self, network: PreTrainedModel, batch_tokens: int | None = None, *, trees: bool = True
    ) -> None:
        """`trees` shares prefixes, where the architecture is known to allow it."""
        head = network.get_output_embeddings()
        if network.dtype != torch.float32 and not isinstance(head, torch.nn.Linear):
            # Its logits are worked out again in float32, from its own weights alone.
            raise FarmError("An adapter on the LM head needs `dtype: float32`. Set that.")
        self.trees = trees and network.config.model_type in TREE_ARCHITECTURES
        self._network = network.eval()
        self._text_config = network.config.get_text_config()
        self._blocks = find_blocks(network)
        self._device = network.device
        self._batch_tokens = batch_tokens or BATCH_TOKENS[self._device.type]

    @torch.inference_mode()
    def run(self, passes: Sequence[Pass], layers: Sequence[int]) -> Outputs:
        used = set(layers).union(*(one.edit.layers for one in passes if one.edit))
        if not all(0 <= layer <= len(self._blocks) for layer in used):
            raise ValueError(f"Layers run from 0 to {len(self._blocks)}, not {sorted(used)}.")
        reads = sum(len(one.reads) for one in passes)
        vectors = np.empty((len(layers), reads, self._text_config.hidden_size), np.float32)
        order: list[Pass] = []
        log_probs: list[float] = []
        filled = 0
        for whole in self.pack(passes):
            for batch, (taken, answers) in self._fitting(whole, layers):
                if not _finite(taken, answers):
                    raise self._blame(batch, layers)
                vectors[:, filled : filled + taken.shape[1]] = taken.cpu().numpy()
                filled += taken.shape[1]
                log_probs += answers.tolist()
                order += batch.passes
        return Outputs(order, vectors, np.array(log_probs))

    def pack(self, passes: Sequence[Pass]) -> Iterator[Batch]:
        return pack(passes, self._network.config, self._batch_tokens, as_trees=self.trees)

    def forward(self, batch: Batch, layers: Sequence[int]) -> Taken:
        """One batch's reads and answers, with gradients unless the caller turns them off."""
        network, device = self._network, self._device
        if remembers_length(self._text_config):
            network(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
        vectors = VectorTap(batch, layers, self._text_config.hidden_size, device)
        answers = AnswerTap(batch, device)
        edits = EditTap(batch, device)
        inputs = batch.inputs(network.config, network.dtype, device)
        log_probs, last = torch.empty(0), None if answers else max(layers)
        with (
            attending_by_branch(network.config) if batch.is_tree else nullcontext(),
            tapped(self._blocks, edits.change, vectors.take, stop_after=last),
            network.get_output_embeddings().register_forward_pre_hook(answers.narrow),
            network.get_output_embeddings().register_forward_hook(answers.widen),
        ):
            log_probs = answers.log_probs(network(**inputs, use_cache=False).logits)
        return vectors.vectors, log_probs

    def _fitting(self, batch: Batch, layers: Sequence[int]) -> Iterator[tuple[Batch, Taken]]:
        """The batch's outputs, in halves if memory is short. Later batches are then smaller too."""
        try:
            taken = self.forward(batch, layers)
        except torch.OutOfMemoryError:
            taken = None  # The retry waits until the error has let go of the pass's tensors.
        if taken is not None:
            yield batch, taken
            return
        if len(batch.passes) == 1:
            raise FarmError(
                f"{batch.passes[0].name}: the GPU has too little memory even for this prompt. "
                "Raise `gpus`, or use a narrower `dtype`."
            )
        torch.cuda.empty_cache()
        self._batch_tokens = min(self._batch_tokens, batch.size // 2)
        for half in batch.halves():
            yield from self._fitting(half, layers)

    def _blame(self, batch: Batch, layers: Sequence[int]) -> FarmError:
        # A NaN crosses attention masks (0 × NaN is NaN), so only a pass run alone shows its own.
        alone = (p for p in batch.passes if not _finite(*self.forward(Batch([p], False), layers)))
        return not_finite(next(alone, batch.passes[0]))


def _finite(*tensors: Tensor) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)
