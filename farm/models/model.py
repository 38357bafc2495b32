"""What identifies a model, and so the numbers that come out of it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from farm.util.hashing import digest

Dtype = Literal["float32", "tf32", "bfloat16", "float16"]
"""`tf32` is float32 in which a GPU rounds the inputs of the blocks' matrix products."""

# Families whose blocks, in vLLM, may leave the sum over tensor-parallel ranks to the next block.
SPLIT_ACROSS_RANKS = r"deepseek_v32|dots3|glm5|glm_moe_dsa|hy_v4|inkling|kimi_k3|minimax_m3"


@dataclass(frozen=True)
class Checkpoint:
    """A fixed set of weights."""

    source: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None
    commit: str
    """The Hub commit, or a hash of the folder's weights and configuration."""
    is_folder: bool
    model_type: str
    vocab_size: int
    layers: int
    width: int
    context: int | None
    """The most tokens that the model takes, if it has a limit."""
    check_blocks: int
    """How many of its first blocks a parity check runs, so as to cover one of each kind."""
    check_tokens: int
    """The most tokens of a prompt that a check reads, which is past its window and RoPE limits."""
    is_float16: bool
    """Whether its weights were saved in float16."""
    has_trees: bool
    """Whether prefix trees are known to be exact for its architecture."""
    trust_remote_code: bool = False
    quantisation: str | None = None
    """Its method, if its weights stay quantised once they are loaded."""
    is_dequantised: bool = False

    @property
    def padding_remark(self) -> str:
        """Returns the note for a user if, under transformers, it gets no prefix trees."""
        if self.has_trees:
            return ""
        return f"It runs in padded batches, as {self.model_type} gets no prefix trees."

    @property
    def pinned_revision(self) -> str:
        """Returns the revision to ask the Hub for, so that a push mid-run changes nothing."""
        return "main" if self.is_folder else self.commit


@dataclass(frozen=True)
class Tuning:
    """Weights that are laid over a checkpoint's, or that take their place."""

    method: Literal["lora", "full"]
    source: str
    """A Hub id, or the absolute path of a folder."""
    commit: str
    is_on_embeddings: bool = False
    """Whether an adapter changes the input embeddings or the LM head, which may be one matrix."""
    is_always_merged: bool = False
    """Merge it in float32, as for probes of format 1, though that changes both of a tied pair."""
    has_tokenizer: bool = False
    """Whether it was saved with a tokenizer, which takes the place of the checkpoint's."""
    chat_template: str | None = None
    """A chat template that it was saved with in place of a whole tokenizer."""
    is_dequantised: bool = False

    @property
    def pinned_revision(self) -> str:
        return "main" if Path(self.source).is_absolute() else self.commit


def targets_embeddings(targets: str | Iterable[str] | None) -> bool:
    """Tells whether PEFT's `targets`, module names or a pattern, take in embeddings or the head."""
    paths = ["lm_head", "embed_out", "model.embed_tokens", "gpt_neox.embed_in", "transformer.wte"]
    paths += ["transformer.word_embeddings", "model.tok_embeddings", "backbone.embeddings"]
    paths += ["transformer.tokens_embed", "transformer.token_embeddings", "output_projection"]
    if isinstance(targets, str):
        return any(re.fullmatch(targets, path) for path in paths)
    names = {path.rpartition(".")[2] for path in paths}
    return any(target.rpartition(".")[2] in names for target in targets or ())


@dataclass(frozen=True)
class Schedule:
    """All that a fine-tune depends on, apart from its model and its rows."""

    method: Literal["lora", "full"]
    steps: int
    lr: float
    batch: int
    rank: int
    alpha: int
    targets: Literal["published", "all-linear"] | tuple[str, ...]


@dataclass(frozen=True)
class Model:
    """A checkpoint and the way it is run."""

    label: str
    checkpoint: Checkpoint
    dtype: Dtype
    backend: str = "transformers"
    tuning: Tuning | None = None
    truncate: bool = False
    """Whether long prompts lose their start. Keys cover that through their tokens."""
    tuning_dtype: Dtype | None = None
    """What its fine-tunes are run in, if that is not `dtype`."""
    training_dtype: Dtype | None = None
    """What they are trained in, if that is not what they are run in."""

    @property
    def weights(self) -> Checkpoint | Tuning:
        """Returns the source of the whole model's weights, apart from any adapter."""
        return self.tuning if self.tuning and self.tuning.method == "full" else self.checkpoint

    @property
    def adapter(self) -> Tuning | None:
        return self.tuning if self.tuning and self.tuning.method == "lora" else None

    @property
    def weights_dtype(self) -> str:
        return "float32" if self.dtype == "tf32" else self.dtype

    def without_adapter(self) -> Self:
        return replace(self, tuning=None) if self.adapter else self

    def for_tuning(self) -> Self:
        return replace(self, dtype=self.tuning_dtype or self.dtype)

    def in_training(self) -> Self:
        """Returns the model as it is loaded to be fine-tuned, which vLLM cannot do."""
        dtype = self.training_dtype or self.for_tuning().dtype
        return replace(self, dtype=dtype, backend="transformers")

    @property
    def load_key(self) -> str:
        """Returns a key shared by models that one load serves. A vLLM engine keeps its adapter."""
        if self.backend == "vllm":
            return self.key
        return digest(self.weights.commit, self.weights_dtype)

    @property
    def key(self) -> str:
        tuning = [self.tuning.commit] if self.tuning else []
        return digest(self.checkpoint.commit, self.dtype, self.backend, *tuning, *self._bugfix_tags)

    @property
    def _bugfix_tags(self) -> list[str]:
        """Lists tags that set its key apart from one under which 0.1.0 stored wrong vectors."""
        was_merged = self.dtype == "float32" and self.adapter and self.adapter.is_on_embeddings
        family, is_vllm = self.checkpoint.model_type, self.backend == "vllm"
        tags = {
            "unmerged": was_merged,
            "every block": family == "mllama",
            "soft cap": family in ("gemma2", "vaultgemma") and not is_vllm,
            "dequantised": self.weights.is_dequantised and not is_vllm,
            "ranks checked": is_vllm and re.match(SPLIT_ACROSS_RANKS, family),
        }
        return [name for name, applies in tags.items() if applies]
