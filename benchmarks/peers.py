"""One peer, in an environment of its own: texts in, every layer's last token out, in memory.

python peers.py PEER JOB.json. It imports nothing of the farm.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_TOKENS = 16384 if DEVICE == "cuda" else 2048

Tokens = Sequence[list[int]]
Peer = Callable[[Tokens], Any]
Step = Callable[[torch.Tensor, Any], Any]


def in_sorted_batches(step: Step) -> Peer:
    """Batches by length. `step` takes right-padded tokens, which need no mask, and row ends."""

    def steps(rows: Tokens) -> Iterator[torch.Tensor]:
        while rows:
            count = max(1, BATCH_TOKENS // len(rows[0]))
            batch, rows = [torch.tensor(row) for row in rows[:count]], rows[count:]
            lengths = torch.tensor(list(map(len, batch)), device=DEVICE)
            tokens = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(DEVICE)
            last = torch.arange(len(batch), device=DEVICE), lengths - 1
            yield torch.stack(list(step(tokens, last))).float().cpu()

    @torch.no_grad()
    def run(rows: Tokens) -> Any:
        order = np.argsort([-len(row) for row in rows])
        return torch.cat(list(steps([rows[n] for n in order])), dim=1)[:, order.argsort()].numpy()

    return run


def transformers(name: str, dtype: str) -> Peer:
    network = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=DEVICE).base_model

    def step(tokens: torch.Tensor, last: Any) -> Any:
        states = network(tokens, output_hidden_states=True, use_cache=False).hidden_states
        return [state[last] for state in states[1:]]

    return in_sorted_batches(step)


def nnsight(name: str, dtype: str) -> Peer:
    import nnsight as library

    network = library.TransformersModel(name, dtype=dtype, device_map=DEVICE, dispatch=True)

    def step(tokens: torch.Tensor, last: Any) -> Any:
        taken = []
        with network.trace({"input_ids": tokens}, use_cache=False) as tracer:
            for block in network.model.layers:
                output = block.output
                taken.append((output[0] if isinstance(output, tuple) else output)[last])
            tracer.stop()
        return taken

    return in_sorted_batches(step)


def transformer_lens(name: str, dtype: str) -> Peer:
    from transformer_lens.model_bridge import TransformerBridge

    network = TransformerBridge.boot_transformers(name, device=DEVICE, dtype=getattr(torch, dtype))
    hooks = [f"blocks.{n}.hook_out" for n in range(network.cfg.n_layers)]

    def step(tokens: torch.Tensor, last: Any) -> Any:
        _, cache = network.run_with_cache(tokens, names_filter=hooks, stop_at_layer=len(hooks))
        return [cache[hook][last] for hook in hooks]

    return in_sorted_batches(step)


def vllm(name: str, dtype: str) -> Peer:
    """Runs vLLM with prefix caching in the smallest blocks that it takes, and captures nothing."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0"
    )
    options: dict[str, Any] = {}
    if DEVICE == "cpu":
        os.environ.update(VLLM_USE_V2_MODEL_RUNNER="0", VLLM_CPU_OMP_THREADS_BIND="nobind")
        options = {"kv_cache_memory_bytes": 2**31, "gpu_memory_utilization": 0.2, "block_size": 32}
        options["enforce_eager"] = True
    import vllm as library

    engine = library.LLM(
        name, dtype=dtype, max_model_len=8192, enable_prefix_caching=True, **options
    )
    sampling = library.SamplingParams(max_tokens=1, temperature=0, detokenize=False)

    def run(rows: Tokens) -> Any:
        engine.reset_prefix_cache()
        engine.generate(
            [{"prompt_token_ids": row} for row in sorted(rows)], sampling, use_tqdm=False
        )
        return np.empty(0)

    return run


def main() -> None:
    name, path = sys.argv[1], Path(sys.argv[2])
    job = json.loads(path.read_bytes())
    if job["device"] != DEVICE:
        sys.exit(f"The farm ran on {job['device']}, but this environment's torch has {DEVICE}.")
    peer = globals()[name](job["model"], job["dtype"])
    torch.set_num_threads(job["threads"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    peer(tokenizer([text[:500] for text in job["texts"][:4]])["input_ids"])
    seconds = []
    for _ in range(job["repeats"]):
        start = time.perf_counter()
        vectors = peer(tokenizer(job["texts"])["input_ids"])
        seconds.append(time.perf_counter() - start)
    release = version(packages_distributions()[name][0])
    np.savez(path.with_name(name), seconds=seconds, vectors=vectors, version=release)


if __name__ == "__main__":
    main()
