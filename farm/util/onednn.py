"""float32 products through oneDNN, which on some CPUs is far faster than torch's default."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

Inputs = Float[Tensor, "... inputs"]
Outputs = Float[Tensor, "... outputs"]

IS_AVAILABLE = torch.backends.mkldnn.is_available()


def use_onednn(network: nn.Module) -> None:
    if IS_AVAILABLE:
        for module in network.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear


def product(
    left: Float[Tensor, "batch row inner"], right: Float[Tensor, "batch inner column"]
) -> Float[Tensor, "batch row column"]:
    """Multiplies matrices on any device. oneDNN reads `right` in place, transposed or not."""
    if left.is_cpu and left.dtype == torch.float32 and len(left) == 1 and IS_AVAILABLE:
        return linear(left, right[0].T)
    return left @ right


def linear(inputs: Inputs, weight: Tensor, bias: Tensor | None = None) -> Outputs:
    kernel = torch.ops.mkldnn._linear_pointwise
    outputs: Tensor = kernel(inputs.contiguous(), weight, bias, "none", [], "")
    return outputs


def first_layer(inputs: Float[Tensor, "row inputs"], weight: Tensor) -> Outputs:
    """Applies a weight that may be trained to inputs that need no gradient, on any device."""
    outputs: Tensor = _FirstLayer.apply(inputs, weight)  # type: ignore[no-untyped-call]
    return outputs


class _FirstLayer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Inputs, weight: Tensor) -> Outputs:
        context.inputs = inputs
        return product(inputs[None], weight.T[None])[0]

    @staticmethod
    def backward(context: Any, *gradients: Outputs) -> tuple[None, Tensor]:
        return None, product(gradients[0].T[None], context.inputs[None])[0]


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Inputs) -> Outputs:
        if not torch.is_grad_enabled():
            return linear(inputs, self.weight, self.bias)
        if self.weight.requires_grad:
            return super().forward(inputs)
        outputs: Tensor = _FrozenLinear.apply(inputs, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return outputs


class _FrozenLinear(torch.autograd.Function):
    """Runs a layer under an adapter, which passes gradients on and has none of its own."""

    @staticmethod
    def forward(context: Any, inputs: Inputs, weight: Tensor, bias: Tensor | None) -> Outputs:
        context.weight = weight
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Outputs) -> tuple[Inputs, None, None]:
        return linear(gradients[0], context.weight.T), None, None
