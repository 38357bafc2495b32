"""Loads a model's weights for inference."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from farm.errors import FarmError, first_line
from farm.models.model import Model


def load_network(model: Model, device: torch.device) -> PreTrainedModel:
    source = model.checkpoint.source
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            revision=model.checkpoint.pinned_revision,
            dtype=getattr(torch, model.dtype),
            device_map=device,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # Each weight format and download step has its own error type.
        raise FarmError(f"{source}: its weights do not load ({first_line(error)}).") from error
    network: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        # transformers has filled these with random numbers.
        raise FarmError(f"{source} lacks the weights {missing[0]}. Name a whole language model.")
    if device.type == "cpu" and model.dtype == "float32" and torch.backends.mkldnn.is_available():
        for module in network.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear
    return network


class OneDnnLinear(nn.Linear):
    """The same float32 product through oneDNN, which torch's default leaves well behind."""

    def forward(self, inputs: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs.contiguous(), self.weight, self.bias, "none", [], ""
        )
        return outputs
