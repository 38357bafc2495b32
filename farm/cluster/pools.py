"""The driver's event loop, with the model pool and the probe pool that run on it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import ray
from anyio.from_thread import BlockingPortal, start_blocking_portal

from farm.cluster.model_pool import ModelPool
from farm.cluster.nodes import Nodes
from farm.cluster.probe_pool import ProbePool
from farm.cluster.progress import Progress
from farm.cluster.workers import RayWorker
from farm.models.model import Model
from farm.pipeline.resources import Placement

Result = TypeVar("Result")


class Pools:
    def __init__(self, portal: BlockingPortal, progress: Progress) -> None:
        self.portal, self.progress = portal, progress
        self.nodes = Nodes(progress.say)
        self.nodes.check_new(skipped=ray.get_runtime_context().get_node_id())
        self.probes = ProbePool(self.nodes)
        start = partial(
            RayWorker, nodes=self.nodes, probes=self.probes, cpus_by_node=Counter[str]()
        )
        self.models = ModelPool(start, progress.say)

    def wait_for(
        self, work: Callable[[], Awaitable[Result]], meanwhile: Callable[[], None] = lambda: None
    ) -> Result:
        """Runs work on the event loop, and cancels it on Ctrl-C."""
        running = self.portal.start_task_soon(work)
        try:
            # Polars has SIGINT restart a wait, so one with no timeout would never see Ctrl-C.
            while not wait([running], timeout=0.2).done:
                meanwhile()
            return running.result()
        finally:
            running.cancel()

    def start_worker(self, placement: Placement) -> None:
        """Has a worker do its imports ahead of its first request."""
        self.portal.call(self.models.start_early, placement.resources)

    def preload(self, model: Model, placement: Placement) -> None:
        """Loads a model ahead of its first request, and starts the workers that may join it."""
        start = partial(self.models.start_early, placement.resources, model)
        self.portal.call(lambda: start().preload(model))
        for _ in range(placement.replicas - 1):
            self.start_worker(placement)


@contextmanager
def open_pools() -> Iterator[Pools]:
    """Opens the pools on the Ray that this process has joined."""
    # The event loop gets a thread of its own, as a notebook's thread already runs one.
    with Progress() as progress, start_blocking_portal() as portal:
        pools = Pools(portal, progress)
        try:
            yield pools
        finally:
            portal.call(pools.models.close)
