"""Runs every study's rounds on every model, side by side."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import wait
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

import ray
from anyio.from_thread import start_blocking_portal

from farm.cluster.actors import Extractor, Intervener
from farm.cluster.fleet import Fleet
from farm.cluster.placement import Placement
from farm.cluster.pool import probe_in_pool
from farm.cluster.progress import Progress, Stage
from farm.errors import FarmError, first_line
from farm.models.model import Model
from farm.models.tokens import Tokenizer
from farm.requests import Extract, Extracted, ProbeLayer, Request, Rounds, Scope, Study, Tables
from farm.stages.catalogue import Reads, model_tables, study_tables
from farm.stages.extraction import ExtractionPlan, ShardReceipt, ShardTask
from farm.stages.probing import LayerTask
from farm.store.answers import read_answers
from farm.store.folder import Folder
from farm.store.runs import Counts, Run, write_tables
from farm.store.shards import Index

# Enough to keep GPUs and CPUs both busy, while the plans in the driver's memory stay few.
JOBS_AT_ONCE = 4


@dataclass(frozen=True)
class Subject:
    """A model, with all that it takes to run it."""

    model: Model
    tokenizer: Tokenizer
    placement: Placement


def run_studies(
    folder: Folder, sweep: str, settings: str, subjects: Sequence[Subject], studies: Sequence[Study]
) -> Run:
    """Records a run of the studies on the models, on the Ray that this process has joined."""
    run = Run.start(folder, sweep, settings)
    # The event loop gets a thread of its own, as a notebook's thread already runs one.
    with Progress() as progress:
        pipeline = _Pipeline(folder, run, progress)
        try:
            with start_blocking_portal() as portal:
                work = portal.start_task_soon(pipeline.run, subjects, studies)
                # Polars has SIGINT restart a wait, so one with no timeout would never see Ctrl-C.
                while not wait([work], timeout=0.2).done:
                    pass
                work.result()
        except (Exception, KeyboardInterrupt) as error:
            cause = _root(error)
            run.end(folder, pipeline.counts, first_line(cause))
            raise cause from cause.__cause__
    return run.end(folder, pipeline.counts)


class _Holdings:
    """What the store holds of one model."""

    def __init__(self, folder: Folder, model_key: str) -> None:
        self.index = Index(folder, model_key)
        self.log_probs = read_answers(folder, model_key)


class _Pipeline:
    def __init__(self, folder: Folder, run: Run, progress: Progress) -> None:
        self.counts = Counts()
        self._folder = folder
        self._run = run
        self._progress = progress
        self._parts = count()
        self._holdings: dict[str, _Holdings] = {}
        self._fleets: dict[tuple[str, Stage], Fleet] = {}

    async def run(self, subjects: Sequence[Subject], studies: Sequence[Study]) -> None:
        stamps = {"sweep": self._run.sweep, "run": self._run.run}
        self._commit(stamps, model_tables([subject.model for subject in subjects]))
        scopes = [Scope(**stamps, study=study.name) for study in studies]
        for scope, study in zip(scopes, studies, strict=True):
            self._commit(asdict(scope), study_tables(scope, study))
            for note in study.notes:
                self._progress.say(f"{study.name}: {note}")
        room = asyncio.Semaphore(JOBS_AT_ONCE)

        async def job(subject: Subject, scope: Scope, study: Study) -> None:
            async with room:
                await self._drive(subject, scope, study)

        await _together(
            job(subject, scope, study)
            for subject in subjects
            for scope, study in zip(scopes, studies, strict=True)
        )

    async def _drive(self, subject: Subject, scope: Scope, study: Study) -> None:
        model = subject.model
        if model.key not in self._holdings:
            self._holdings[model.key] = _Holdings(self._folder, model.key)
        index = self._holdings[model.key].index
        stamps = asdict(scope) | {"model": model.label}
        reads = Reads(scope, model)

        def serve(request: Request[Any]) -> Coroutine[Any, Any, Any]:
            if isinstance(request, Extract):
                return self._extract(subject, request, reads)
            if isinstance(request, ProbeLayer):
                return self._probe(stamps, request, index)
            raise TypeError(f"{study.name} made a request of unknown type {type(request)}.")

        rounds = study.rounds(scope, model)
        step = await asyncio.to_thread(_advance, rounds, None)
        while isinstance(step, Sequence):
            results = await _together(map(serve, step))
            step = await asyncio.to_thread(_advance, rounds, results)
        self._commit(stamps, {**step, **reads.tables(index)})

    async def _extract(self, subject: Subject, request: Extract, reads: Reads) -> Extracted:
        model = subject.model
        holdings = self._holdings[model.key]
        stage: Stage = "intervene" if request.edits else "extract"
        role = Intervener if request.edits else Extractor
        placement = subject.placement.for_edits() if request.edits else subject.placement
        fleet = self._fleets.setdefault(
            (model.key, stage), Fleet(role, self._folder, model, placement, self._progress.say)
        )

        def on_done(task: ShardTask, receipt: ShardReceipt) -> None:
            if receipt.shard:
                holdings.index.add(receipt.shard)
            holdings.log_probs.update(receipt.log_probs)
            self.counts += Counts(tokens_computed=task.nodes, vectors_computed=task.vectors)
            self._progress.done(stage, task.nodes)

        async with fleet.reserved():
            plan = await asyncio.to_thread(ExtractionPlan, request, model, subject.tokenizer)
            async with fleet.turn:
                tasks = list(plan.tasks(holdings.index, holdings.log_probs))
                missing = sum(task.vectors for task in tasks)
                self.counts += Counts(vectors_reused=plan.vector_count - missing)
                self._progress.expect(stage, sum(task.nodes for task in tasks))
                await fleet.run(tasks, on_done)
        reads.add(request, plan)
        return plan.result(holdings.log_probs)

    async def _probe(self, stamps: dict[str, str], request: ProbeLayer[Any], index: Index) -> Any:
        self._progress.expect("probe", 1)
        task = LayerTask.plan(request, index)
        summary, counts = await probe_in_pool(self._folder, stamps, self._next_part(), task)
        self.counts += counts
        self._progress.done("probe", 1)
        return summary

    def _commit(self, stamps: dict[str, str], tables: Tables) -> None:
        write_tables(self._folder, stamps, self._next_part(), tables)

    def _next_part(self) -> str:
        return f"{next(self._parts):06}"


def _advance(rounds: Rounds[Tables], results: Any) -> Sequence[Request[Any]] | Tables:
    """The study's next round, or the tables that it ends with."""
    try:
        return rounds.send(results)
    except StopIteration as end:
        tables: Tables = end.value
        return tables


async def _together(work: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Like `asyncio.gather`, but a failure stops the rest."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


def _root(error: BaseException) -> BaseException:
    """The error as it was raised, without the wrapping of task groups and of Ray."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ray.exceptions.RayTaskError) and isinstance(error.cause, FarmError):
        return error.cause
    return error
