"""Decides what each replica of a model holds, from what the cluster has or can grow to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ruamel.yaml import YAML

from farm.errors import FarmError
from farm.pipeline.resources import Placement, Resources

WORKER_DEATHS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)


def live_nodes() -> dict[str, Resources]:
    nodes = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: _parse_resources(node["Resources"]) for node in nodes}


def place(label: str, *, gpus: int | None, cpus: int | None, replicas: int | None) -> Placement:
    """Places a model: by default a replica on each GPU, or else on all the CPUs of each node."""
    present, addable = list(live_nodes().values()), _addable_nodes()
    most_gpus, most_cpus = map(max, zip(*present, *addable, strict=True))
    if not most_cpus:
        raise FarmError("The cluster has no CPU to fit probes on. Add a node that has.")
    if gpus is None:
        gpus = min(most_gpus, 1)
    if gpus > most_gpus:
        has = f"no node has more than {most_gpus}" if most_gpus else "the cluster has none"
        raise FarmError(f"{label} asks for {gpus} GPU(s), but {has}. Add them, or lower `gpus`.")
    spare_half = cpus is None and not gpus
    if cpus is None and gpus:
        cpus = 0
    elif cpus is None:
        # CPUs that others hold may never come free.
        free = int(ray.available_resources().get("CPU", 0))
        largest_present = max(node.cpus for node in present)
        cpus = max(1, min(free, largest_present)) if free or not addable else most_cpus
    if not _capacity(present + addable, Resources(gpus, cpus)):
        problem = f"{label} asks for {cpus} CPUs, but no node for it has so many."
        raise FarmError(f"{problem} Lower `cpus`.")
    # Writers share their cores with the probe pool, so beside a GPU they reserve none.
    resources = Resources(gpus, 0 if gpus else cpus)
    capacity = _capacity(present, resources)
    # Edited passes run while probes are fitted, so the pool keeps half of the node.
    for_edits = max(1, cpus // 2) if spare_half else cpus
    return Placement(resources, cpus, for_edits, min(capacity, replicas or capacity), replicas)


def _addable_nodes() -> list[Resources]:
    """Lists the nodes that the autoscaler may add, from the file that `ray up` leaves on a head."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = YAML(typ="safe").load(path) if path.is_file() else None
    types = (config or {}).get("available_node_types", {}).values()
    scalable = (node_type for node_type in types if node_type.get("max_workers"))
    return [_parse_resources(node_type.get("resources", {})) for node_type in scalable]


def _parse_resources(resources: Any) -> Resources:
    return Resources(int(resources.get("GPU", 0)), int(resources.get("CPU", 0)))


def _capacity(nodes: Sequence[Resources], replica: Resources) -> int:
    """Returns how many such replicas the nodes can hold."""
    sizes = (zip(node, replica, strict=True) for node in nodes)
    return sum(min(has // need for has, need in size if need) for size in sizes)
