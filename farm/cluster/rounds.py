"""Serves one job's rounds: what the job holds meanwhile, and how urgent its probes are."""

import asyncio
from collections.abc import Sequence
from typing import Any

from farm.cluster.executor import RequestExecutor
from farm.cluster.model_pool import Hold
from farm.cluster.probe_pool import Priority, Scorers
from farm.pipeline.driver import NewPart, StudyJob
from farm.requests import Extract, FineTune, ProbeLayer, Request


class RoundServer:
    def __init__(self, executor: RequestExecutor, hold: Hold) -> None:
        self._executor, self._hold, self._needs_model = executor, hold, True

    async def __call__(
        self, job: StudyJob, requests: Sequence[Request[Any]], new_part: NewPart
    ) -> list[Any]:
        executor, scorers = self._executor, Scorers()
        on_model = [request for request in requests if not isinstance(request, ProbeLayer)]
        if on_model:
            self._hold_for(job, on_model)
        priority = Priority.SOON if self._hold and self._needs_model else Priority.NORMAL
        if priority == Priority.SOON and len(requests) == 1 and job.placement.resources.gpus:
            priority = Priority.NOW
        batches = await executor.fit_batches(job, requests)
        fitted = {batch: asyncio.Event() for batch in batches}

        async def serve(number: int, request: Request[Any]) -> Any:
            if isinstance(request, Extract):
                return await executor.extract(job, request)
            if isinstance(request, ProbeLayer):
                part = new_part()
                for batch in (batch for batch in batches if number in batch.layers):
                    await fitted[batch].wait()
                return await executor.probe(job, request, part, priority, scorers)
            if isinstance(request, FineTune):
                return await executor.fine_tune(job, request)
            raise TypeError(f"{job.study.name} made a request of unknown type {type(request)}.")

        async with asyncio.TaskGroup() as group:
            # The fits go first, so that CPUs can score them while the GPU does the rest.
            fitting = group.create_task(executor.fit(job, batches, fitted))
            tasks = [group.create_task(serve(*numbered)) for numbered in enumerate(requests)]
            # A round of probes usually follows the last extraction at once, and may want the GPU.
            waits_for_fits = job.fits_on_gpus and len(on_model) == len(requests)
            if not self._needs_model and not waits_for_fits:
                pairs = zip(requests, tasks, strict=True)
                await asyncio.wait([fitting, *(t for r, t in pairs if isinstance(r, Extract))])
                self._hold.release()
        return [task.result() for task in tasks]

    def _hold_for(self, job: StudyJob, requests: Sequence[Request[Any]]) -> None:
        needed = [
            job.running(r).model if isinstance(r, Extract) else job.model.in_training()
            for r in requests
        ]
        if len({model.load_key for model in needed}) > 1:
            self._hold.release()  # Held weights could take the resources that the others need.
        else:
            self._hold.keep(needed[0], job.placement)
        self._needs_model = not all(isinstance(r, Extract) and r.is_last for r in requests)
