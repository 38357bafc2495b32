"""Copies between the host and a device that make no thread wait, and the TF32 switch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Device = torch.device | Literal["balanced"]
"""`balanced` spreads a model's blocks over all the GPUs that the process sees."""
CPU = torch.device("cpu")


def to_device(array: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    """Copies an array to the device. From pageable memory, that would wait for all its work."""
    host = torch.tensor(array)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class HostCopy:
    """Tensors of one device, on their way to the host in their own dtypes."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._arrived = tensors, None
        if tensors[0].is_cuda:
            self._tensors = tuple(
                torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, True)
                for tensor in tensors
            )
            # A blocking event sleeps while it is waited for. The other kind spins on a core.
            self._arrived = torch.cuda.Event(blocking=True)
            self._arrived.record(torch.cuda.current_stream(tensors[0].device))

    def wait(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor.cpu() for tensor in self._tensors]


def allow_tf32(allowed: bool) -> None:
    """Lets float32 products on a GPU round their inputs to 10 bits, or forbids it."""
    # These setters keep torch's two sets of switches in step, and its compiler reads both.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Applies `allow_tf32` to a block of code, and then restores the process's own settings."""
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = matmul.fp32_precision, convolution.fp32_precision
    allow_tf32(allowed)
    try:
        yield
    finally:
        matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = (mode == "tf32" for mode in before)
