"""A tiny random model of any architecture, made by shrinking its default configuration."""

from dataclasses import fields

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests import tiny

KINDS = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
DEPTH = 4
# Plain transformers does not run these on text alone.
NEED_MORE_THAN_TEXT = """
    blip blip-2 gemma4_unified_assistant idefics instructblip instructblipvideo kosmos-2
"""
# Vision towers have one block, unless other settings name more.
TOWERS = {"molmo2": 25, "molmo3": 25}
# A default that is not shrunk below can stand for many gigabytes.
MAX_PARAMETERS = 40_000_000
# Widths and heads, tried in turn. Some architectures divide a head in ways that need a wide one.
SHAPES = ((32, 4), (256, 2), (128, 2))
# Any other setting that is None by default is worked out from the rest.
REQUIRED_KEYS = """
    head_dim num_key_value_heads n_routed_experts n_shared_experts num_experts_per_tok n_group
    topk_group
"""


def small_values(width, heads, depth):
    head = width // heads
    by_value = [
        (tiny.VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
        (tiny.VOCABULARY, "decoder_vocab_size output_vocab_size"),
        (width, "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim lru_width"),
        (width, "out_hidden_size text_hidden_size projection_dim projector_hidden_size"),
        (width, "embedding_size embedding_dim attention_hidden_size vision_hidden_size"),
        (width, "encoder_hidden_size mm_embed_dim output_proj_dims output_channels"),
        (2 * width, "mamba_d_ssm"),
        (depth, "num_hidden_layers n_layer n_layers num_layers depth decoder_layers"),
        (depth, "encoder_layers num_blocks"),
        (heads, "num_attention_heads n_head n_heads num_heads attention_heads kv_n_heads"),
        (heads, "num_key_value_heads decoder_attention_heads encoder_attention_heads"),
        (heads, "swa_num_attention_heads swa_num_key_value_heads num_sliding_attention_heads"),
        (heads, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
        (2 * heads, "mamba_n_heads mamba_num_heads"),
        (head, "head_dim d_head d_kv dim_head kv_channels swa_head_dim rotary_dim v_head_dim"),
        (head, "qk_rope_head_dim qk_nope_head_dim mamba_head_dim mamba_d_head linear_head_dim"),
        (head, "linear_key_head_dim linear_value_head_dim"),
        (2 * head, "index_head_dim qk_head_dim"),
        (64, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff"),
        (64, "intermediate_size_mlp dense_intermediate_size mlp_dim d_inner dim_ff"),
        (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size share_expert_dim"),
        (16, "q_lora_rank kv_lora_rank mamba_d_state ssm_state_size state_size mamba_chunk_size"),
        (16, "chunk_size hidden_size_per_layer_input"),
        (8, "sliding_window sliding_window_size attention_chunk_size attention_window_size"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
        (2, "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts index_n_heads"),
        (2, "attn_layer_period expert_layer_period"),
        (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset"),
        (1, "pad_token_id bos_token_id eos_token_id num_global_layers num_res_blocks"),
        (1, "n_shared_experts"),
        (32, "base_channels"),
    ]
    return {name: value for value, names in by_value for name in names.split()}


# What the shrinking does not get right, by the model type of a configuration or of a part of one.
OVERRIDES = {
    "gpt_neo": {"attention_types": [[["global", "local"], DEPTH // 2]], "window_size": 8},
    "zaya": {"num_experts_per_tok": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "step3p5": {"sliding_window": 8},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 0}},
    "hunyuan_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1] * 4}
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "mamba2": {"num_heads": 8},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 64},
    },
    "wavtokenizer_encoder": {
        "hidden_size": 32,
        "codebook_dim": 32,
        "num_filters": 4,
        "codebook_size": 8,
    },
    "apertus1p5_vision_tokenizer": {"codebook_size": 8},
    "apertus1p5": {"image_token_offset": 304, "audio_token_offset": 312},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
    },
    "muse_spark_audio": {"patch_sizes": [4], "hidden_sizes": [32], "depths": [1]},
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 224},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
}


def shrunk(default, width, heads, depth=DEPTH):
    """The arguments for a small configuration of the same class."""
    values, keys = small_values(width, heads, depth), {}
    for field in fields(default):
        value = vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            is_text = value is default.get_text_config() or value.get_text_config() is not value
            inner = shrunk(
                value, width, heads, depth if is_text else TOWERS.get(default.model_type, 1)
            )
            keys[field.name] = inner | {"model_type": value.model_type}
        elif field.name in values and (
            isinstance(field.default, int) or field.name in REQUIRED_KEYS.split()
        ):
            keys[field.name] = values[field.name]
    return keys | OVERRIDES.get(default.model_type, {})


def build(kind):
    """A model that plain transformers runs on text. Raises the first failure if no shape does."""
    # A checkpoint of a wrapper holds all of it, even where only its language model is loaded.
    is_wrapper = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto, failures = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM, []
    for shape in SHAPES:
        try:
            config = CONFIG_MAPPING[kind](**shrunk(CONFIG_MAPPING[kind](), *shape))
            with torch.device("meta"):
                empty = auto.from_config(config)
            size = sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))
            assert size <= MAX_PARAMETERS, f"It still has {size:,} parameters."
            if kind in NEED_MORE_THAN_TEXT.split():
                return tiny.randomised(auto, config)
            return _runnable(auto, config)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _runnable(auto, config):
    built = tiny.randomised(auto, config)
    with torch.no_grad():
        logits = built(input_ids=torch.arange(2, 42)[None], use_cache=False).logits
    assert logits.isfinite().all(), "Its logits are not finite."
    return built
