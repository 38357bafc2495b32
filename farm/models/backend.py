"""The transformers back end: passes in, vectors and answer log-probabilities out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from farm.errors import FarmError
from farm.models.architectures import find_blocks, remembers_length
from farm.models.batches import Batch, Budget, pack
from farm.models.passes import Pass
from farm.models.taps import AnswerTap, EditTap, VectorTap, tapped
from farm.models.trees import grow

BUDGETS = {
    "cpu": Budget(tree_nodes=640, batch_tokens=1024),
    "cuda": Budget(tree_nodes=1024, batch_tokens=16384),
}


@dataclass(frozen=True, eq=False)
class Outputs:
    """One entry for each read and each answer, in the order of `passes`."""

    passes: Sequence[Pass]
    vectors: Float[np.ndarray, "layer read width"]
    log_probs: Float[np.ndarray, " answer"]


class TransformersBackend:
    def __init__(self, network: PreTrainedModel, budget: Budget | None = None) -> None:
        head = network.get_output_embeddings()
        if network.dtype != torch.float32 and not isinstance(head, torch.nn.Linear):
            # Its logits are worked out again in float32, from its own weights alone.
            raise FarmError("An adapter on the LM head needs `dtype: float32`. Set that.")
        self._network = network.eval()
        self._text_config = network.config.get_text_config()
        self._blocks = find_blocks(network)
        self._device = network.device
        self._budget = budget or BUDGETS[self._device.type]

    @torch.inference_mode()
    def run(self, passes: Sequence[Pass], layers: Sequence[int]) -> Outputs:
        """Runs the passes in an order of its own choosing, which the outputs give."""
        used = set(layers).union(*(one.edit.layers for one in passes if one.edit))
        if not all(0 <= layer <= len(self._blocks) for layer in used):
            raise ValueError(f"Layers run from 0 to {len(self._blocks)}, not {sorted(used)}.")
        reads = sum(len(one.reads) for one in passes)
        vectors = np.empty((len(layers), reads, self._text_config.hidden_size), np.float32)
        order: list[Pass] = []
        log_probs: list[float] = []
        filled = 0
        for batch in pack(passes, self._network.config, self._budget):
            try:
                taken, answers = self.forward(batch, layers)
            except torch.OutOfMemoryError as error:
                raise FarmError(
                    f"The GPU has too little memory for a batch of {self._network.name_or_path}. "
                    "Use a larger one, or a narrower `dtype`."
                ) from error
            if not _finite(taken, answers):
                raise self._blame(batch, layers)
            vectors[:, filled : filled + taken.shape[1]] = taken.cpu().numpy()
            filled += taken.shape[1]
            log_probs += answers.tolist()
            order += (one for tree in batch.trees for one in tree.passes)
        return Outputs(order, vectors, np.array(log_probs))

    def forward(
        self, batch: Batch, layers: Sequence[int]
    ) -> tuple[Float[Tensor, "layer read width"], Float[Tensor, " answer"]]:
        """One batch's reads and answers, with gradients unless the caller turns them off."""
        network, device = self._network, self._device
        if remembers_length(self._text_config):
            network(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
        vectors = VectorTap(batch, layers, self._text_config.hidden_size, device)
        answers = AnswerTap(batch, device)
        edits = EditTap(batch, device)
        log_probs, last = torch.empty(0), None if answers else max(layers)
        with (
            tapped(self._blocks, edits.change, vectors.take, stop_after=last),
            network.get_output_embeddings().register_forward_pre_hook(answers.narrow),
            network.get_output_embeddings().register_forward_hook(answers.widen),
        ):
            inputs = batch.inputs(network.config, network.dtype, device)
            log_probs = answers.log_probs(network(**inputs, use_cache=False).logits)
        return vectors.vectors, log_probs

    def _blame(self, batch: Batch, layers: Sequence[int]) -> FarmError:
        # A NaN crosses attention masks (0 × NaN is NaN), so only a pass run alone shows its own.
        passes = [one for tree in batch.trees for one in tree.passes]
        alone = (one for one in passes if not _finite(*self.forward(Batch([grow([one])]), layers)))
        return FarmError(
            f"{next(alone, passes[0]).name}: the model gives NaN or infinity. "
            "Check its weights, or use a dtype with more range (bfloat16 or float32)."
        )


def _finite(*tensors: Tensor) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)
