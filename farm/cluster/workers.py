"""The model pool's workers, as Ray actors.

An actor holds its GPUs for as long as it lives, and no CPU, so it neither waits behind probe tasks
nor keeps them waiting. One that computes on CPUs borrows them only while it is busy.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext
from typing import Any

import ray
from ray.util import scheduling_strategies as strategies
from ray.util.placement_group import PlacementGroup

from farm.cluster.actor import ModelActor
from farm.cluster.nodes import NODE_LABEL, WORKER_DEATHS, Nodes, installed_version
from farm.cluster.probe_pool import ProbePool
from farm.cluster.worker_protocol import NodeLeftOutError, ReplicaSpec, WorkerDiedError
from farm.errors import FarmError, first_line
from farm.models.model import Model
from farm.pipeline.resources import Placement, Resources

# Well above the shards that a replica has under way.
CALLS_AT_ONCE = 64


class RayWorker:
    def __init__(
        self, resources: Resources, nodes: Nodes, probes: ProbePool, cpus_by_node: Counter[str]
    ) -> None:
        """Starts an actor. `cpus_by_node` counts the CPUs of the pool's workers with no GPU."""
        self._resources, self._probes, self._cpus_by_node = resources, probes, cpus_by_node
        self._nodes, self._left_out_before = nodes, len(nodes.left_out)
        self._exit_stack = ExitStack()
        self._actor = asyncio.create_task(self._start())
        self._exit_stack.callback(self._actor.cancel)
        self._node = ""

    async def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the `ModelActor`."""
        try:
            actor = await asyncio.shield(self._actor)
            return await getattr(actor, method).remote(*arguments)
        except WORKER_DEATHS as error:
            raise WorkerDiedError(first_line(error)) from error
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, FarmError):
                raise error.cause from None
            raise

    def preload(self, model: Model) -> None:
        def send(started: asyncio.Task[Any]) -> None:
            if not started.cancelled() and not started.exception():
                started.result().preload.remote(model)

        self._actor.add_done_callback(send)

    async def ready(self) -> None:
        try:
            self._node = await self.call("node")
        except WorkerDiedError as error:
            if not self._node:
                await asyncio.to_thread(self._nodes.check_new)
                if len(self._nodes.left_out) > self._left_out_before:
                    raise NodeLeftOutError from error
            raise

    def cores(self, placement: Placement) -> int:
        """Gives the cores that it may use, which by default are its GPUs' share of the node."""
        gpus, cpus = self._nodes.live().get(self._node, self._resources)
        return placement.cpus or max(1, cpus * self._resources.gpus // gpus)

    async def open(self, spec: ReplicaSpec) -> tuple[int, str]:
        cores = self.cores(spec.placement)
        loads, device = await self.call("open", spec.storage, spec.model, spec.check_prompts, cores)
        return loads, device

    def computing(self, spec: ReplicaSpec) -> AbstractAsyncContextManager[None]:
        return nullcontext() if self._resources.gpus else self._borrowing(spec.placement.cpus)

    def stop(self) -> None:
        self._exit_stack.close()

    async def _start(self) -> Any:
        gpus = self._resources.gpus
        strategy: Any = None
        selector = self._nodes.selector()
        if gpus > 1:
            # Several GPUs are reserved as one, on one node.
            group = _reserve(self._exit_stack, {"GPU": gpus}, selector)
            strategy = strategies.PlacementGroupSchedulingStrategy(group)
        elif not gpus:
            node = await self._find_node()
            strategy = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"max_concurrency": CALLS_AT_ONCE, "scheduling_strategy": strategy}
        options |= {} if strategy else {"label_selector": selector}
        actor_class = ray.remote(ModelActor).options(num_cpus=0, num_gpus=gpus, **options)
        actor: Any = actor_class.remote(gpus, installed_version())
        self._exit_stack.callback(ray.kill, actor)
        return actor

    async def _find_node(self) -> str:
        """Finds a node with free CPUs. To spare memory, none gets more replicas than it can run."""
        cpus, cpus_by_node = self._resources.cpus, self._cpus_by_node

        def full_nodes() -> list[str]:
            nodes = self._nodes.live().items()
            return [name for name, node in nodes if cpus_by_node[name] + cpus > node.cpus]

        while True:
            with ExitStack() as reserved:
                avoided = full_nodes()
                group = _reserve(reserved, {"CPU": cpus}, self._nodes.selector(avoided))
                while not await _is_granted(group) and full_nodes() == avoided:
                    pass
                for node in ray.util.placement_group_table(group)["bundles_to_node_id"].values():
                    if node and node not in full_nodes():
                        cpus_by_node[node] += cpus
                        self._exit_stack.callback(cpus_by_node.subtract, {node: cpus})
                        return str(node)

    @asynccontextmanager
    async def _borrowing(self, cpus: int) -> AsyncIterator[None]:
        with ExitStack() as reserved:
            reserved.enter_context(self._probes.lending(cpus))
            with self._probes.paused():
                group = _reserve(reserved, {"CPU": cpus}, {NODE_LABEL: self._node})
                while not await _is_granted(group):
                    await self.ready()  # Its node may have gone.
            yield


def _reserve(
    owner: ExitStack, resources: dict[str, float], nodes: dict[str, str]
) -> PlacementGroup:
    """Asks for resources on one of the selected nodes, until `owner` closes."""
    selector = [nodes] if nodes else None
    group: PlacementGroup = ray.util.placement_group([resources], bundle_label_selector=selector)
    owner.callback(ray.util.remove_placement_group, group)
    return group


async def _is_granted(group: PlacementGroup) -> bool:
    return bool(await asyncio.to_thread(group.wait, 1))
