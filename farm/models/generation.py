"""Greedy generation under an edit."""

from collections.abc import Sequence
from unittest.mock import patch

import torch
from transformers import GenerationConfig, PreTrainedModel

from farm.models.architectures import find_blocks, require_embeddings
from farm.models.backends.hf.hooks import Stream, hook_layers
from farm.models.edits import Edit
from farm.models.kernels import no_hub_kernels
from farm.models.tokens import Encoding


@torch.inference_mode()
@no_hub_kernels()
def generate(
    network: PreTrainedModel, prompt: Encoding, edit: Edit, max_new: int, stops: Sequence[int] = ()
) -> list[int]:
    """Generates new tokens greedily, editing every token but those that the tokenizer puts first.

    They end at the checkpoint's own EOS, or at one of `stops`.
    """
    require_embeddings(network, prompt.name, prompt.tokens)

    def change(layer: int, stream: Stream) -> None:
        if layer in edit.layers:
            start = prompt.body.start if stream.shape[1] >= prompt.body.stop else 0
            stream[0, start:] = edit(stream[0, start:])

    tokens = torch.tensor([prompt.tokens[: prompt.body.stop]], device=network.device)
    model_eos = network.generation_config.eos_token_id
    eos = [*([model_eos] if isinstance(model_eos, int) else model_eos or ()), *stops] or None
    greedy = GenerationConfig(
        max_new_tokens=max_new, do_sample=False, eos_token_id=eos, pad_token_id=0
    )
    with (
        # Whatever is left unset would come from the checkpoint, such as a repetition penalty.
        patch.object(network, "generation_config", greedy),
        hook_layers(find_blocks(network), change, stop_after=None, is_one_pass=False),
    ):
        sequences = network.generate(tokens, greedy, attention_mask=torch.ones_like(tokens))  # type: ignore[operator]
    new: list[int] = sequences[0, tokens.shape[1] :].tolist()
    return new
