"""The dtype that a model runs in by default, and how far a dtype moves its vectors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from farm.models.model import Checkpoint, Dtype
from farm.models.sizes import parameter_count

Vectors = Float[np.ndarray, "layer prompt width"]
# Up to here float32 weights take under 9 GB, and 16 bits move results the most.
SMALL_PARAMETERS = 2.1e9


class Defaults(NamedTuple):
    to_run: Dtype
    to_fine_tune: Dtype


def default_dtypes(checkpoint: Checkpoint, backend: str, *, on_gpu: bool) -> Defaults:
    if not on_gpu:
        return Defaults("float32", "float32")
    if parameter_count(checkpoint) > SMALL_PARAMETERS:
        # A model that was trained in float16 loses much in bfloat16, but its gradients need it.
        return Defaults("float16" if checkpoint.is_float16 else "bfloat16", "bfloat16")
    # vLLM has no TF32, and runs adapters in 16 bits only.
    return Defaults("float32", "bfloat16") if backend == "vllm" else Defaults("tf32", "tf32")


def drift(exact: Vectors, rounded: Vectors) -> Float[np.ndarray, " layer"]:
    """Measures how far vectors move, as a share of their distance from the mean over prompts."""
    spread = np.linalg.norm(exact - exact.mean(axis=1, keepdims=True), axis=(1, 2))
    shares: np.ndarray = np.linalg.norm(rounded - exact, axis=(1, 2)) / spread.clip(1e-30)
    return shares
