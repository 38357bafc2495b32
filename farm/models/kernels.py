"""Keeps transformers from fetching kernels from the Hub, which on a GPU it does by default."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig

from farm.models.quantisation import request_dequantising

SWITCH = "USE_HUB_KERNELS"


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Forbids Hub kernels. Passes need it as loads do, as some layers fetch on first use anyway."""
    before = os.environ.get(SWITCH, "YES")
    os.environ[SWITCH] = "NO"
    try:
        yield
    finally:
        os.environ[SWITCH] = before


def drop_config_kernels(config: PreTrainedConfig) -> None:
    """Removes a configuration's attention kernel, and undoes a quantisation that needs a kernel."""
    if config._attn_implementation != "eager":
        # Under transformers 5.19 the default, SDPA, would leave out a soft cap on attention.
        has_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        config._attn_implementation = "eager" if has_cap else None
    request_dequantising(config)
