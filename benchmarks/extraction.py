"""Each layer's last token: the farm, from texts to Parquet, against peers and the limit."""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.local import CORES, extract_all
from benchmarks.shapes import SHAPES, SMOL, save_llama
from benchmarks.texts import KINDS, ON_GPU
from benchmarks.timing import Options, Times, heading, row
from farm.models.architectures import find_blocks
from farm.models.checkpoints import find_checkpoint, read_config
from farm.models.model import Model
from farm.models.parity import HALF_PRECISION_TOLERANCE
from farm.models.reference import TOLERANCE, CheckPrompts
from farm.models.tokens import Tokenizer
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.replica import Replica
from farm.prompts import LAST, Prompt
from farm.requests import Extract
from farm.store.index import Index
from farm.store.shards import read_vectors
from farm.store.storage import Storage
from farm.util.onednn import linear

HERE = Path(__file__).parent
PEERS = {
    "transformers": "",
    "nnsight": ".venv-nnsight",
    "transformer_lens": ".venv-lens",
    "vllm": ".venv-vllm",
}


def main(kind: str, options: Options) -> None:
    prompts = KINDS[kind](options.data)
    for name in options.models or ["13b" if ON_GPU else SMOL]:
        compare(kind, name, prompts, options)


def compare(title: str, label: str, prompts: Sequence[Prompt], options: Options) -> None:
    with TemporaryDirectory() as scratch:
        name = str(save_llama(Path(scratch, "model"), *SHAPES[label])) if label in SHAPES else label
        model = Model(label, find_checkpoint(name), "bfloat16" if ON_GPU else "float32")
        tokens = sum(len(e.tokens) for e in Tokenizer(model.checkpoint).encode(prompts))
        ours, vectors, nodes, operations, rate = _time_the_farm(
            model, prompts, Path(scratch), options.repeats
        )
        gc.collect()
        torch.cuda.empty_cache()
        heading(
            f"{title}, {label}, {model.dtype}, {CORES} cores: "
            f"{len(prompts)} prompts, {tokens:,} tokens, {nodes:,} distinct prefixes",
            *("Way", "Seconds", "Times the farm's", "Largest relative gap"),
        )
        row("the farm", ours, 1, "")
        limit = operations / rate
        share = f"{limit / ours.median:.2f} ({limit / min(ours.seconds):.2f} of its fastest run)"
        row(f"the limit, at {rate / 1e9:,.0f} GFLOP/s", limit, share, "")
        job = {"model": name, "dtype": model.dtype, "threads": CORES}
        job |= {"texts": [prompt.text for prompt in prompts], "repeats": options.repeats}
        job |= {"device": "cuda" if ON_GPU else "cpu"}
        Path(scratch, "job.json").write_text(json.dumps(job))
        for peer, times, theirs in _time_peers(Path(scratch, "job.json"), options.peers):
            gap: float | str = "captures nothing"
            if theirs.size:
                # transformers puts its last layer through the final norm.
                alike = slice(-1 if peer.startswith("transformers ") else None)
                gaps = np.linalg.norm(theirs - vectors, axis=2) / np.linalg.norm(theirs, axis=2)
                gap = float(gaps[alike].max())
                if not gap <= (HALF_PRECISION_TOLERANCE if ON_GPU else TOLERANCE):
                    raise SystemExit(f"{peer} gives other vectors: they differ by {gap:.1e}.")
            row(peer, times, times.median / ours.median, gap)


def _time_the_farm(
    model: Model, prompts: Sequence[Prompt], scratch: Path, repeats: int
) -> tuple[Times, np.ndarray, int, int, float]:
    replica, tokenizer, stores = Replica(int(ON_GPU)), Tokenizer(model.checkpoint), count()
    check_prompts = CheckPrompts.of(tokenizer.encode(prompts), model.checkpoint)
    layers = range(1, model.checkpoint.layers + 1)

    def extract(prompts: Sequence[Prompt]) -> tuple[Storage, ExtractionPlan, int]:
        storage = Storage.create(scratch / str(next(stores)))
        replica.open(storage, model, check_prompts, CORES)
        plan = ExtractionPlan(Extract(prompts, [LAST], layers), model, tokenizer)
        # As part of a request that is large enough to be compiled, which the warm-up pays for.
        tasks = [replace(task, compiled=True) for task in plan.tasks(Index(storage, model.key), {})]
        extract_all(replica, tasks)
        return storage, plan, sum(task.nodes for task in tasks)

    storage, plan, nodes = extract(prompts)
    index, keys = Index(storage, model.key), plan.vectors[LAST.name].keys
    vectors = np.stack([read_vectors(storage, index.locate(keys, layer)) for layer in layers])
    times = Times.of(partial(extract, prompts), repeats)
    for note in replica.notes():
        print(f"\n{note}")
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(read_config(model.checkpoint))
    shapes = [weight.shape for weight in find_blocks(network).parameters() if weight.dim() == 2]
    operations = 2 * nodes * sum(shape.numel() for shape in shapes)
    return times, vectors, nodes, operations, _best_rate(shapes, getattr(torch, model.dtype))


@torch.inference_mode()
def _best_rate(shapes: Sequence[torch.Size], dtype: torch.dtype) -> float:
    """Returns the operations a second of the fastest product, over kernels, shapes and batches."""
    rates = []
    for shape in {(2048, 2048), *shapes}:
        weight = torch.randn(shape, dtype=dtype, device="cuda" if ON_GPU else "cpu")
        kernels: list[Callable[[torch.Tensor], torch.Tensor]]
        kernels = [partial(torch.nn.functional.linear, weight=weight)]
        if not ON_GPU:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
            kernels += [partial(linear, weight=layout) for layout in (weight, packed)]
        for rows in (8192,) if ON_GPU else (512, 1024, 2048):
            inputs = weight.new_empty(rows, shape[1]).normal_()
            for kernel in kernels:
                times = Times.of(lambda: kernel(inputs)[0, 0].item(), 9)  # noqa: B023
                rates.append(2 * rows * weight.numel() / min(times.seconds))
    return max(rates)


def _time_peers(job: Path, names: Sequence[str]) -> Iterator[tuple[str, Times, np.ndarray]]:
    threads = {"OMP_NUM_THREADS": str(CORES), "USE_HUB_KERNELS": "NO"}
    for peer in names:
        python = HERE.parent / PEERS[peer] / "bin/python" if PEERS[peer] else sys.executable
        command = [python, "-P", HERE / "peers.py", peer, job]
        done = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{peer} failed:\n{done.stderr[-3000:]}")
        with np.load(job.with_name(f"{peer}.npz")) as saved:
            yield f"{peer} {saved['version']}", Times(saved["seconds"].tolist()), saved["vectors"]
