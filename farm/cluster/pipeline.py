"""Runs every study's rounds on its models, side by side."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import ray
from anyio.from_thread import start_blocking_portal

from farm.cluster.executor import RequestExecutor, Subject
from farm.cluster.progress import Progress
from farm.errors import FarmError, first_line
from farm.models.model import Model
from farm.pipeline.catalogue import Reads, model_tables, study_tables
from farm.requests import Extract, FineTune, ProbeLayer, Request, Rounds, Scope, Study, Tables
from farm.store.claims import heart
from farm.store.folder import Folder
from farm.store.runs import Run

# Enough to keep GPUs and CPUs both busy, while the plans in the driver's memory stay few.
JOBS_AT_ONCE = 4


@dataclass(frozen=True)
class Assignment:
    study: Study
    subjects: Sequence[Subject]
    helpers: Sequence[Subject] = ()


def run_studies(folder: Folder, sweep: str, settings: str, work: Sequence[Assignment]) -> Run:
    """Records a run of the work, on the Ray that this process has joined."""
    run = Run.start(folder, sweep, settings)
    folder, beat = replace(folder, witness=run.record), heart(folder, f"runs/{run.run}/heartbeat")
    # The event loop gets a thread of its own, as a notebook's thread already runs one.
    with Progress() as progress:
        services = RequestExecutor(folder, run.run, progress)
        try:
            with start_blocking_portal() as portal:
                running = portal.start_task_soon(_Pipeline(run, services, progress, work).run)
                # Polars has SIGINT restart a wait, so one with no timeout would never see Ctrl-C.
                while not wait([running], timeout=0.2).done:
                    with suppress(FarmError):  # It takes many missed beats to seem dead.
                        beat()
                running.result()
        except (Exception, KeyboardInterrupt) as error:
            cause = _root(error)
            with suppress(FarmError):  # On a full disk, the first error is the one to tell.
                run.end(folder, services.counts, first_line(getattr(cause, "cause", cause)))
            raise cause from cause.__cause__
    return run.end(folder, services.counts)


class _Pipeline:
    def __init__(
        self, run: Run, services: RequestExecutor, progress: Progress, work: Sequence[Assignment]
    ) -> None:
        self._stamps = {"sweep": run.sweep, "run": run.run}
        self._services = services
        self._progress = progress
        # A fine-tune takes one replica's resources, so a large cluster needs as many jobs.
        replicas = (one.placement.replicas for each in work for one in each.subjects)
        self._room = asyncio.Semaphore(max(JOBS_AT_ONCE, 2 * max(replicas)))
        self._work = work
        self._models: dict[str, Model] = {}

    async def run(self) -> None:
        work = self._work
        await _together(self._survey(each.study, one) for each in work for one in each.helpers)
        for study in (each.study for each in work):
            scope = self._scope(study)
            self._services.commit(asdict(scope), study_tables(scope, study))
            for note in study.notes:
                self._progress.say(f"{study.name}: {note}")
        # A model's studies are neighbours, so that its weights are loaded once for them all.
        jobs = [(n, each.study, one) for each in work for n, one in enumerate(each.subjects)]
        await _together(self._job(*job[1:]) for job in sorted(jobs, key=lambda job: job[0]))
        self._services.commit(self._stamps, model_tables(list(self._models.values())))

    async def _survey(self, study: Study, helper: Subject) -> None:
        await self._drive(study, helper, study.survey(helper.model))

    async def _job(self, study: Study, subject: Subject) -> None:
        scope = self._scope(study)
        tables, last, reads = await self._drive(study, subject, study.rounds(scope, subject.model))
        self._models |= {model.label: model for model in (subject.model, last)}
        self._services.commit(asdict(scope) | {"model": last.label}, tables)
        for model, each in reads.items():
            stamps = asdict(scope) | {"model": model.label}
            self._services.commit(stamps, each.tables(self._services.index(model)))

    async def _drive(
        self, study: Study, subject: Subject, rounds: Rounds[Tables]
    ) -> tuple[Tables, Model, dict[Model, Reads]]:
        """The tables that the rounds end with, the model that they end on, and what they read."""
        scope, services = self._scope(study), self._services
        reads: dict[Model, Reads] = {}

        async def serve(request: Request[Any], on: Subject) -> Any:
            nonlocal subject
            if isinstance(request, Extract):
                read = reads.setdefault(on.model, Reads(scope, on.model))
                return await services.extract(on, request, read)
            if isinstance(request, ProbeLayer):
                stamps = asdict(scope) | {"model": on.model.label}
                return await services.probe(on.model, request, stamps)
            if isinstance(request, FineTune):
                tuned = await services.fine_tune(on, request)
                subject = replace(on, model=tuned.model)
                return tuned
            raise TypeError(f"{study.name} made a request of unknown type {type(request)}.")

        async with self._room:
            step = await asyncio.to_thread(_advance, rounds, None)
            while isinstance(step, Sequence):
                results = await _together([serve(request, subject) for request in step])
                step = await asyncio.to_thread(_advance, rounds, results)
        return step, subject.model, reads

    def _scope(self, study: Study) -> Scope:
        return Scope(**self._stamps, study=study.name)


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
