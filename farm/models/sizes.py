"""The memory that a model takes, from its configuration alone."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM

from farm.models.checkpoints import read_config
from farm.models.model import Checkpoint, Model

BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
# The most vectors of the model's width that a token has alive at once, in attention or the MLP.
WIDTHS_PER_TOKEN = 24
# CUDA's own, and a batch's logits and reads.
FIXED_BYTES = 2 * 10**9


@cache
def parameter_count(checkpoint: Checkpoint) -> int:
    config, trust = read_config(checkpoint), checkpoint.trust_remote_code
    with torch.device("meta"):
        return int(
            AutoModelForCausalLM.from_config(config, trust_remote_code=trust).num_parameters()
        )


def working_bytes(model: Model) -> int:
    """A reasoned guess at what a batch needs beside the weights."""
    values = BATCH_TOKENS["cuda"] * WIDTHS_PER_TOKEN * model.checkpoint.width
    return FIXED_BYTES + values * int(getattr(torch, model.weights_dtype).itemsize)
