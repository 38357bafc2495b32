"""The main job on a simulated H100 with 16 cores.

The driver, Ray, both pools, the actor, the layout of batches and the writers' budget are real.
The model, the writing of shards and the fits only sleep, for as long as an H100's machine took.
"""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import ray
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks import simulated_fits
from benchmarks.main_job import snli_sweep
from benchmarks.shapes import SHAPES, save_llama
from benchmarks.simulated_fits import LOG, WIDTH, record
from benchmarks.timing import Options, heading, row
from farm.api.startup import start_run
from farm.cluster import probe_pool, workers
from farm.cluster.actor import ModelActor
from farm.cluster.connection import embedded
from farm.cluster.jobs import run_studies
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.backends.hf.batches import Batch
from farm.models.backends.hf.flex_attention import BLOCK
from farm.models.checkpoints import read_config
from farm.models.model import Model
from farm.models.passes import Outputs
from farm.models.sizes import BATCH_TOKENS
from farm.pipeline import extraction, replica
from farm.pipeline.batch_fitting import BatchFitting
from farm.store.shards import Shard
from farm.store.storage import Storage
from farm.util.hashing import digest

CORES = 16
LOAD_SECONDS = 10
# 588,000 tokens need 21.5 s of products, which the fastest path reaches 85% of.
SECONDS_PER_TOKEN = 21.5 / 588_000 / 0.85
# Twelve writers together manage 510 million.
VALUES_PER_SECOND = 510e6 / 12
# CUDA queues about a thousand kernels, and then makes the thread that launches them wait.
QUEUED_SECONDS = 0.15


class _Model(TransformersBackend):
    def __init__(self, network: PreTrainedModel, **_options: Any) -> None:
        super().__init__(network, BATCH_TOKENS["cuda"])
        self._busy_until = 0.0

    def launch(
        self, prepared: Sequence[Batch], layers: Sequence[int], *, compiled: bool = False
    ) -> Callable[[], Outputs]:
        for batch in prepared:
            start = max(time.time(), self._busy_until)
            self._busy_until = start + -(-batch.tokens.size // BLOCK) * BLOCK * SECONDS_PER_TOKEN
            record("edited" if batch.edits else "clean", start, self._busy_until)
            _sleep_until(self._busy_until - QUEUED_SECONDS)
        return partial(self._outputs, prepared, self._busy_until)

    @staticmethod
    def _outputs(batches: Sequence[Batch], end: float) -> Outputs:
        _sleep_until(end)
        answers = sum(len(batch.answers.lengths) for batch in batches)
        passes = [model_pass for batch in batches for model_pass in batch.passes]
        return Outputs(passes, [], -np.random.default_rng(answers).random(answers))


def _load(model: Model, _device: object) -> PreTrainedModel:
    start = time.time()
    with torch.device("meta"):
        network: PreTrainedModel = AutoModelForCausalLM.from_config(read_config(model.checkpoint))
    _sleep_until(start + LOAD_SECONDS)
    record("load", start, time.time())
    return network


def _write(
    _storage: Storage,
    model_key: str,
    keys: Sequence[str],
    layers: tuple[int, ...],
    _: Iterable[Any],
) -> Shard:
    time.sleep(len(keys) * len(layers) * WIDTH / VALUES_PER_SECOND)
    return Shard(f"activations/{model_key}/{digest(keys, layers)}.parquet", keys, layers)


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.time()))


class _Actor(ModelActor):
    def __init__(self, gpus: int, version: str) -> None:
        patch.object(torch.cuda, "get_device_name", lambda: "simulated H100").start()
        patch.object(extraction, "write_shard", _write).start()
        patch.object(BatchFitting, "run", simulated_fits.fit_batch).start()
        patch.multiple(
            replica,
            best_device=lambda _: torch.device("meta"),
            load_network=_load,
            trees_are_safe=lambda *_: (True, ""),
            TransformersBackend=_Model,
        ).start()
        super().__init__(gpus, version)


def main(options: Options) -> None:
    with TemporaryDirectory() as scratch:
        model = save_llama(Path(scratch, "model"), *SHAPES["13b"], weights=False)
        sweep, store = snli_sweep(model, options.data), Path(scratch, "store")
        log = Path(scratch, "log")
        with (
            patch.dict("os.environ", {LOG: str(log)}),
            embedded(num_cpus=CORES, num_gpus=1),
            patch.object(workers, "ModelActor", _Actor),
            patch.object(probe_pool, "_probe", ray.remote(num_cpus=1)(simulated_fits.probe)),
        ):
            # Sixteen real cores would do these imports at once, and beside the model's.
            ready = ray.remote(num_cpus=1)(simulated_fits.wait_for_all)
            ray.get([ready.remote(Path(scratch, "workers"), CORES) for _ in range(CORES)])
            start = time.time()
            with start_run(sweep, store, None) as (pools, jobs):
                run = run_studies(pools, Storage.create(store), sweep.name, "{}", jobs)
            seconds = time.time() - start
        spans: dict[str, list[tuple[float, float]]] = {}
        for kind, *span in map(json.loads, log.read_text().splitlines()):
            spans.setdefault(kind, []).append(tuple(span))
    _report(spans, start, seconds, run.counts.tokens_computed, run.counts.model_loads)


def _report(
    spans: Mapping[str, Sequence[tuple[float, float]]],
    start: float,
    seconds: float,
    tokens: int,
    loads: int,
) -> None:
    heading(f"A simulated H100 with {CORES} cores", "Work", "From, s", "To, s", "Busy, s")
    firsts = {kind: min(a for a, _ in times) for kind, times in spans.items()}
    lasts = {kind: max(b for _, b in times) for kind, times in spans.items()}
    busy = {kind: sum(b - a for a, b in times) for kind, times in spans.items()}
    for kind in sorted(spans, key=firsts.__getitem__):
        row(kind, firsts[kind] - start, lasts[kind] - start, busy[kind])
    window = lasts["edited"] - lasts["load"]
    heading("In all", "Seconds", "Tokens", "Loads", "Busy share, from the load to the last edit")
    row(
        seconds,
        f"{tokens:,}",
        loads,
        (busy["clean"] + busy["edited"] + busy["batches of fits"]) / window,
    )
