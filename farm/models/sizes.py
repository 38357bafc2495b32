"""The memory that a model takes, from its configuration alone."""

from functools import cache

import psutil
import torch

from farm.errors import FarmError, first_line
from farm.models.architectures import auto_class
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
    try:
        with torch.device("meta"):
            empty = auto_class(config, trust).from_config(config, trust_remote_code=trust)
    except Exception as error:  # Such as a package that only this architecture needs.
        raise FarmError(
            f"{checkpoint.source}: transformers cannot build it ({first_line(error)}). "
            "Mend that, or use another model."
        ) from error
    return int(empty.num_parameters())


def has_room_for_float32(checkpoint: Checkpoint, gpus: int) -> bool:
    """Tells whether the model takes under half of what is free on those GPUs, or on the host."""
    free = sum(torch.cuda.mem_get_info(n)[0] for n in range(gpus))
    available = free if gpus else psutil.virtual_memory().available
    return 4 * parameter_count(checkpoint) < available / 2


def working_bytes(model: Model) -> int:
    """Estimates the memory that a batch needs beside the weights."""
    values = BATCH_TOKENS["cuda"] * WIDTHS_PER_TOKEN * model.checkpoint.width
    return FIXED_BYTES + values * int(getattr(torch, model.weights_dtype).itemsize)
