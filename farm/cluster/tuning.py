"""A fine-tune as a task of the model pool."""

import asyncio

from farm.cluster.model_pool import WorkerDiedError
from farm.cluster.progress import Progress
from farm.cluster.workers import RayWorker
from farm.pipeline.tuning import TuningPlan
from farm.store.storage import Storage


class TuningTask:
    """If its worker dies, the next one goes on from the last save."""

    def __init__(self, folder: Storage, plan: TuningPlan, progress: Progress) -> None:
        self.steps_taken = 0
        self._folder, self._plan, self._progress = folder, plan, progress
        self._reached = 0

    async def __call__(self, worker: RayWorker) -> None:
        plan, step, before = self._plan, 0, self._reached
        # An earlier worker may have died just after its commit.
        if await asyncio.to_thread(plan.is_stored, self._folder):
            return
        try:
            await worker.call("start_tuning", plan)
            while step < plan.schedule.steps:
                step = await worker.call("train")
                self.steps_taken += 1
                self._progress.done("fine-tune", max(0, step - self._reached))
                self._reached = max(step, self._reached)
        except WorkerDiedError as error:
            error.after_progress = self._reached > before
            raise
