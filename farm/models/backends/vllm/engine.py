"""Drives an engine: each pass is a request for one token, and hooks in its workers do the rest."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from jaxtyping import Float
from safetensors import safe_open

from farm.errors import FarmError
from farm.models.architectures import rope_depends_on_length
from farm.models.backends.vllm import install
from farm.models.backends.vllm.failures import explaining_failure
from farm.models.backends.vllm.install import REMEDY
from farm.models.backends.vllm.worker import RankOutputs
from farm.models.checkpoints import read_config
from farm.models.fingerprints import ADAPTER
from farm.models.model import Model, Tuning
from farm.models.passes import Backend, Outputs, Pass, not_finite_error
from farm.models.trie import in_prefix_order
from farm.util.hashing import digest

ENVIRONMENT = {
    # The runner that the hooks know, on a GPU as on a CPU.
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # A prompt that fills the context still asks for one token, which is never run.
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "TRITON_F32_DEFAULT": "ieee",
    "VLLM_NO_USAGE_STATS": "1",
    # A replica lives on one node.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
MIN_CONTEXT = 2048
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmBackend(Backend):
    def __init__(self, model: Model, *, gpus: int, longest: int) -> None:
        """Starts an engine for prompts that are expected to have at most `longest` tokens."""
        install.check_install(model.label, gpus)
        os.environ.update(ENVIRONMENT)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        checkpoint, room = model.checkpoint, max(MIN_CONTEXT, 2 * longest)
        self._context = min(room, checkpoint.context or room)
        options: dict[str, Any] = {"gpu_memory_utilization": 0.85}
        if install.is_cpu_build():
            value_bytes = getattr(torch, model.weights_dtype).itemsize
            per_token = 2 * checkpoint.layers * checkpoint.width * value_bytes
            options = {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2 * room * per_token}
        folder = None
        if model.adapter:
            folder, lora = _adapter_options(model, model.adapter)
            options |= lora
        if rope_depends_on_length(read_config(checkpoint)):
            raise FarmError(f"vLLM scales the positions of {model.label} in its own way. {REMEDY}")
        with explaining_failure(model.label) as logging_config:
            install.interpret_triton_on_cpu()
            import vllm
            from vllm.config import LoggingConfig
            from vllm.lora.request import LoRARequest

            self._engine = vllm.LLM(
                model.weights.source,
                revision=model.weights.pinned_revision,
                dtype=model.weights_dtype,
                trust_remote_code=checkpoint.trust_remote_code,
                skip_tokenizer_init=True,
                # A wrapper's image and audio towers are neither loaded nor profiled.
                language_model_only=True,
                tensor_parallel_size=max(1, gpus),
                distributed_executor_backend="mp" if gpus > 1 else "uni",
                max_model_len=self._context + 1,
                # Compiled code and CUDA graphs pass over Python hooks.
                enforce_eager=True,
                async_scheduling=False,
                enable_prefix_caching=True,
                hf_overrides={"head_dtype": "float32"},
                worker_extension_cls="farm.models.backends.vllm.worker.Extension",
                logging_config=LoggingConfig(pylogging_config_file=logging_config),
                **options,
            )
        self._adapter = LoRARequest("adapter", 1, folder) if folder else None
        self._sampling = vllm.SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        self._shape = checkpoint.layers, checkpoint.width
        self._blocks = checkpoint.layers

    @contextmanager
    def first_blocks(self, blocks: int) -> Iterator[None]:
        """Scores answers as if the model had only so many blocks, as a check's reference has."""
        self._blocks = blocks
        try:
            yield
        finally:
            self._blocks = self._shape[0]

    def vectors_by_rank(self, passes: Sequence[Pass]) -> Float[np.ndarray, "rank layer read width"]:
        """Returns the passes' reads at every layer, as each tensor-parallel rank sees them."""
        outputs = self._run_requests(passes, range(self._shape[0] + 1), every_rank=True)
        return np.stack([vectors for vectors, _ in outputs])

    def launch(
        self, prepared: Sequence[Pass], layers: Sequence[int], *, compiled: bool = False
    ) -> Callable[[], Outputs]:
        passes = in_prefix_order(prepared)
        vectors, log_probs = self._run_requests(passes, layers)[0]
        owners = [p for p in passes for _ in range(p.vector_count)]
        owners += (p for p in passes for _ in p.answers)
        finite = np.concatenate([np.isfinite(vectors).all(axis=(0, 2)), np.isfinite(log_probs)])
        if not finite.all():
            raise not_finite_error(owners[int(finite.argmin())])
        return lambda: Outputs(passes, [torch.from_numpy(vectors)], log_probs)

    def _run_requests(
        self, passes: Sequence[Pass], layers: Sequence[int], *, every_rank: bool = False
    ) -> list[RankOutputs]:
        engine = self._engine.llm_engine
        if len((longest := max(passes, key=lambda p: len(p.tokens))).tokens) > self._context:
            raise FarmError(
                f"{longest.name}: it has more than the {self._context:,} tokens that vLLM expects. "
                f"{REMEDY}"
            )
        # Cached tokens never reach a hook. From an empty cache, some pass here computes each.
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache.")
        hook_args = passes, list(layers), *self._shape, self._blocks
        self._engine.collective_rpc("farm_begin", args=hook_args)
        for number, forward_pass in enumerate(passes):
            # Passes share cached tokens only if they have the same edit of the same tokens.
            salt = digest(forward_pass.edit and forward_pass.edit.key, forward_pass.edited)
            prompt = {"prompt_token_ids": list(forward_pass.tokens), "cache_salt": salt}
            engine.add_request(str(number), prompt, self._sampling, lora_request=self._adapter)
        while engine.has_unfinished_requests():
            engine.step()
        return list(filter(None, self._engine.collective_rpc("farm_end", args=(every_rank,))))


def _adapter_options(model: Model, tuning: Tuning) -> tuple[str, dict[str, Any]]:
    folder = tuning.source
    if not Path(folder).is_absolute():
        folder = snapshot_download(folder, revision=tuning.commit, allow_patterns="adapter_*")
    if model.weights_dtype == "float32" and not install.is_cpu_build():
        raise FarmError(
            f"On a GPU, vLLM runs the adapter of {model.label} in 16 bits only. {REMEDY}"
        )
    if not (weights := Path(folder, "adapter_model.safetensors")).is_file():
        raise FarmError(f"{tuning.source} has no {weights.name}. {REMEDY}")
    with safe_open(weights, "np") as file:
        targets = {name.partition(".lora_")[0].rpartition(".")[2] for name in list(file.keys())}
    # Answers are scored on rows of our own choosing, which vLLM's adapted head does not expect.
    if any("embed" in name or name in ("lm_head", "weight", "bias") for name in targets):
        raise FarmError(f"{tuning.source} changes more than the blocks' matrices. {REMEDY}")
    rank = json.loads(Path(folder, ADAPTER).read_bytes())["r"]
    max_rank = next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)
    options = {"enable_lora": True, "max_lora_rank": max_rank}
    return folder, options | {"lora_target_modules": sorted(targets)}
