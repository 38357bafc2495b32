"""Refuses a store that would vanish with the job, or that some node cannot use."""

import secrets
from contextlib import suppress
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.cluster.placement import DEATHS
from farm.errors import FarmError
from farm.store.storage import Root, Storage


def refuse_scratch(store: Root) -> None:
    """A job's working directory is a copy that Ray deletes, with all that was written to it."""
    if isinstance(store, Path) and {"working_dir_files", "runtime_resources"} <= set(store.parts):
        raise FarmError(
            f"The store {store} would be deleted with the job's working directory. "
            "Give it an absolute path, or use s3://."
        )


def refuse_unreachable(store: Root) -> None:
    """Each node must see a fresh file and write over it. Later ones are checked at work."""
    here = ray.get_runtime_context().get_node_id() if isinstance(store, Path) else None
    nodes = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and {"CPU", "GPU"} & node["Resources"].keys()
    ]
    if not nodes:
        return
    folder = Storage(store, witness=f".{secrets.token_hex(8)}.tmp")
    folder.write_bytes(folder.witness)
    try:
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes)
        replies = [_touch.options(scheduling_strategy=place).remote(folder) for place in places]
        for node, reply in zip(nodes, replies, strict=True):
            with suppress(*DEATHS):
                if fault := ray.get(reply):
                    raise FarmError(f"On {node['NodeManagerHostname']}: {fault}")
    finally:
        folder.delete(folder.witness)


@ray.remote(num_cpus=0)
def _touch(folder: Storage) -> str | None:
    try:
        folder.seen().write_bytes(folder.witness)
    except FarmError as error:
        return str(error)
    return None
