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

from benchmarks.local import CORES, extract_all
from farm.api.resolve import ResolvedModel, resolve_models
from farm.api.sweep import Sweep
from farm.models.reference import CheckPrompts
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.probing import LayerTask, probe_layer
from farm.pipeline.replica import Replica
from farm.pipeline.run_tables import Reads, model_tables, study_tables
from farm.report import write_report
from farm.requests import Extract, ProbeLayer, Scope, Study
from farm.store import Store
from farm.store.answers import read_answers
from farm.store.runs import Counts, Run, write_tables
from farm.store.shards import Index
from farm.store.storage import Storage

PARTS = map(str, count())


def run_directly(sweep: Sweep, store: Path) -> None:
    folder = Storage.create(store)
    run = Run.start(folder, sweep.name, sweep.model_dump_json())
    os.environ["OMP_NUM_THREADS"] = "1"  # For the pool, as this process has its threads already.
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for role in resolve_models(sweep):
            scope = Scope(run.sweep, run.run, role.study.name)
            write_tables(folder, asdict(scope), next(PARTS), study_tables(scope, role.study))
            for found in role.models:
                _drive(folder, pool, scope, role.study, found)
    del os.environ["OMP_NUM_THREADS"]
    run.end(folder, Counts())
    write_report(Store(store), store / run.report)


def _drive(
    folder: Storage, pool: ProcessPoolExecutor, scope: Scope, study: Study, found: ResolvedModel
) -> None:
    model = found.model(on_gpu=torch.cuda.is_available())
    replica = Replica(gpus=1)
    replica.open(folder, model, CheckPrompts.of(found.samples, model.checkpoint), CORES)
    index, answers = Index(folder, model.key), read_answers(folder, model.key)
    run_columns, reads = asdict(scope) | {"model": model.label}, Reads(scope, model)

    def extract(request: Extract) -> Any:
        plan = ExtractionPlan(request, model, found.tokenizer)
        for receipt in extract_all(replica, list(plan.tasks(index, answers))):
            answers.update(receipt.log_probs)
            if receipt.shard:
                index.add(receipt.shard)
        reads.add(request, plan)
        return plan.result(answers)

    def serve(requests: Sequence[Any]) -> list[Any]:
        results = {n: extract(r) for n, r in enumerate(requests) if not isinstance(r, ProbeLayer)}
        probing = {
            n: pool.submit(
                probe_layer, folder, run_columns, next(PARTS), LayerTask.plan(request, index)
            )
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
            write_tables(folder, run_columns, next(PARTS), tables)
