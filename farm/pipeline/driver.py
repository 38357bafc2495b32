"""The driver loop: runs every study's rounds on its models, side by side, and commits tables."""

import asyncio
from collections import defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from farm.models.model import Model
from farm.models.reference import CheckPrompts
from farm.models.tokens import Tokenizer
from farm.pipeline.parking import unparked
from farm.pipeline.resources import Placement
from farm.pipeline.run_tables import Reads, model_tables, study_tables
from farm.requests import Extract, Extracted, Request, Rounds, Scope, Study, Tables, Tuned
from farm.store.index import Index
from farm.store.merge import merge_parts
from farm.store.runs import Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter


@dataclass(frozen=True)
class StudyJob:
    """A study on one model, with all that it takes to run the model."""

    study: Study
    model: Model
    tokenizer: Tokenizer
    placement: Placement
    check_prompts: CheckPrompts
    is_survey: bool = False
    """Whether the model is one of the study's helpers."""
    tokens: int = 0
    """Of all of the study's prompts."""
    others: Mapping[str, "StudyJob"] = field(default_factory=dict)
    """For each of the study's `other_models`."""

    def running(self, request: Extract) -> "StudyJob":
        return self.others[request.on_model] if request.on_model else self

    @property
    def fits_on_gpus(self) -> bool:
        """vLLM leaves no memory for it."""
        return bool(self.placement.resources.gpus) and self.model.backend != "vllm"

    @property
    def first_model(self) -> Model:
        trains_first = self.study.fine_tunes and not self.is_survey
        return self.model.in_training() if trains_first else self.model


NewPart = Callable[[], PartWriter]
ServeRound = Callable[[StudyJob, Sequence[Request[Any]], NewPart], Awaitable[list[Any]]]
"""Answers a round's requests. Its last argument makes a writer for a probe task's tables."""


@dataclass
class Driver:
    storage: Storage
    record: Run
    admit: Callable[[StudyJob], AbstractAsyncContextManager[ServeRound]]
    """Waits until a job may start, and gives the function that serves its rounds."""
    index: Callable[[Model], Index]
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._parts = count()
        self._models: dict[str, Model] = {}

    async def run(self, jobs: Sequence[StudyJob]) -> None:
        studies = list(dict.fromkeys(job.study for job in jobs))
        # Jobs on the same weights are neighbours, so that those are loaded once for them all.
        weights = list(dict.fromkeys(job.first_model.load_key for job in jobs))
        jobs = sorted(jobs, key=lambda job: weights.index(job.first_model.load_key))
        await _together(
            self._drive(j, partial(j.study.survey, j.model)) for j in jobs if j.is_survey
        )
        for study in studies:
            for note in study.notes:
                self.say(f"{study.name}: {note}")

        def commit_studies() -> None:
            for study in studies:
                with unparked(study):
                    self._part(study=study.name).write(study_tables(self._scope(study), study))

        running = (self._run_job(job) for job in jobs if not job.is_survey)
        await _together([*running, asyncio.to_thread(commit_studies)])
        await asyncio.to_thread(self._part().write, model_tables(list(self._models.values())))
        await asyncio.to_thread(merge_parts, self.storage, self.record.run)

    async def _run_job(self, job: StudyJob) -> None:
        scope = self._scope(job.study)
        rounds = partial(job.study.rounds, scope, job.model)
        tables, last, extractions = await self._drive(job, rounds)
        self._models |= {model.label: model for model in (job.model, *extractions, last)}

        def commit() -> None:
            self._part(study=scope.study, model=last.label).write(tables)
            for model, done in extractions.items():
                reads = Reads(scope, model, done).tables(self.index(model))
                self._part(study=scope.study, model=model.label).write(reads)

        await asyncio.to_thread(commit)

    async def _drive(
        self, job: StudyJob, start: Callable[[], Rounds[Tables]]
    ) -> tuple[Tables, Model, dict[Model, list[tuple[Extract, Extracted]]]]:
        """Returns the final tables, the model that the rounds end on, and what they read."""
        extractions = defaultdict(list)
        async with self.admit(job) as serve, _on_thread(unparked(job.study, changes=job.is_survey)):
            rounds = start()
            step = await asyncio.to_thread(advance, rounds, None)
            while isinstance(step, Sequence):
                asked_of = job
                new_part = partial(self._part, study=job.study.name, model=job.model.label)
                results = await serve(job, step, new_part)
                for request, result in zip(step, results, strict=True):
                    if isinstance(request, Extract):
                        extractions[asked_of.running(request).model].append((request, result))
                    elif isinstance(result, Tuned):
                        job = replace(job, model=result.model)
                step = await asyncio.to_thread(advance, rounds, results)
        return step, job.model, extractions

    def _scope(self, study: Study) -> Scope:
        return Scope(self.record.sweep, self.record.run, study.name)

    def _part(self, **columns: str) -> PartWriter:
        columns |= {"sweep": self.record.sweep, "run": self.record.run}
        return PartWriter(self.storage, columns, f"{next(self._parts):06}", self.record.study_sql)


def advance(rounds: Rounds[Tables], results: Any) -> Sequence[Request[Any]] | Tables:
    """Sends a round's results, and returns the next round or the study's final tables."""
    try:
        return rounds.send(results)
    except StopIteration as end:
        tables: Tables = end.value
        return tables


@asynccontextmanager
async def _on_thread(context: AbstractContextManager[None]) -> AsyncIterator[None]:
    await asyncio.to_thread(context.__enter__)
    try:
        yield
    finally:
        await asyncio.to_thread(context.__exit__, None, None, None)


async def _together(work: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Works like `asyncio.gather`, but a failure stops the rest."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
    return [task.result() for task in tasks]
