"""Tiny random models of real architectures, and a tokenizer trained on the spot."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 320
WIDTH = 32
DEPTH = 3

SPECIAL = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
BARE = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
PLAIN = BARE | {"intermediate_size": 48, "max_position_embeddings": 512}
GROUPED = PLAIN | {"num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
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

# Like a reasoning model's, it drops the thoughts of all turns but the last.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
    "{{ (m.content if loop.last else m.content.split('</think>')[-1]) | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)

# By model type, and after the + what is special about the case.
CONFIGS = {
    "gpt2": BARE,
    "gpt_neox": PLAIN,
    "llama": GROUPED,
    "llama+stray-window": GROUPED | WINDOW,
    "llama+dynamic-rope": GROUPED | DYNAMIC,
    "mistral": GROUPED | {"sliding_window": None},
    "mistral+window": GROUPED | WINDOW,
    "mixtral+window": GROUPED | WINDOW | {"num_local_experts": 3},
    "qwen2": GROUPED,
    "qwen2+window": GROUPED | MIXED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "qwen3+window": GROUPED | MIXED | {"use_sliding_window": True},
    "gemma": GROUPED,
    "gemma2+window": GROUPED | MIXED | {"final_logit_softcapping": 2.0},
    "gemma3_text+window": GROUPED | MIXED,
    "olmo": GROUPED,
    "olmo2": GROUPED,
    "opt": BARE | {"ffn_dim": 48, "word_embed_proj_dim": WIDTH, "pad_token_id": 1},
    "phi3+window": PLAIN | WINDOW,
    "phi3+longrope": PLAIN | LONGROPE,
    # These take no tree mask, and run in padded batches.
    "bloom": BARE,
    "falcon+alibi": BARE | {"alibi": True},
    "gpt_neo+window": BARE | {"attention_types": [[["local"], DEPTH]], "window_size": 8},
    "mpt": BARE,
    "mamba": {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "state_size": 4},
}


def network(case="llama", *, seed=0, **changes):
    """Weights are large and norms uneven, so that a wrong mask or a stray norm shows."""
    config = AutoConfig.for_model(case.partition("+")[0], **SPECIAL | CONFIGS[case] | changes)
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.dim() == 1:
                parameter += 0.3 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=0.2)
    return built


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


def save(folder, built=None):
    (built or network()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
