"""Llamas of a given shape with random weights, and a real tokenizer."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

SMOL = "HuggingFaceTB/SmolLM2-135M"
SHAPES = {"7b": (32, 4096, 11008), "13b": (40, 5120, 13824)}


def save_llama(folder: Path, layers: int, width: int, inner: int, *, weights: bool = True) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        max_position_embeddings=32768,
        num_attention_heads=max(1, width // 128),
    )
    if weights:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
    else:
        config.save_pretrained(folder)
        (folder / "model.safetensors").touch()
    return folder
