"""Runs a sweep's jobs on Ray, and decides when each may start."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import ray

from farm.cluster.executor import RequestExecutor
from farm.cluster.model_pool import Hold
from farm.cluster.placement import capacity
from farm.cluster.pools import Pools
from farm.cluster.rounds import RoundServer
from farm.errors import FarmError, first_error, first_line
from farm.pipeline.driver import Driver, ServeRound, StudyJob
from farm.store.leases import start_heartbeat
from farm.store.reruns import finish
from farm.store.runs import Run
from farm.store.schema import StudySql
from farm.store.storage import Storage

# Enough to keep GPUs and CPUs both busy, while the plans in the driver's memory stay few.
JOBS_AT_ONCE = 4
# How soon a node that joins lets more jobs start.
SECONDS_BETWEEN_COUNTS = 1


def run_studies(
    pools: Pools,
    storage: Storage,
    sweep: str,
    settings: str,
    jobs: Sequence[StudyJob],
    study_sql: StudySql = (),
    may_share: bool = False,
) -> Run:
    """Runs the jobs, and records the run. If it `may_share`, a rerun keeps no tables of its own."""
    run = Run.start(storage, sweep, settings, study_sql)
    storage = replace(storage, sentinel=run.record)
    beat = start_heartbeat(storage, f"runs/{run.run}/heartbeat")
    executor = RequestExecutor(storage, run.run, pools)
    scheduler = _JobScheduler(executor, pools, jobs)
    driver = Driver(storage, run, scheduler.admit, executor.index, pools.progress.say)
    try:
        # It takes many missed beats to seem dead.
        pools.wait_for(partial(driver.run, jobs), partial(_try, beat))
        return (finish if may_share else Run.end)(run, storage, executor.counts)
    except (Exception, KeyboardInterrupt) as error:
        cause = _root_cause(error)
        with suppress(FarmError):  # On a full disk, the first error is the one to report.
            run.end(storage, executor.counts, first_line(getattr(cause, "cause", cause)))
        raise cause from cause.__cause__


class _JobScheduler:
    def __init__(self, executor: RequestExecutor, pools: Pools, jobs: Sequence[StudyJob]) -> None:
        self._executor, self._models, self._unstarted = executor, pools.models, len(jobs)
        self._models.expects_more = True
        self._nodes, self._running = pools.nodes, 0
        self._queue, self._has_ended = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def admit(self, job: StudyJob) -> AsyncIterator[ServeRound]:
        """Waits until the job may start, and keeps a replica of its model for it."""
        async with self._queue:
            while self._running >= self._most_jobs(job):
                self._has_ended.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_ended.wait(), SECONDS_BETWEEN_COUNTS)
        self._running, self._unstarted = self._running + 1, self._unstarted - 1
        self._models.expects_more = self._unstarted > 0
        hold = Hold(self._models)
        try:
            hold.keep(job.first_model, job.placement)
            yield RoundServer(self._executor, hold)
        finally:
            hold.release()
            self._running -= 1
            self._has_ended.set()

    def _most_jobs(self, job: StudyJob) -> int:
        """A fine-tune takes one replica. Twice what the nodes hold shows an autoscaler demand."""
        room = capacity(self._nodes.live().values(), job.placement.resources)
        return max(JOBS_AT_ONCE, 2 * room)


def _try(work: Callable[[], None]) -> None:
    with suppress(FarmError):
        work()


def _root_cause(error: BaseException) -> BaseException:
    """Unwraps an error from its task groups and from Ray."""
    error = first_error(error)
    if isinstance(error, ray.exceptions.RayTaskError) and isinstance(error.cause, FarmError):
        return error.cause
    return error
