"""All that we know about particular architectures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from farm.errors import FarmError

if TYPE_CHECKING:
    # It takes seconds to import, and the driver has no use for it.
    from transformers import PreTrainedModel

Windows = Literal["none", "every-layer", "by-layer-type"]

# Architectures that honour a tree mask and position ids, and which of their layers apply
# `sliding_window`. Config keys alone mislead: Llama, for one, ignores that key. Every entry is
# tested against one prompt at a time; whatever is not listed runs in padded batches.
# Llama 4 is left out because it scales queries by their place in the row, not by position ids.
TREE_ARCHITECTURES: dict[str, Windows] = {
    "deepseek_v3": "none",
    "gemma": "none",
    "gemma2": "by-layer-type",
    "gemma3_text": "by-layer-type",
    "glm4": "none",
    "gpt2": "none",
    "gpt_neox": "none",
    "gpt_oss": "by-layer-type",
    "granite": "none",
    "llama": "none",
    "ministral3": "every-layer",
    "mistral": "every-layer",
    "mixtral": "every-layer",
    "olmo": "none",
    "olmo2": "none",
    "olmo3": "by-layer-type",
    "opt": "none",
    "phi3": "every-layer",
    "qwen2": "by-layer-type",
    "qwen3": "by-layer-type",
    "qwen3_moe": "every-layer",
    "qwen3_vl_text": "none",
    "smollm3": "by-layer-type",
}
# Vision wrappers that hand a text's mask and position ids to their language model as they are.
TREE_WRAPPERS = {"gemma3", "mistral3", "qwen3_vl"}

# Above 1, each of these settings leaves a layer with no single vector for a token.
STREAM_COUNT_KEYS = ("altup_num_inputs", "hc_count", "hc_mult", "n_layers_per_attn_res_block")
LOOP_COUNT_KEYS = ("H_cycles", "L_cycles", "loop_num_passes", "n_recurrent_loops")
# With these, the shapes or the roles of the first blocks depend on how many blocks follow.
DEPTH_DEPENDENT_KEYS = ("hidden_size_per_layer_input", "num_kv_shared_layers")

# A check against plain transformers passes no edge beyond this, as their memory is quadratic.
MAX_CHECK_LENGTH = 10_000


def auto_class(config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    """Returns the class that loads the model with its LM head, or None if it has no such head."""
    has_own_head = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if has_own_head or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    is_wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_wrapper else None


def unsupported_reason(config: PreTrainedConfig, trust_remote_code: bool) -> str | None:
    """Says why the model cannot be probed and what to do, if its configuration alone shows that."""
    # Encoders such as BERT can be loaded with a causal head, but each token would see later ones.
    if not auto_class(config, trust_remote_code) or type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return "model. Name a causal language model."
    text = config.get_text_config()
    if config.is_encoder_decoder:
        return "model with an encoder. Name a causal language model."
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return "model whose tokens see later ones. Name a causal language model."
    if any((getattr(text, name, None) or 0) > 1 for name in STREAM_COUNT_KEYS):
        return "model with several residual streams. Name a model that has one."
    if any((getattr(text, name, None) or 0) > 1 for name in LOOP_COUNT_KEYS):
        return "model that loops over its blocks. Name a model that runs each once."
    if not all(getattr(text, n, None) for n in ("num_hidden_layers", "hidden_size", "vocab_size")):
        return "model with no single stack of blocks. Name another language model."
    return None


def has_trees(config: PreTrainedConfig) -> bool:
    text = config.get_text_config()
    is_passed_on = text is config or config.model_type in TREE_WRAPPERS
    return is_passed_on and text.model_type in TREE_ARCHITECTURES


def sliding_window(config: PreTrainedConfig) -> int | None:
    """Returns the window that any layer applies, for an architecture that runs as trees."""
    windows = TREE_ARCHITECTURES[config.model_type]
    is_listed = windows == "by-layer-type" and "sliding_attention" in config.layer_types
    return config.sliding_window if is_listed or windows == "every-layer" else None


def length_to_check(config: PreTrainedConfig, minimum: int) -> int:
    """Returns a length past any sliding window, and any at which rotary frequencies change."""
    names = ["sliding_window", "window_size", "original_max_position_embeddings"]
    names += ["max_position_embeddings"] * has_dynamic_rope(config)
    edges = [getattr(config, name, None) or 0 for name in names]
    wanted = max([minimum, *(edge + 64 for edge in edges if edge < MAX_CHECK_LENGTH)])
    return min(wanted, context_length(config) or wanted)


def context_length(config: PreTrainedConfig) -> int | None:
    limit = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    stretch = (_rope(config, "dynamic") or {}).get("factor", 1)
    return int(limit * stretch) if limit else None


def rope_regime(config: PreTrainedConfig, length: int) -> int:
    """Returns a number that prompts must have in common to share a forward pass.

    Scaled rotary embeddings pick their frequencies from the longest prompt in the pass.
    """
    if _rope(config, "dynamic"):
        return max(length, int(config.max_position_embeddings))
    if rope := _rope(config, "longrope"):
        return int(length > rope["original_max_position_embeddings"])
    return 0


def rope_depends_on_length(config: PreTrainedConfig) -> bool:
    return any(_rope(config.get_text_config(), kind) for kind in ("dynamic", "longrope"))


def has_dynamic_rope(config: PreTrainedConfig) -> bool:
    """Tells whether the frequencies of a long pass linger until a short pass resets them."""
    return _rope(config, "dynamic") is not None


def language_model(network: "PreTrainedModel") -> nn.Module:
    """Returns the part of a network that holds the blocks that text runs through."""
    decoder: nn.Module = network.get_decoder()
    # ModernBERT's decoder gives that name to its LM head.
    return network if isinstance(decoder, nn.Linear) else decoder


def find_blocks(network: "PreTrainedModel") -> nn.ModuleList:
    depth = network.config.get_text_config().num_hidden_layers
    return find_block_list(language_model(network), depth)


def require_embeddings(network: "PreTrainedModel", prompt: str, tokens: Sequence[int]) -> None:
    """Refuses a token that was added to the tokenizer alone, on which a GPU would abort."""
    embeddings: Any = network.get_input_embeddings()
    if (last := max(tokens)) >= len(embeddings.weight):
        raise FarmError(
            f"{prompt}: the model has no embedding for its token {last}. Take that token out, or "
            "save the model or its adapter with resized embeddings."
        )


def is_image_block(block: nn.Module) -> bool:
    """Tells whether text skips the block, so that its layer is the same as the one before."""
    return type(block).__name__ == "MllamaCrossAttentionDecoderLayer"


def find_block_list(network: nn.Module, depth: int) -> nn.ModuleList:
    for module in network.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise FarmError(f"{type(network).__name__} has no list of {depth} blocks. Use another model.")


def blocks_to_check(config: PreTrainedConfig) -> int:
    """Counts the first blocks that hold one of each kind, and one that follows another."""
    if any(getattr(config, name, None) for name in DEPTH_DEPENDENT_KEYS):
        return int(config.num_hidden_layers)
    settings = _per_layer_settings(config).items()
    kind_lists = [v for name, v in settings if isinstance(v[0], str) or name == "no_rope_layers"]
    firsts = [kinds.index(kind) + 1 for kinds in kind_lists for kind in kinds]
    return min(max([2, *firsts]), int(config.num_hidden_layers))


def keep_first_blocks(config: PreTrainedConfig, count: int) -> None:
    text = config.get_text_config()
    for name, values in _per_layer_settings(text).items():
        setattr(text, name, values[:count])
    text.num_hidden_layers = count


def _per_layer_settings(config: PreTrainedConfig) -> dict[str, list[Any]]:
    lists = {k: v for k, v in vars(config).items() if "layer" in k and isinstance(v, list)}
    return {k: v for k, v in lists.items() if len(v) == config.num_hidden_layers}


def _rope(config: PreTrainedConfig, kind: str) -> dict[str, Any] | None:
    """Returns the RoPE settings of that kind, whether given once or for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    candidates = [settings, *(value for value in settings.values() if isinstance(value, dict))]
    return next((rope for rope in candidates if rope.get("rope_type") == kind), None)
