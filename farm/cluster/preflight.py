"""Refuses a store that would vanish with the job, or that some node cannot use."""

import secrets
from contextlib import suppress
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.cluster.nodes import WORKER_DEATHS, Nodes
from farm.errors import FarmError
from farm.store.storage import Root, Storage


def refuse_scratch(store: Root) -> None:
    """Refuses a store in a job's working directory, which Ray deletes with all that is in it."""
    if isinstance(store, Path) and {"working_dir_files", "runtime_resources"} <= set(store.parts):
        raise FarmError(
            f"The store {store} would be deleted with the job's working directory. "
            "Give it an absolute path, or use s3://."
        )


def refuse_unreachable(store: Root, cluster: Nodes) -> None:
    """Checks that each node sees a fresh file and can write it. Later nodes are checked at work."""
    here = ray.get_runtime_context().get_node_id() if isinstance(store, Path) else None
    others = (node for node in cluster.records() if node["NodeID"] != here)
    nodes = [node for node in others if {"CPU", "GPU"} & node["Resources"].keys()]
    if not nodes:
        return
    storage = Storage(store, sentinel=f".{secrets.token_hex(8)}.tmp")
    storage.write_bytes(storage.sentinel)
    try:
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes)
        replies = [_touch.options(scheduling_strategy=place).remote(storage) for place in places]
        for node, reply in zip(nodes, replies, strict=True):
            with suppress(*WORKER_DEATHS):
                if fault := ray.get(reply):
                    raise FarmError(f"On {node['NodeManagerHostname']}: {fault}")
    finally:
        storage.delete(storage.sentinel)


@ray.remote(num_cpus=0)
def _touch(storage: Storage) -> str | None:
    try:
        storage.require_visible().write_bytes(storage.sentinel)
    except FarmError as error:
        return str(error)
    return None
