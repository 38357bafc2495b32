"""Decides what each replica of a model holds, from what the cluster has or can grow to."""

from collections.abc import Iterable

import ray

from farm.cluster.nodes import Nodes
from farm.errors import FarmError
from farm.pipeline.resources import Placement, Resources


def place(
    nodes: Nodes, label: str, *, gpus: int | None, cpus: int | None, replicas: int | None
) -> Placement:
    """Places a model: by default a replica on each GPU, or else on all the CPUs of each node."""
    nodes.selector()  # It refuses a cluster whose CPUs or GPUs are all left out.
    present, addable = list(nodes.live().values()), nodes.addable()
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
    if not capacity(present + addable, Resources(gpus, cpus)):
        problem = f"{label} asks for {cpus} CPUs, but no node for it has so many."
        raise FarmError(f"{problem} Lower `cpus`.")
    # Writers share their cores with the probe pool, so beside a GPU they reserve none.
    resources = Resources(gpus, 0 if gpus else cpus)
    room = capacity(present, resources)
    # Edited passes run while probes are fitted, so the pool keeps half of the node.
    for_edits = max(1, cpus // 2) if spare_half else cpus
    return Placement(resources, cpus, for_edits, min(room, replicas or room), replicas)


def capacity(nodes: Iterable[Resources], replica: Resources) -> int:
    """Returns how many such replicas the nodes can hold."""
    sizes = (zip(node, replica, strict=True) for node in nodes)
    return sum(min(has // need for has, need in size if need) for size in sizes)
