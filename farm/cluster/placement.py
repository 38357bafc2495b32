"""Decides what each replica of a model holds, from what the cluster has."""

from dataclasses import dataclass, replace

import ray

from farm.errors import FarmError


@dataclass(frozen=True)
class Placement:
    gpus: int
    cpus: int
    """A replica runs as many threads, and at least one."""
    replicas: int
    intervener_cpus: int

    def for_edits(self) -> "Placement":
        return replace(self, cpus=self.intervener_cpus, replicas=1)


def place(label: str, *, gpus: int | None, cpus: int | None, replicas: int | None) -> Placement:
    """By default, a replica for each GPU; without GPUs, one for each node, on all of its CPUs."""
    nodes = [
        (int(node["Resources"].get("GPU", 0)), int(node["Resources"].get("CPU", 0)))
        for node in ray.nodes()
        if node["Alive"]
    ]
    all_gpus, all_cpus = map(sum, zip(*nodes, strict=True))
    if not all_cpus:
        raise FarmError("The cluster has no CPU to fit probes on. Add a node that has.")
    if gpus is None:
        gpus = min(all_gpus, 1)
    if gpus > all_gpus:
        raise FarmError(
            f"{label} asks for a GPU, but the cluster has none. Add one, or set `gpus: 0`."
        )
    leave_room = cpus is None and not gpus
    if cpus is None and gpus:
        # Take no CPU where that would leave a GPU without its replica, or the pool with nothing.
        cpus = int(all_cpus > all_gpus and all(has >= gpu for gpu, has in nodes))
    elif cpus is None:
        # CPUs that others hold may never come free.
        free = int(ray.available_resources().get("CPU", 0))
        cpus = max(1, min(free, max(has for _, has in nodes)))
    fitting = sum(
        min(has // need for has, need in zip(node, (gpus, cpus), strict=True) if need)
        for node in nodes
    )
    if not fitting:
        raise FarmError(
            f"{label} asks for {cpus} CPUs, but no node for it has so many. Lower `cpus`."
        )
    # Edited passes run while probes are fitted, so the pool keeps half of the node.
    intervener_cpus = max(1, cpus // 2) if leave_room else cpus
    return Placement(gpus, cpus, min(fitting, replicas or fitting), intervener_cpus)
