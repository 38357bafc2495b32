"""Each layer's last token: the farm, from texts to Parquet, against peers and the limit."""

import gc
import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.shapes import SHAPES, SMOL, save_llama
from benchmarks.timing import Options, Times, heading, row
from farm.models.architectures import find_blocks
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.network import best_device, load_network
from farm.models.parity import NARROW_TOLERANCE
from farm.models.reference import TOLERANCE
from farm.models.tokens import Tokenizer
from farm.pipeline.extraction import ExtractionPlan, ShardTask, commit_shard
from farm.products import linear, multiplier
from farm.prompts import LAST, Prompt
from farm.requests import Extract
from farm.store.folder import Folder
from farm.store.shards import Index, read_vectors
from farm.studies.truth_judgment.datasets import entailment_bank as source
from farm.studies.truth_judgment.samples import render
from farm.sweep import Sweep

HERE = Path(__file__).parent
PEERS = {
    "transformers": ".venv",
    "nnsight": ".venv-nnsight",
    "transformer_lens": ".venv-lens",
    "vllm": ".venv-vllm",
}
ON_GPU = torch.cuda.is_available()


def entailment_bank(options: Options) -> None:
    data, questions = options.data, options.questions or (150 if ON_GPU else 3)
    found = source.load(data and data / "entailment_bank/task_2", data and data / "arc")
    prompts = [p for s in found.samples[: 2 * questions] for p in render("eb", found.wording, s)]
    for name in options.models or (SHAPES if ON_GPU else [SMOL, "HuggingFaceTB/SmolLM2-360M"]):
        compare(f"{questions} EntailmentBank questions", name, prompts, options)


def cities(options: Options) -> None:
    if not options.data:
        print("\ncities is skipped, as it needs --data.")
        return
    study = Sweep.of_files(options.data / "true_false/cities.csv", SMOL).studies[0].build()
    prompts = study.prompts if ON_GPU else study.prompts[:256]
    compare("cities.csv", (options.models or ["7b" if ON_GPU else SMOL])[0], prompts, options)


def compare(title: str, label: str, prompts: Sequence[Prompt], options: Options) -> None:
    with TemporaryDirectory() as scratch:
        name = str(save_llama(Path(scratch, "model"), *SHAPES[label])) if label in SHAPES else label
        model = Model(label, find_checkpoint(name), "bfloat16" if ON_GPU else "float32")
        tokens = sum(len(each.tokens) for each in Tokenizer(model.checkpoint).encode(prompts))
        ours, vectors, nodes, work, rate = _farm(model, prompts, Path(scratch), options.repeats)
        gc.collect()
        torch.cuda.empty_cache()
        heading(
            f"{title}, {label}, {model.dtype}, {torch.get_num_threads()} threads: "
            f"{len(prompts)} prompts, {tokens:,} tokens, {nodes:,} distinct prefixes",
            *("Way", "Seconds", "Times the farm's", "Largest relative gap"),
        )
        row("the farm", ours, 1, "")
        limit = work / rate
        share = f"{limit / ours.median:.2f} ({limit / min(ours.seconds):.2f} of its fastest run)"
        row(f"the limit, at {rate / 1e9:,.0f} GFLOP/s", limit, share, "")
        job = {"model": name, "dtype": model.dtype, "threads": torch.get_num_threads()}
        job |= {"texts": [each.text for each in prompts], "repeats": options.repeats}
        job |= {"device": "cuda" if ON_GPU else "cpu"}
        Path(scratch, "job.json").write_text(json.dumps(job))
        for peer, times, theirs in _peers(Path(scratch, "job.json")) if options.peers else ():
            gap: float | str = "captures nothing"
            if theirs.size:
                # transformers puts its last layer through the final norm.
                alike = slice(-1 if peer.startswith("transformers ") else None)
                gaps = np.linalg.norm(theirs - vectors, axis=2) / np.linalg.norm(theirs, axis=2)
                gap = float(gaps[alike].max())
                if not gap <= (NARROW_TOLERANCE if ON_GPU else TOLERANCE):
                    raise SystemExit(f"{peer} gives other vectors: they differ by {gap:.1e}.")
            row(peer, times, times.median / ours.median, gap)


def _farm(
    model: Model, prompts: Sequence[Prompt], scratch: Path, repeats: int
) -> tuple[Times, np.ndarray, int, int, float]:
    network, tokenizer = load_network(model, best_device()), Tokenizer(model.checkpoint)
    backend, stores = TransformersBackend(network), count()
    layers, model_thread = range(1, model.checkpoint.layers + 1), ThreadPoolExecutor(1)

    def extract(prompts: Sequence[Prompt]) -> tuple[Folder, ExtractionPlan, int]:
        folder = Folder.create(scratch / str(next(stores)))
        plan = ExtractionPlan(Extract(prompts, [LAST], layers), model, tokenizer)
        tasks = list(plan.tasks(Index(folder, model.key), {}))

        def serve(task: ShardTask) -> None:
            outputs = model_thread.submit(backend.run, task.passes, task.layers).result()
            commit_shard(folder, model.key, task.layers, outputs)

        # Two shards at once, as an extractor takes them.
        with ThreadPoolExecutor(2) as lanes:
            list(lanes.map(serve, tasks))
        return folder, plan, sum(task.nodes for task in tasks)

    folder, plan, nodes = extract(prompts)
    index, keys = Index(folder, model.key), plan.vectors[LAST.name].keys
    vectors = np.stack([read_vectors(folder, index.locate(keys, layer)) for layer in layers])
    times = Times.of(partial(extract, prompts), repeats)
    weights = [each for each in find_blocks(network).parameters() if each.dim() == 2]
    work = 2 * nodes * sum(each.numel() for each in weights)
    rate = model_thread.submit(_best_rate, weights).result()
    model_thread.shutdown()
    return times, vectors, nodes, work, rate


@torch.inference_mode()
def _best_rate(weights: Sequence[torch.Tensor]) -> float:
    """Operations a second of the fastest product that can be found: any kernel, shape or batch."""
    rates = []
    for shape in {(2048, 2048), *(each.shape for each in weights)}:
        weight = weights[0].new_empty(shape).normal_()
        kernels: list[Callable[[torch.Tensor], torch.Tensor]]
        kernels = [partial(torch.nn.functional.linear, weight=weight)]
        kernels += [] if ON_GPU else [partial(linear, weight=weight), multiplier(weight)]
        for rows in (8192,) if ON_GPU else (512, 1024, 2048):
            inputs = weight.new_empty(rows, shape[1]).normal_()
            for kernel in kernels:
                times = Times.of(lambda: kernel(inputs)[0, 0].item(), 9)  # noqa: B023
                rates.append(2 * rows * weight.numel() / min(times.seconds))
    return max(rates)


def _peers(job: Path) -> Iterator[tuple[str, Times, np.ndarray]]:
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    for peer, environment in PEERS.items():
        command = [HERE.parent / environment / "bin/python", "-P", HERE / "peers.py", peer, job]
        done = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)  # type: ignore[arg-type]
        if done.returncode:
            raise SystemExit(f"{peer} failed:\n{done.stderr[-3000:]}")
        with np.load(job.with_name(f"{peer}.npz")) as found:
            yield f"{peer} {found['version']}", Times(found["seconds"].tolist()), found["vectors"]
