"""The replicas of one model, which take shards from a queue."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import ray

from farm.cluster.actors import Extractor
from farm.cluster.placement import Placement
from farm.errors import FarmError, first_line
from farm.models.model import Model
from farm.stages.extraction import ShardReceipt, ShardTask
from farm.store.folder import Folder

ATTEMPTS = 3
PATIENCE_SECONDS = 120

OnDone = Callable[[ShardTask, ShardReceipt], None]


@dataclass
class _Replica:
    actor: Any
    loaded: Any
    announced: bool = False


class Fleet:
    """Actors live only while a request needs them, so they never keep other work from running.

    While it holds any, a fleet waits for nothing but its own work, so fleets cannot deadlock.
    """

    def __init__(
        self,
        role: type[Extractor],
        folder: Folder,
        model: Model,
        placement: Placement,
        say: Callable[[str], None],
    ) -> None:
        self.turn = asyncio.Lock()
        """Held by the request that is running, so that the next sees what it has stored."""
        self._role = role
        self._folder = folder
        self._model = model
        self._placement = placement
        self._say = say
        self._replicas: dict[int, _Replica] = {}
        self._requests = 0

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Keeps loaded replicas for a request that is on its way."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                for slot in list(self._replicas):
                    self._stop(slot)

    async def run(self, tasks: Iterable[ShardTask], on_done: OnDone) -> None:
        queue: asyncio.Queue[ShardTask] = asyncio.Queue()
        for task in tasks:
            queue.put_nowait(task)
        async with asyncio.TaskGroup() as group:
            # A replica that is up already may hold the resources that a lower slot waits for.
            slots = {*range(min(self._placement.replicas, queue.qsize())), *self._replicas}
            workers = [group.create_task(self._work(slot, queue, on_done)) for slot in slots]
            await queue.join()
            for worker in workers:
                worker.cancel()

    async def _work(self, slot: int, queue: asyncio.Queue[ShardTask], on_done: OnDone) -> None:
        deaths = 0
        while True:
            task = None
            try:
                # A replica takes a shard only once it is up, so one that Ray cannot place yet
                # holds nothing back.
                actor = await self._ready(slot)
                task = await queue.get()
                on_done(task, await actor.extract.remote(task))
                deaths = 0
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                self._stop(slot)
                if (deaths := deaths + 1) == ATTEMPTS:
                    raise FarmError(
                        f"A worker for {self._model.label} died {ATTEMPTS} times in a row "
                        f"({first_line(error)}). Check its memory; a new run keeps finished shards."
                    ) from error
                if task is not None:
                    queue.put_nowait(task)
            if task is not None:
                queue.task_done()

    async def _ready(self, slot: int) -> Any:
        if slot not in self._replicas:
            resources = {"num_cpus": self._placement.cpus, "num_gpus": self._placement.gpus}
            actor: Any = ray.remote(self._role).options(**resources).remote()
            self._replicas[slot] = _Replica(actor, actor.load.remote(self._folder, self._model))
        replica = self._replicas[slot]
        try:
            device = await asyncio.wait_for(replica.loaded, PATIENCE_SECONDS)
        except TimeoutError:
            needs = f"{self._placement.cpus} CPU(s) and {self._placement.gpus} GPU(s)"
            self._say(f"A replica of {self._model.label} is still loading, or waits for {needs}.")
            device = await replica.loaded
        if not replica.announced:
            replica.announced = True
            model, role = self._model, self._role.__name__
            self._say(f"{role}: {model.label} is loaded in {model.dtype} on {device}.")
        return replica.actor

    def _stop(self, slot: int) -> None:
        ray.kill(self._replicas.pop(slot).actor)
