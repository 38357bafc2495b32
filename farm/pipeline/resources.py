"""The GPUs and CPUs that a model's replicas take."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Resources(NamedTuple):
    """What a node has, or what a worker takes of one."""

    gpus: int
    cpus: int


@dataclass(frozen=True)
class Placement:
    resources: Resources
    cpus: int
    """The cores that a replica computes or writes on. Beside GPUs, 0 is their share of the node."""
    cpus_for_edits: int
    replicas: int
    """Those that the nodes which are up could hold, within `most_replicas`."""
    most_replicas: int | None

    def for_edits(self) -> "Placement":
        return replace(self, cpus=self.cpus_for_edits)
