"""Dequantises checkpoints as they load, and refuses those that would load wrongly.

Quantised kernels round activations too, some of them by what else is in the batch. On dequantised
weights a prompt has one vector, and a check is as strict as for any other model.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from farm.errors import FarmError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEQUANTISED_ON_LOADING = ("compressed-tensors", "fp8", "mxfp4", "mxfp8")
DEQUANTISED_AFTER_LOADING = "bitsandbytes"


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    listed = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))
    return next(filter(None, listed), {})


def _method(config: PreTrainedConfig) -> str | None:
    settings = _settings(config)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return DEQUANTISED_AFTER_LOADING
    return str(settings.get("quant_method", "an unnamed method")) if settings else None


def kept_quantisation(config: PreTrainedConfig) -> str | None:
    """Returns the checkpoint's quantisation method, if transformers cannot undo it."""
    method = _method(config)
    return None if method in (*DEQUANTISED_ON_LOADING, DEQUANTISED_AFTER_LOADING) else method


def is_dequantised(config: PreTrainedConfig) -> bool:
    return bool(_method(config)) and not kept_quantisation(config)


def check_quantisation(name: str, config: PreTrainedConfig) -> None:
    """Refuses a method that transformers does not know, or whose package is not installed."""
    if not (method := _method(config)):
        return
    # Imported here, as it takes seconds and few models need it.
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoHfQuantizer

    if method not in (*AUTO_QUANTIZATION_CONFIG_MAPPING, DEQUANTISED_AFTER_LOADING):
        # transformers would only warn, and take the rounded weights without their scales.
        raise FarmError(
            f"{name} is quantised with {method}, which transformers does not read. "
            "Use the unquantised model."
        )
    request_dequantising(config)
    try:
        quantiser = AutoHfQuantizer.from_config(dict(_settings(config)), pre_quantized=True)
        quantiser.validate_environment(device_map=None, weights_only=True)
    except ImportError as error:
        raise FarmError(
            f"{name} is quantised with {method} ({first_line(error)}). Install that on every "
            "node, or use the unquantised model."
        ) from error
    except Exception:  # Such as for want of a GPU, which the node that loads it may have.
        return


def request_dequantising(config: PreTrainedConfig) -> None:
    if _method(config) in DEQUANTISED_ON_LOADING:
        _settings(config).pop("run_compressed", None)  # An older name, which would prevail.
        _settings(config)["dequantize"] = True


def finish_dequantising(network: "PreTrainedModel", config: PreTrainedConfig) -> "PreTrainedModel":
    """Finishes, in place, the dequantising that a load with `config` has begun."""
    if not is_dequantised(config):
        return network
    if _method(config) == DEQUANTISED_AFTER_LOADING:
        network.dequantize()
        # Or else PEFT would look for bitsandbytes' layers.
        vars(network).update(is_loaded_in_4bit=False, is_loaded_in_8bit=False)
    # Under transformers 5.19, a fine-tune would be quantised again as it is saved.
    vars(network).pop("_weight_conversions", None)
    for module in network.modules():
        # Under transformers 5.19, compressed-tensors would go on rounding activations,
        # and a fine-tune would be saved with scales that it has no use for.
        if hasattr(module, "quantization_scheme"):
            vars(module).update(quantization_enabled=False)
            for name in module._parameters.keys() - {"weight", "bias"}:
                delattr(module, name)
    # transformers leaves some weights in the dtype that they were saved or unpacked in.
    exempt = network._keep_in_fp32_modules_strict or ()
    for name, weight in network.named_parameters():
        if weight.is_floating_point() and not any(part in name for part in exempt):
            weight.data = weight.data.to(network.config.dtype)
    return network


def unused_scale(network: "PreTrainedModel", unexpected: Iterable[str]) -> str | None:
    """Finds, among the tensors that a load left out, a scale of one of the network's matrices."""
    weights = {name for name, _ in network.named_parameters()}
    scales = (key for key in unexpected if key.rpartition("_scale")[0] in weights)
    return min(scales, default=None)
