"""The pool of CPU workers: a Ray task for each layer, of which the longest start first."""

import asyncio
import heapq
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from itertools import count
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.cluster.nodes import WORKER_DEATHS, Nodes, installed_version, require_version
from farm.errors import FarmError, first_line

if TYPE_CHECKING:
    from farm.pipeline.probing import LayerTask
    from farm.store.runs import Counts
    from farm.store.tables import PartWriter

# What an autoscaler is shown of a cluster that has no CPUs yet.
FIRST_TASKS = 16
# Of a node's memory. A task that needs more waits for it, however urgent.
SMALL_SHARE = 0.25

Planner = Callable[[], "LayerTask[Any]"]
Scorers = dict[int, Any]
"""Ray's copies of a round's scorers, by id. Each holds its study's rows, and is sent only once."""


class Priority(IntEnum):
    NOW = 0
    """A GPU waits for this task alone, so it starts even if every CPU is taken."""
    SOON = 1
    """A loaded model waits for this task's round."""
    NORMAL = 2


@ray.remote(num_cpus=1, max_retries=2)
def _probe(writer: "PartWriter", task: "LayerTask[Any]", score: Any, version: str) -> Any:
    require_version(version)
    import torch

    from farm.pipeline.probing import probe_layer

    torch.set_num_threads(1)
    writer.storage.require_visible()
    return probe_layer(writer, replace(task, score=score))


@ray.remote(num_cpus=1, max_retries=0)
def _import_fitters() -> None:
    import sklearn.linear_model  # noqa: F401

    import farm.pipeline.probing  # noqa: F401


class ProbePool:
    """Queues probe tasks by priority, which Ray's own queue cannot do."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._waiting: list[tuple[Priority, float, int, asyncio.Future[None]]] = []
        self._numbers = count()
        self._running = self._lent = self._pauses = 0
        self._is_dispatch_due = False
        # One thread, so that tasks reach Ray in the order in which they were let through.
        self._sender = ThreadPoolExecutor(1, "probes")

    def warm_up(self, most: int = 1) -> None:
        """Has workers do their imports ahead of their first tasks."""
        for _ in range(min(most, sum(node.cpus for node in self._nodes.live().values()) or 1)):
            _import_fitters.options(label_selector=self._nodes.selector()).remote()

    async def run(
        self,
        writer: "PartWriter",
        plan: Planner,
        scorers: Scorers,
        *,
        cost: float,
        memory: int,
        priority: Priority,
    ) -> tuple[Any, "Counts"]:
        """Runs a task. `plan` is called only once it may start, and away from the event loop."""

        def send() -> Any:
            options = self._options(memory, priority)
            task, remote, unsent = plan(), _probe.options(**options).remote, cast("Any", None)
            if id(task.score) not in scorers:
                scorers[id(task.score)] = ray.put(task.score)
            return remote(
                writer, replace(task, score=unsent), scorers[id(task.score)], installed_version()
            )

        admitted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, -cost, next(self._numbers), admitted))
        self._dispatch_soon()
        try:
            await admitted
            while True:
                left_out = len(self._nodes.left_out)
                try:
                    return await self._attempt(send)
                except (ray.exceptions.RayTaskError, ray.exceptions.RaySystemError) as error:
                    if not isinstance(getattr(error, "cause", None), FarmError):
                        await asyncio.to_thread(self._nodes.check_new)
                    if len(self._nodes.left_out) == left_out:
                        raise
        finally:
            self._running -= not admitted.cancelled()
            self._dispatch_soon()

    async def _attempt(self, send: Callable[[], Any]) -> tuple[Any, "Counts"]:
        sent = self._sender.submit(send)
        try:
            result: tuple[Any, Counts] = await (await asyncio.wrap_future(sent))
        except asyncio.CancelledError:
            if not sent.cancel() and not sent.exception():
                ray.cancel(sent.result(), force=True)
            raise
        except WORKER_DEATHS as error:
            raise FarmError(
                f"A probe worker died each time ({first_line(error)}). "
                "Check its memory; a new run keeps what is finished."
            ) from error
        return result

    def _options(self, memory: int, priority: Priority) -> dict[str, Any]:
        selector, most = self._nodes.selector(), self._nodes.most_memory() or 0
        name, node = max(self._nodes.live().items(), key=lambda item: item[1].cpus)
        is_small = not most or memory <= SMALL_SHARE * most
        if priority == Priority.NOW and node.cpus and is_small:
            # It reserves nothing, on the node that has the most CPUs.
            where = NodeAffinitySchedulingStrategy(name, soft=True)
            return {"num_cpus": 0, "scheduling_strategy": where}
        # What may need more than any node has gets the whole of the largest.
        return {"memory": min(memory, most), "label_selector": selector}

    @contextmanager
    def lending(self, cpus: int) -> Iterator[None]:
        """Starts fewer tasks while a model computes on so many of the cluster's CPUs."""
        self._lent += cpus
        try:
            yield
        finally:
            self._lent -= cpus
            self._dispatch_soon()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Starts no task, so that CPUs come free."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        # Not at once, as the rest of a round's tasks are about to arrive.
        if self._waiting and not self._is_dispatch_due:
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        cpus = sum(node.cpus for node in self._nodes.live().values())
        # Twice as many as can run, so that no CPU waits for the driver and an autoscaler sees them.
        limit = 0 if self._pauses else 2 * (cpus - self._lent) if cpus else FIRST_TASKS
        while self._waiting and (self._running < limit or self._waiting[0][0] == Priority.NOW):
            admitted = heapq.heappop(self._waiting)[-1]
            if not admitted.cancelled():
                self._running += 1
                admitted.set_result(None)
