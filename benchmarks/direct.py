"""A sweep's stages with no Ray: the model in this process, and probes in a pool of processes."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.local import CORES, extract_all
from farm.api.report import write_report
from farm.api.resolve import resolve_models
from farm.api.sweep import Sweep
from farm.models.reference import CheckPrompts
from farm.pipeline.driver import Driver, ServeRound, StudyJob
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.probing import LayerTask, probe_layer
from farm.pipeline.replica import Replica
from farm.pipeline.resources import Placement, Resources
from farm.requests import Extract
from farm.store import Store
from farm.store.caches import read_answers
from farm.store.index import Index
from farm.store.runs import Counts, Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter


def run_directly(sweep: Sweep, store: Path) -> None:
    storage, pool = Storage.create(store), ProcessPoolExecutor(mp_context=get_context("spawn"))
    run, lock = Run.start(storage, sweep.name, sweep.model_dump_json()), asyncio.Lock()
    index_of = cache(lambda model: Index(storage, model.key))

    @asynccontextmanager
    async def admit(job: StudyJob) -> AsyncIterator[ServeRound]:
        def extract(request: Extract) -> Any:
            plan = ExtractionPlan(request, job.model, job.tokenizer)
            for receipt in extract_all(replica, list(plan.tasks(index, answers))):
                answers.update(receipt.log_probs)
                for shard in receipt.shards:
                    index.add(shard)
            return plan.result(answers)

        async def serve(
            _job: StudyJob, requests: Sequence[Any], new_part: Callable[[], PartWriter]
        ) -> list[Any]:
            done = {n: extract(r) for n, r in enumerate(requests) if isinstance(r, Extract)}
            probing = {
                n: pool.submit(probe_layer, new_part(), LayerTask[Any].plan(request, index))
                for n, request in enumerate(requests)
                if n not in done
            }
            return [done[n] if n in done else probing[n].result()[0] for n in range(len(requests))]

        async with lock:
            replica = Replica(gpus=1)
            replica.open(storage, job.model, job.check_prompts, CORES)
            index, answers = index_of(job.model), read_answers(storage, job.model.key)
            yield serve

    placement = Placement(Resources(0, CORES), CORES, CORES, 1, 1)
    jobs = [
        StudyJob(
            resolved.study,
            model,
            m.tokenizer,
            placement,
            CheckPrompts.of(m.check_encodings, m.checkpoint),
        )
        for resolved in resolve_models(sweep)
        for m in resolved.models
        for model in [m.model(on_gpu=torch.cuda.is_available())]
    ]
    os.environ["OMP_NUM_THREADS"] = "1"  # For the pool, as this process has its threads already.
    with pool:
        asyncio.run(Driver(storage, run, admit, index_of, print).run(jobs))
    del os.environ["OMP_NUM_THREADS"]
    run.end(storage, Counts())
    write_report(Store(store), store / run.report)
