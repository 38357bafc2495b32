"""Tiny random models of real architectures, and a tokenizer trained on the spot."""

from copy import deepcopy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

VOCABULARY = 320
WIDTH = 32
DEPTH = 3

TOKEN_SETTINGS = {
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
BASE_SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
WITH_MLP = BASE_SHAPE | {"intermediate_size": 48, "max_position_embeddings": 512}
GROUPED = WITH_MLP | {"num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"sliding_window": 8}
MIXED_WINDOWS = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]
}
LONGROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}
DYNAMIC = {
    "max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 32.0},
}

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
SCALED_QUERIES = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 32.0,
        "original_max_position_embeddings": 16,
        "llama_4_scaling_beta": 0.5,
    }
}
CHUNKED = {
    "attention_chunk_size": 8,
    "floor_scale": 4,
    "no_rope_layers": [1, 0, 1],
    "intermediate_size_mlp": 48,
}
PER_LAYER_INPUTS = {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
    "global_head_dim": 16,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
}

# What surrounds a language model. Each tower has as many blocks as it, and so could pass for it.
TOWER = BASE_SHAPE | {"intermediate_size": 48, "image_size": 16, "patch_size": 4}
WRAPPERS = {
    "gemma3": {"vision_config": TOWER, "mm_tokens_per_image": 4, "image_token_index": 1},
    "mistral3": {"vision_config": TOWER | {"head_dim": 8}},
    "qwen3_vl": {
        "vision_config": TOWER | {"out_hidden_size": WIDTH, "deepstack_visual_indexes": [1]}
    },
    "mllama": {"vision_config": TOWER | {"num_global_layers": 1, "vision_output_dim": 6 * WIDTH}},
}

# Like a reasoning model's, it drops the thoughts of all turns but the last.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{{ (m.content if loop.last else m.content.split('</think>')[-1]) | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)

# By model type, and after the + what is special about the case. A wrapper's are for its text.
TREE_CONFIGS = {
    "gpt2": BASE_SHAPE,
    "gpt_neox": WITH_MLP,
    "llama": GROUPED,
    "llama+stray-window": GROUPED | WINDOW,
    "llama+dynamic-rope": GROUPED | DYNAMIC,
    "mistral": GROUPED | {"sliding_window": None},
    "mistral+window": GROUPED | WINDOW,
    "mixtral+window": GROUPED | WINDOW | {"num_local_experts": 3},
    "qwen2": GROUPED,
    "qwen2+window": GROUPED | MIXED_WINDOWS | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "qwen3+window": GROUPED | MIXED_WINDOWS | {"use_sliding_window": True},
    "gemma": GROUPED,
    "gemma2+window": GROUPED | MIXED_WINDOWS | {"final_logit_softcapping": 2.0},
    "gemma3_text+window": GROUPED | MIXED_WINDOWS,
    "olmo": GROUPED,
    "olmo2": GROUPED,
    "opt": BASE_SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": WIDTH, "pad_token_id": 1},
    "phi3+window": WITH_MLP | WINDOW,
    "phi3+longrope": WITH_MLP | LONGROPE,
    "qwen3_moe": GROUPED | EXPERTS | {"moe_intermediate_size": 16},
    "qwen3_moe+window": GROUPED
    | EXPERTS
    | WINDOW
    | {"moe_intermediate_size": 16, "use_sliding_window": True},
    "gpt_oss+window": GROUPED | EXPERTS | MIXED_WINDOWS,
    "olmo3+window": GROUPED | MIXED_WINDOWS,
    "glm4": GROUPED,
    "smollm3+nope": GROUPED | {"no_rope_layers": [1, 0, 1]},
    "smollm3+window": GROUPED
    | MIXED_WINDOWS
    | {"no_rope_layers": [0, 1, 1], "use_sliding_window": True},
    "deepseek_v3": WITH_MLP | LATENT,
    "granite": GROUPED
    | {"attention_multiplier": 0.5, "residual_multiplier": 0.7, "logits_scaling": 3.0},
    "ministral3": GROUPED | SCALED_QUERIES,
    "gemma3+window": GROUPED | MIXED_WINDOWS,
    "mistral3+window": GROUPED | WINDOW,
    "qwen3_vl": GROUPED,
}
# The others take no tree mask, and run in padded batches.
CONFIGS = TREE_CONFIGS | {
    "llama4_text+chunks": GROUPED | EXPERTS | CHUNKED,
    "gemma4_text+per-layer-inputs": GROUPED | WINDOW | PER_LAYER_INPUTS,
    "mllama": WITH_MLP | {"num_key_value_heads": 2, "cross_attention_layers": [1]},
    "bloom": BASE_SHAPE,
    "falcon+alibi": BASE_SHAPE | {"alibi": True},
    "gpt_neo+window": BASE_SHAPE | {"attention_types": [[["local"], DEPTH]], "window_size": 8},
    "mpt": BASE_SHAPE,
    "mamba": {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "state_size": 4},
}


def config(case, **changes):
    kind, text = case.partition("+")[0], TOKEN_SETTINGS | CONFIGS[case] | changes
    keys = WRAPPERS[kind] | {"text_config": text} if kind in WRAPPERS else text
    return AutoConfig.for_model(kind, **deepcopy(keys))


def network(case="llama", *, seed=0, **changes):
    is_wrapper = case.partition("+")[0] in WRAPPERS
    auto = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    return randomised(auto, config(case, **changes), seed)


def randomised(auto, config, seed=0):
    """Weights are large and norms uneven, so that a wrong mask or a stray norm shows."""
    torch.manual_seed(seed)
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=0.2)
    return model


@cache
def tokenizer():
    """Byte-level BPE with a first token. "correct" is one token and "incorrect" two."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    text = 'The statement "Answer is a city in South Africa, South Korea or Europe." is correct.'
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([text, "Answer"], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "<s>", "chat_template": CHAT_TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=core, **special)


def save(folder, model=None):
    (model or network()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
