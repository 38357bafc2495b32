"""Decides what each replica of a model holds, from what the cluster has or can grow to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ruamel.yaml import YAML

from farm.errors import FarmError
from farm.pipeline.resources import Placement, Room

DEATHS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)


def live_nodes() -> dict[str, Room]:
    return {node["NodeID"]: _node(node["Resources"]) for node in ray.nodes() if node["Alive"]}


def place(label: str, *, gpus: int | None, cpus: int | None, replicas: int | None) -> Placement:
    """By default, a replica for each GPU; without GPUs, one for each node, on all of its CPUs."""
    present = list(live_nodes().values())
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
        cpus = 0
    elif cpus is None:
        # CPUs that others hold may never come free.
        free = int(ray.available_resources().get("CPU", 0))
        cpus = (
            max(1, min(free, max(node.cpus for node in present))) if free or not groups else largest
        )
    if not _fitting(nodes, Room(gpus, cpus)):
        raise FarmError(
            f"{label} asks for {cpus} CPUs, but no node for it has so many. Lower `cpus`."
        )
    # Writers share their cores with the probe pool, so beside a GPU they take no room.
    room = Room(gpus, 0 if gpus else cpus)
    fitting = _fitting(present, room)
    # Edited passes run while probes are fitted, so the pool keeps half of the node.
    for_edits = max(1, cpus // 2) if leave_room else cpus
    return Placement(room, cpus, for_edits, min(fitting, replicas or fitting), replicas)


def _node_types() -> list[Room]:
    """What the autoscaler may add. `ray up` leaves the cluster's configuration on its head."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = YAML(typ="safe").load(path) if path.is_file() else None
    types = (config or {}).get("available_node_types", {}).values()
    return [_node(each.get("resources", {})) for each in types if each.get("max_workers")]


def _node(resources: Any) -> Room:
    return Room(int(resources.get("GPU", 0)), int(resources.get("CPU", 0)))


def _fitting(nodes: Sequence[Room], replica: Room) -> int:
    return sum(
        min(has // need for has, need in zip(n, replica, strict=True) if need) for n in nodes
    )
