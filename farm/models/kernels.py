"""Keeps transformers from fetching kernels from the Hub, which on a GPU it does by default."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig

from farm.models.quantisation import ask_to_dequantise

SWITCH = "USE_HUB_KERNELS"


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """For a load or a pass, as some layers fetch theirs on first use whatever a load was told."""
    before = os.environ.get(SWITCH, "YES")
    os.environ[SWITCH] = "NO"
    try:
        yield
    finally:
        os.environ[SWITCH] = before


def ask_for_no_kernel(config: PreTrainedConfig) -> None:
    """A configuration can name an attention kernel, or a quantisation that needs one."""
    if config._attn_implementation != "eager":
        config._attn_implementation = None
    ask_to_dequantise(config)
