"""The cluster's nodes: those that are up, those that may be added, and those that are left out."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML

from farm.errors import FarmError, first_line
from farm.pipeline.resources import Resources

NODE_LABEL = "ray.io/node-id"
WORKER_DEATHS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)


@cache
def installed_version() -> str:
    """Names this process's probe-farm. Two checkouts of one version differ by their source."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return f"{version('probe-farm')}+{source[:8]}"


def require_version(expected: str) -> None:
    """Guards a worker, since a node can join and be given work before it has been checked."""
    if installed_version() != expected:
        raise ImportError(f"it has {installed_version()}")


class Nodes:
    """Any thread may call it."""

    def __init__(self, say: Callable[[str], None] = print) -> None:
        self.left_out: Mapping[str, Resources] = {}
        """The nodes whose probe-farm is missing, or is not the driver's."""
        self._say, self._checked, self._lock = say, set[str](), Lock()

    def records(self) -> list[Any]:
        """Gives Ray's record of each node that can be used."""
        return [n for n in ray.nodes() if n["Alive"] and n["NodeID"] not in self.left_out]

    def live(self) -> dict[str, Resources]:
        return {node["NodeID"]: _parse(node["Resources"]) for node in self.records()}

    def addable(self) -> list[Resources]:
        return [*map(_parse, _addable())]

    def most_memory(self) -> int | None:
        """Gives the most that a probe task could reserve on any node.

        It is None if a node type states none, as no autoscaler would add that type for such a task.
        """
        nodes = [*(node["Resources"] for node in self.records()), *_addable()]
        sizes = [int(node.get("memory", 0)) for node in nodes if node.get("CPU")]
        return max(sizes) if sizes and all(sizes) else None

    def selector(self, avoided: Iterable[str] = ()) -> dict[str, str]:
        """Gives a label selector for all nodes but those left out and those `avoided`."""
        for kind in Resources._fields if self.left_out else ():
            had, has = (
                any(getattr(node, kind) for node in nodes.values())
                for nodes in (self.left_out, self.live())
            )
            if had and not has:
                raise FarmError(
                    f"No node with {kind[:3].upper()}s has probe-farm {installed_version()}. "
                    "Install it on every node, and start Ray from that environment."
                )
        names = ",".join([*self.left_out, *avoided])
        return {NODE_LABEL: f"!in({names})"} if names else {}

    def check_new(self, skipped: str | None = None) -> None:
        """Asks each new node for its version, and leaves out any that differ."""
        with self._lock:
            new = [
                node
                for node in self.records()
                if node["NodeID"] not in {*self._checked, skipped}
                and any(_parse(node["Resources"]))
            ]
            check = ray.remote(num_cpus=0, max_retries=0)(require_version)
            places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in new)
            replies = [
                check.options(scheduling_strategy=p).remote(installed_version()) for p in places
            ]
            for node, reply in zip(new, replies, strict=True):
                try:
                    ray.get(reply)
                except (*WORKER_DEATHS, ray.exceptions.TaskUnschedulableError):
                    continue
                except ray.exceptions.RayError as error:
                    self._leave_out(node, getattr(error, "cause", error))
                self._checked.add(node["NodeID"])

    def _leave_out(self, node: Any, cause: BaseException) -> None:
        self.left_out = {**self.left_out, node["NodeID"]: _parse(node["Resources"])}
        reason = first_line(cause) if type(cause) is ImportError else "it lacks that version"
        self._say(
            f"Node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) is left out, as "
            f"the driver has probe-farm {installed_version()} and {reason}."
        )


def _addable() -> list[Any]:
    """Lists the nodes that the autoscaler may add, from the file that `ray up` leaves on a head."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = YAML(typ="safe").load(path) if path.is_file() else None
    types = (config or {}).get("available_node_types", {}).values()
    return [node_type.get("resources", {}) for node_type in types if node_type.get("max_workers")]


def _parse(resources: Any) -> Resources:
    return Resources(int(resources.get("GPU", 0)), int(resources.get("CPU", 0)))
