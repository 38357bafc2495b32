"""All that we know about particular architectures."""

from typing import TYPE_CHECKING, Any, Literal

from torch import nn
from transformers import PreTrainedConfig

from farm.errors import FarmError

if TYPE_CHECKING:
    # It takes seconds to import, and the driver has no use for it.
    from transformers import PreTrainedModel

Windows = Literal["none", "every-layer", "by-layer-type"]

# Architectures that honour a tree mask and position ids, and which of their layers apply
# `sliding_window`. Config keys alone mislead: Llama, for one, ignores that key. Every entry is
# tested against one prompt at a time; whatever is not listed runs in padded batches.
TREE_ARCHITECTURES: dict[str, Windows] = {
    "gemma": "none",
    "gemma2": "by-layer-type",
    "gemma3_text": "by-layer-type",
    "gpt2": "none",
    "gpt_neox": "none",
    "llama": "none",
    "mistral": "every-layer",
    "mixtral": "every-layer",
    "olmo": "none",
    "olmo2": "none",
    "opt": "none",
    "phi3": "every-layer",
    "qwen2": "by-layer-type",
    "qwen3": "by-layer-type",
}

# A check against plain transformers passes no edge beyond this, as their memory is quadratic.
FURTHEST_EDGE = 10_000


def sliding_window(config: PreTrainedConfig) -> int | None:
    """Of an architecture that runs as trees: the window that any of its layers apply."""
    windows = TREE_ARCHITECTURES[config.model_type]
    applies = windows == "every-layer" or (
        windows == "by-layer-type" and "sliding_attention" in config.layer_types
    )
    return config.sliding_window if applies else None


def check_length(config: PreTrainedConfig, least: int) -> int:
    """A length past any sliding window, and any at which rotary frequencies change."""
    names = ["sliding_window", "window_size", "original_max_position_embeddings"]
    names += ["max_position_embeddings"] * remembers_length(config)
    edges = [getattr(config, name, None) or 0 for name in names]
    wanted = max([least, *(edge + 64 for edge in edges if edge < FURTHEST_EDGE)])
    return min(wanted, context_length(config) or wanted)


def context_length(config: PreTrainedConfig) -> int | None:
    limit = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    stretch = (_rope(config, "dynamic") or {}).get("factor", 1)
    return int(limit * stretch) if limit else None


def rope_regime(config: PreTrainedConfig, length: int) -> int:
    """Prompts may share a forward pass only if their regimes are equal.

    Scaled rotary embeddings pick their frequencies from the longest prompt in the pass.
    """
    if _rope(config, "dynamic"):
        return max(length, int(config.max_position_embeddings))
    if rope := _rope(config, "longrope"):
        return int(length > rope["original_max_position_embeddings"])
    return 0


def rope_depends_on_length(config: PreTrainedConfig) -> bool:
    return any(_rope(config.get_text_config(), kind) for kind in ("dynamic", "longrope"))


def remembers_length(config: PreTrainedConfig) -> bool:
    """Whether the frequencies of a long pass linger until a short pass resets them."""
    return _rope(config, "dynamic") is not None


def find_blocks(network: "PreTrainedModel") -> nn.ModuleList:
    return blocks_within(network.get_decoder(), network.config.get_text_config().num_hidden_layers)


def blocks_within(network: nn.Module, depth: int) -> nn.ModuleList:
    for module in network.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise FarmError(f"{type(network).__name__} has no list of {depth} blocks. Use another model.")


def check_blocks(config: PreTrainedConfig) -> int:
    """How many of the first blocks hold one of each kind, and one that follows another."""
    firsts = [
        each.index(kind) + 1
        for each in _by_layer(config).values()
        if isinstance(each[0], str)
        for kind in each
    ]
    return min(max([2, *firsts]), int(config.num_hidden_layers))


def keep_first_blocks(config: PreTrainedConfig, count: int) -> None:
    text = config.get_text_config()
    for name, values in _by_layer(text).items():
        setattr(text, name, values[:count])
    text.num_hidden_layers = count


def _by_layer(config: PreTrainedConfig) -> dict[str, list[Any]]:
    return {
        name: value
        for name, value in vars(config).items()
        if isinstance(value, list) and len(value) == config.num_hidden_layers and "layer" in name
    }


def _rope(config: PreTrainedConfig, kind: str) -> dict[str, Any] | None:
    """The rotary settings of that kind, whether given once or for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    candidates = [given, *(value for value in given.values() if isinstance(value, dict))]
    return next((rope for rope in candidates if rope.get("rope_type") == kind), None)
