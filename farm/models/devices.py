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


def send(array: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    """Copies an array to the device. From pageable memory, that would wait for all its work."""
    host = torch.tensor(array)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class HostCopy:
    """Tensors of one device, on their way to the host in their own dtypes."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._arrived = tensors, None
        if tensors[0].is_cuda:
            self._tensors = tuple(
                torch.empty(each.shape, dtype=each.dtype, pin_memory=True).copy_(each, True)
                for each in tensors
            )
            # A blocking event sleeps while it is waited for. The other kind spins on a core.
            self._arrived = torch.cuda.Event(blocking=True)
            self._arrived.record(torch.cuda.current_stream(tensors[0].device))

    def wait(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [each.cpu() for each in self._tensors]


def allow_tf32(allowed: bool) -> None:
    """Lets float32 products on a GPU round their inputs to 10 bits, or forbids it."""
    # These setters keep torch's two sets of switches in step, and its compiler reads both.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """`allow_tf32` for a block of code, after which the process has its own settings back."""
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = matmul.fp32_precision, convolution.fp32_precision
    allow_tf32(allowed)
    try:
        yield
    finally:
        matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = (each == "tf32" for each in before)
