"""A sweep's stages with no Ray: the model in this process, and probes in a pool of processes."""

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from farm.models.parity import open_backend
from farm.models.reference import check_pass
from farm.pipeline.catalogue import Reads, model_tables, study_tables
from farm.pipeline.extraction import ExtractionPlan, commit_shard
from farm.pipeline.probing import LayerTask, probe_layer
from farm.report import write_report
from farm.requests import Extract, ProbeLayer, Scope, Study
from farm.resolve import Found, cast
from farm.store import Store
from farm.store.answers import read_answers
from farm.store.folder import Folder
from farm.store.runs import Counts, Run, write_tables
from farm.store.shards import Index
from farm.sweep import Sweep

PARTS = map(str, count())


def run_directly(sweep: Sweep, store: Path) -> None:
    folder = Folder.create(store)
    run = Run.start(folder, sweep.name, sweep.model_dump_json())
    os.environ["OMP_NUM_THREADS"] = "1"  # For the pool, as this process has its threads already.
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for role in cast(sweep):
            scope = Scope(run.sweep, run.run, role.study.name)
            write_tables(folder, asdict(scope), next(PARTS), study_tables(scope, role.study))
            for found in role.models:
                _drive(folder, pool, scope, role.study, found)
    del os.environ["OMP_NUM_THREADS"]
    run.end(folder, Counts())
    write_report(Store(store), store / run.report)


def _drive(
    folder: Folder, pool: ProcessPoolExecutor, scope: Scope, study: Study, found: Found
) -> None:
    model = found.model(on_gpu=torch.cuda.is_available())
    backend, _ = open_backend(model, [*map(check_pass, found.samples)], gpus=1)
    index, answers = Index(folder, model.key), read_answers(folder, model.key)
    stamps, reads = asdict(scope) | {"model": model.label}, Reads(scope, model)

    def extract(request: Extract) -> Any:
        plan = ExtractionPlan(request, model, found.tokenizer)
        for task in list(plan.tasks(index, answers)):
            receipt = commit_shard(
                folder, model.key, task.layers, backend.run(task.passes, task.layers)
            )
            answers.update(receipt.log_probs)
            if receipt.shard:
                index.add(receipt.shard)
        reads.add(request, plan)
        return plan.result(answers)

    def serve(requests: Sequence[Any]) -> list[Any]:
        results = {n: extract(r) for n, r in enumerate(requests) if not isinstance(r, ProbeLayer)}
        probing = {
            n: pool.submit(probe_layer, folder, stamps, next(PARTS), LayerTask.plan(request, index))
            for n, request in enumerate(requests)
            if n not in results
        }
        return [
            results[n] if n in results else probing[n].result()[0] for n in range(len(requests))
        ]

    rounds = study.rounds(scope, model)
    try:
        requests = next(rounds)
        while True:
            requests = rounds.send(serve(requests))
    except StopIteration as end:
        for tables in (end.value, reads.tables(index), model_tables([model])):
            write_tables(folder, stamps, next(PARTS), tables)
