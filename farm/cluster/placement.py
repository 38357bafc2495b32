"""Decides what each replica of a model holds, from what the cluster has or can grow to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from ruamel.yaml import YAML

from farm.errors import FarmError

DEATHS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)


class Node(NamedTuple):
    gpus: int
    cpus: int


@dataclass(frozen=True)
class Placement:
    gpus: int
    cpus: int
    """A replica runs as many threads, and at least one."""
    replicas: int
    """To start with."""
    most_replicas: int | None
    intervener_cpus: int

    def for_edits(self) -> "Placement":
        return replace(self, cpus=self.intervener_cpus, replicas=1, most_replicas=1)

    @contextmanager
    def actor(self, role: type, **options: Any) -> Iterator[Any]:
        """An actor that lives for the block. Several GPUs are reserved as one, on one node."""
        group = None
        if self.gpus > 1:
            bundle: dict[str, float] = {"GPU": self.gpus, "CPU": self.cpus}
            group = ray.util.placement_group([bundle], strategy="STRICT_PACK")
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group)
        actor: Any = (
            ray.remote(role).options(num_cpus=self.cpus, num_gpus=self.gpus, **options).remote()
        )
        try:
            yield actor
        finally:
            ray.kill(actor)
            if group:
                ray.util.remove_placement_group(group)


def place(label: str, *, gpus: int | None, cpus: int | None, replicas: int | None) -> Placement:
    """By default, a replica for each GPU; without GPUs, one for each node, on all of its CPUs."""
    present = [_node(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    groups = _node_types()
    nodes = present + groups
    widest, largest = map(max, zip(*nodes, strict=True))
    if not largest:
        raise FarmError("The cluster has no CPU to fit probes on. Add a node that has.")
    if gpus is None:
        gpus = min(widest, 1)
    if gpus > widest:
        has = f"no node has more than {widest}" if widest else "the cluster has none"
        raise FarmError(f"{label} asks for {gpus} GPU(s), but {has}. Add them, or lower `gpus`.")
    leave_room = cpus is None and not gpus
    if cpus is None and gpus:
        # Take no CPU where that would leave a GPU without its replica, or the pool with nothing.
        spare = [node.cpus - node.gpus for node in nodes]
        cpus = gpus if min(spare) >= 0 and max(spare) > 0 else 0
    elif cpus is None:
        # CPUs that others hold may never come free.
        free = int(ray.available_resources().get("CPU", 0))
        cpus = (
            max(1, min(free, max(node.cpus for node in present))) if free or not groups else largest
        )
    if not _fitting(nodes, Node(gpus, cpus)):
        raise FarmError(
            f"{label} asks for {cpus} CPUs, but no node for it has so many. Lower `cpus`."
        )
    fitting = max(1, _fitting(present, Node(gpus, cpus)))
    # Edited passes run while probes are fitted, so the pool keeps half of the node.
    intervener_cpus = max(1, cpus // 2) if leave_room else cpus
    return Placement(gpus, cpus, min(fitting, replicas or fitting), replicas, intervener_cpus)


def _node_types() -> list[Node]:
    """What the autoscaler may add. `ray up` leaves the cluster's configuration on its head."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = YAML(typ="safe").load(path) if path.is_file() else None
    types = (config or {}).get("available_node_types", {}).values()
    return [_node(each.get("resources", {})) for each in types if each.get("max_workers")]


def _node(resources: Any) -> Node:
    return Node(int(resources.get("GPU", 0)), int(resources.get("CPU", 0)))


def _fitting(nodes: Sequence[Node], replica: Node) -> int:
    return sum(
        min(has // need for has, need in zip(n, replica, strict=True) if need) for n in nodes
    )
