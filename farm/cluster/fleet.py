"""The replicas of one model, which take shards from a queue."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from farm.cluster.actors import Extractor
from farm.cluster.placement import DEATHS, Placement
from farm.errors import FarmError, first_line
from farm.models.model import Model
from farm.models.passes import Pass
from farm.pipeline.extraction import ShardReceipt, ShardTask
from farm.store.folder import Folder

ATTEMPTS = 3
PATIENCE_SECONDS = 120

OnDone = Callable[[ShardTask, ShardReceipt], None]


@dataclass
class _Replica:
    actor: Any
    loaded: Any
    life: ExitStack
    is_up: bool = False


class Fleet:
    """Actors live only while a request needs them, so they never keep other work from running.

    While it holds any, a fleet waits for nothing but its own work, so fleets cannot deadlock. It
    asks for twice the replicas that are up, so it takes new nodes, and an autoscaler sees demand.
    """

    def __init__(
        self,
        role: type[Extractor],
        folder: Folder,
        model: Model,
        samples: Sequence[Pass],
        placement: Placement,
        say: Callable[[str], None],
    ) -> None:
        self.turn = asyncio.Lock()
        """Held by the request that is running, so that the next sees what it has stored."""
        self._role = role
        self._loading = folder, placement, model, samples
        self._model = model
        self._placement = placement
        self._say = say
        self._replicas: dict[int, _Replica] = {}
        self._requests = 0
        self._slots = count()

    @asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Keeps loaded replicas for a request that is on its way."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                # Those that wait go first, or they would take the others' places.
                for slot in sorted(self._replicas, key=lambda slot: self._replicas[slot].is_up):
                    self._stop(slot)

    async def run(self, tasks: Iterable[ShardTask], on_done: OnDone) -> None:
        queue: asyncio.Queue[ShardTask] = asyncio.Queue()
        for task in tasks:
            queue.put_nowait(task)
        async with asyncio.TaskGroup() as group:
            workers: list[asyncio.Task[None]] = []

            def hire(slot: int) -> None:
                workers.append(group.create_task(self._work(slot, queue, on_done, grow)))

            def grow() -> None:
                wanted = min(max(self._placement.replicas, 2 * self._up), queue.qsize())
                while len(workers) < min(wanted, self._placement.most_replicas or wanted):
                    hire(next(self._slots))

            for slot in self._replicas:
                hire(slot)
            grow()
            await queue.join()
            for worker in workers:
                worker.cancel()

    @property
    def _up(self) -> int:
        return sum(replica.is_up for replica in self._replicas.values())

    async def _work(
        self, slot: int, queue: asyncio.Queue[ShardTask], on_done: OnDone, grow: Callable[[], None]
    ) -> None:
        deaths = 0

        async def feed(actor: Any, ahead: bool) -> None:
            nonlocal deaths
            # The second shard of a replica is never one that another could start sooner.
            while not ahead or queue.qsize() >= self._up:
                task = await queue.get()
                try:
                    on_done(task, await actor.extract.remote(task))
                    deaths = 0
                except BaseException:
                    queue.put_nowait(task)
                    raise
                finally:
                    queue.task_done()

        while True:
            try:
                # A replica takes a shard only once it is up, so one that Ray cannot place yet
                # holds nothing back.
                if (actor := await self._ready(slot)) is None:
                    return
                grow()
                async with asyncio.TaskGroup() as lanes:
                    lanes.create_task(feed(actor, ahead=False))
                    lanes.create_task(feed(actor, ahead=True))
            except* DEATHS as errors:
                self._stop(slot)
                if (deaths := deaths + 1) == ATTEMPTS:
                    raise FarmError(
                        f"A worker for {self._model.label} died {ATTEMPTS} times in a row "
                        f"({first_line(errors.exceptions[0])}). Check its memory; a new run keeps "
                        "finished shards."
                    ) from errors

    async def _ready(self, slot: int) -> Any:
        """The actor, or None if it cannot load where others have, as when a download fails."""
        try:
            return await self._load(slot)
        except FarmError as error:
            if not self._up:
                raise
            self._stop(slot)
            self._say(f"One replica is left out: {first_line(getattr(error, 'cause', error))}.")
            return None

    async def _load(self, slot: int) -> Any:
        if slot not in self._replicas:
            life = ExitStack()
            actor = life.enter_context(self._placement.actor(self._role, max_concurrency=2))
            self._replicas[slot] = _Replica(actor, actor.load.remote(*self._loading), life)
        replica, model = self._replicas[slot], self._model
        try:
            # Not wait_for, which can swallow a cancellation.
            async with asyncio.timeout(PATIENCE_SECONDS):
                device = await replica.loaded
        except TimeoutError:
            if not self._up:
                needs = f"{self._placement.cpus} CPU(s) and {self._placement.gpus} GPU(s)"
                self._say(f"A replica of {model.label} is still loading, or waits for {needs}.")
            device = await replica.loaded
        if not replica.is_up:
            replica.is_up = True
            self._say(
                f"{self._role.__name__}: {model.label} is loaded in {model.dtype} on {device}"
            )
        return replica.actor

    def _stop(self, slot: int) -> None:
        self._replicas.pop(slot).life.close()
