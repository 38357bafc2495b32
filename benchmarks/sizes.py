"""Real activations' size on disk, and a worker's memory on a store of a large model."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import farm
from benchmarks.shapes import SHAPES, SMOL, save_llama
from benchmarks.timing import Options, Times, heading, row, worker_peaks
from farm.api.resolve import resolve_models
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.network import best_device, load_network
from farm.models.passes import Outputs
from farm.pipeline.extraction import ExtractionPlan, commit_shard
from farm.requests import Extract, Scope
from farm.store.index import Index
from farm.store.shards import read_vectors
from farm.store.storage import Storage

STUDY = {"kind": "truth-judgment", "dataset": "geography", "intervene": False}


def bytes_per_value(_options: Options) -> None:
    heading(f"The store, on {SMOL}", "Dtype", "Values", "Bytes a value", "Read back exactly")
    for dtype in ("bfloat16", "float32"):
        sweep = {"models": [{"name": SMOL, "dtype": dtype}], "studies": [STUDY | {"samples": 40}]}
        (resolved,) = resolve_models(farm.Sweep.of(sweep))
        (resolved_model,) = resolved.models
        model = resolved_model.model(on_gpu=False)
        (request,) = next(resolved.study.rounds(Scope("", "", ""), model))
        assert isinstance(request, Extract)
        backend = TransformersBackend(load_network(model, best_device()))
        with TemporaryDirectory() as scratch:
            storage, values, is_exact = Storage.create(Path(scratch)), 0, True
            index = Index(storage, model.key)
            for task in list(
                ExtractionPlan(request, model, resolved_model.tokenizer).tasks(index, {})
            ):
                outputs = backend.run(task.passes, task.layers)
                (shard,) = commit_shard(storage, model.key, task.layers, outputs).shards
                index.add(shard)
                read = [read_vectors(storage, index.locate(shard.keys, n)) for n in task.layers]
                is_exact &= np.array_equal(read, outputs.vectors)
                values += outputs.vectors.size
            size = sum(entry.size for entry in storage.walk("activations"))
        row(dtype, f"{values:,}", size / values, is_exact)


def pool_memory(_options: Options) -> None:
    """Measures a probe worker's memory. The store is filled with noise, so the run only probes."""
    with TemporaryDirectory() as scratch:
        name = save_llama(Path(scratch, "model"), *SHAPES["13b"], weights=False)
        sweep = farm.Sweep.of({"models": [{"name": name, "dtype": "bfloat16"}], "studies": [STUDY]})
        (resolved,) = resolve_models(sweep)
        model, storage = (
            resolved.models[0].model(on_gpu=True),
            Storage.create(Path(scratch, "store")),
        )
        (request,) = next(resolved.study.rounds(Scope("", "", ""), model))
        assert isinstance(request, Extract)
        plan = ExtractionPlan(request, model, resolved.models[0].tokenizer)
        width = model.checkpoint.width
        noise = torch.randn(2**27).bfloat16().float().numpy()
        for number, task in enumerate(plan.tasks(Index(storage, model.key), {})):
            vectors = noise[number:][: task.vectors * width].reshape(len(task.layers), -1, width)
            answers = noise[: sum(len(model_pass.answers) for model_pass in task.passes)]
            commit_shard(
                storage,
                model.key,
                task.layers,
                Outputs(task.passes, [torch.from_numpy(vectors)], answers),
            )
        size = sum(entry.size for entry in storage.walk("activations"))
        with worker_peaks() as peaks:
            times = Times.of(partial(farm.run, sweep, store=storage.root))
        (probes,) = farm.Store(storage.root).sql("SELECT probes_fitted FROM runs").row(0)
    heading(
        "A store of Llama-2-13b's shape", "Prompts", "GB", "Probes", "Seconds", "Probe worker, GB"
    )
    row(f"{len(request.prompts):,}", size / 1e9, probes, times, peaks["ray::_probe"])
