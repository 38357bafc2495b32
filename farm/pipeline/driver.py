"""Runs every study's rounds on its models, side by side."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import ray

from farm.cluster.executor import PlacedModel, RequestExecutor
from farm.cluster.model_pool import Hold
from farm.cluster.pools import Pools
from farm.cluster.probe_pool import Urgency
from farm.errors import FarmError, first_line
from farm.models.model import Model
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.run_tables import Reads, model_tables, study_tables
from farm.requests import Extract, FineTune, ProbeLayer, Request, Rounds, Scope, Study, Tables
from farm.store.leases import heart
from farm.store.runs import Run
from farm.store.storage import Storage

# Enough to keep GPUs and CPUs both busy, while the plans in the driver's memory stay few.
JOBS_AT_ONCE = 4

_Extractions = dict[Model, list[tuple[Extract, ExtractionPlan]]]


@dataclass(frozen=True)
class StudyJob:
    """A study on one model."""

    study: Study
    placed: PlacedModel
    is_survey: bool = False
    """Whether the model is one of the study's helpers."""

    @property
    def first_model(self) -> Model:
        model = self.placed.model
        return model.in_training() if self.study.fine_tunes and not self.is_survey else model


def run_studies(
    pools: Pools, folder: Storage, sweep: str, settings: str, jobs: Sequence[StudyJob]
) -> Run:
    """Records a run of the jobs."""
    run = Run.start(folder, sweep, settings)
    folder, beat = replace(folder, witness=run.record), heart(folder, f"runs/{run.run}/heartbeat")
    executor = RequestExecutor(folder, run.run, pools)
    running = pools.portal.start_task_soon(_Pipeline(run, executor, pools, jobs).run)
    try:
        # Polars has SIGINT restart a wait, so one with no timeout would never see Ctrl-C.
        while not wait([running], timeout=0.2).done:
            with suppress(FarmError):  # It takes many missed beats to seem dead.
                beat()
        running.result()
        return run.end(folder, executor.counts)
    except (Exception, KeyboardInterrupt) as error:
        running.cancel()
        cause = _root(error)
        with suppress(FarmError):  # On a full disk, the first error is the one to tell.
            run.end(folder, executor.counts, first_line(getattr(cause, "cause", cause)))
        raise cause from cause.__cause__


class _Pipeline:
    def __init__(
        self, run: Run, executor: RequestExecutor, pools: Pools, jobs: Sequence[StudyJob]
    ) -> None:
        self._run_columns = {"sweep": run.sweep, "run": run.run}
        self._executor, self._pools = executor, pools
        # A fine-tune takes one replica's resources, so a large cluster needs as many jobs.
        replicas = max(job.placed.placement.replicas for job in jobs)
        self._room = asyncio.Semaphore(max(JOBS_AT_ONCE, 2 * replicas))
        # Jobs on the same weights are neighbours, so that those are loaded once for them all.
        weights = list(dict.fromkeys(job.first_model.load_key for job in jobs))
        self._jobs = sorted(jobs, key=lambda job: weights.index(job.first_model.load_key))
        self._studies = list(dict.fromkeys(job.study for job in jobs))
        self._unstarted = len(jobs)
        self._models: dict[str, Model] = {}

    async def run(self) -> None:
        self._pools.models.expects_more = True
        await _together(self._survey(job) for job in self._jobs if job.is_survey)
        for study in self._studies:
            for note in study.notes:
                self._pools.progress.say(f"{study.name}: {note}")
        jobs = (self._job(job) for job in self._jobs if not job.is_survey)
        await _together([*jobs, asyncio.to_thread(self._commit_studies)])
        self._executor.commit(self._run_columns, model_tables(list(self._models.values())))

    def _commit_studies(self) -> None:
        for study in self._studies:
            scope = self._scope(study)
            self._executor.commit(asdict(scope), study_tables(scope, study))

    async def _survey(self, job: StudyJob) -> None:
        await self._drive(job, job.study.survey(job.placed.model))

    async def _job(self, job: StudyJob) -> None:
        scope, executor = self._scope(job.study), self._executor
        tables, last, plans = await self._drive(job, job.study.rounds(scope, job.placed.model))
        self._models |= {model.label: model for model in (job.placed.model, last)}

        def commit() -> None:
            executor.commit(asdict(scope) | {"model": last.label}, tables)
            for model, extractions in plans.items():
                reads = Reads(scope, model)
                for request, plan in extractions:
                    reads.add(request, plan)
                run_columns = asdict(scope) | {"model": model.label}
                executor.commit(run_columns, reads.tables(executor.index(model)))

        await asyncio.to_thread(commit)

    async def _drive(
        self, job: StudyJob, rounds: Rounds[Tables]
    ) -> tuple[Tables, Model, _Extractions]:
        """The tables that the rounds end with, the model that they end on, and what they read."""
        scope, executor, placed = self._scope(job.study), self._executor, job.placed
        hold, plans = Hold(self._pools.models), _Extractions()

        async def serve(request: Request[Any], on: PlacedModel, urgency: Urgency) -> Any:
            nonlocal placed
            if isinstance(request, Extract):
                extracted, plan = await executor.extract(on, request)
                plans.setdefault(on.model, []).append((request, plan))
                return extracted
            if isinstance(request, ProbeLayer):
                run_columns = asdict(scope) | {"model": on.model.label}
                return await executor.probe(on.model, request, run_columns, urgency)
            if isinstance(request, FineTune):
                tuned = await executor.fine_tune(on, request)
                placed = replace(on, model=tuned.model)
                return tuned
            raise TypeError(f"{job.study.name} made a request of unknown type {type(request)}.")

        async def serve_round(requests: Sequence[Request[Any]]) -> list[Any]:
            on_model = [each for each in requests if not isinstance(each, ProbeLayer)]
            _hold_for(on_model, placed, hold)
            is_last = on_model and all(isinstance(r, Extract) and r.is_last for r in on_model)
            urgency = Urgency.SOON if hold and not is_last else Urgency.IN_TURN
            if hold and len(requests) == 1 and placed.placement.room.gpus:
                urgency = Urgency.NOW
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(serve(each, placed, urgency)) for each in requests]
                if is_last:
                    pairs = zip(requests, tasks, strict=True)
                    await asyncio.wait([task for r, task in pairs if isinstance(r, Extract)])
                    hold.release()
            return [task.result() for task in tasks]

        async with self._room:
            self._unstarted -= 1
            self._pools.models.expects_more = self._unstarted > 0
            hold.keep(job.first_model, placed.placement)
            try:
                step = await asyncio.to_thread(_advance, rounds, None)
                while isinstance(step, Sequence):
                    step = await asyncio.to_thread(_advance, rounds, await serve_round(step))
            finally:
                hold.release()
        return step, placed.model, plans

    def _scope(self, study: Study) -> Scope:
        return Scope(**self._run_columns, study=study.name)


def _hold_for(requests: Sequence[Request[Any]], placed: PlacedModel, hold: Hold) -> None:
    """Holds the weights that a round runs on. Other weights could be in the room that they need."""
    model = placed.model
    needed = [model.in_training() if isinstance(each, FineTune) else model for each in requests]
    if len({each.load_key for each in needed}) > 1:
        hold.release()
    elif needed:
        hold.keep(needed[0], placed.placement)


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
