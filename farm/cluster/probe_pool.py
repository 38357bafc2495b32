"""The pool of CPU workers: a Ray task for each layer."""

import asyncio
from collections.abc import Mapping
from typing import Any

import ray
import torch

from farm.cluster.placement import DEATHS
from farm.errors import FarmError, first_line
from farm.pipeline.probing import LayerTask, probe_layer
from farm.requests import Summary
from farm.store.folder import Folder
from farm.store.runs import Counts


@ray.remote(num_cpus=1, max_retries=2)
def _probe(folder: Folder, stamps: Mapping[str, str], part: str, task: LayerTask[Any]) -> Any:
    torch.set_num_threads(1)
    return probe_layer(folder.seen(), stamps, part, task)


async def probe_in_pool(
    folder: Folder, stamps: Mapping[str, str], part: str, task: LayerTask[Summary]
) -> tuple[Summary, Counts]:
    pending = _probe.remote(folder, stamps, part, task)
    try:
        result: tuple[Summary, Counts] = await pending
    except asyncio.CancelledError:
        ray.cancel(pending, force=True)
        raise
    except DEATHS as error:
        raise FarmError(
            f"The probe worker for layer {task.layer} died each time ({first_line(error)}). "
            "Check its memory; a new run keeps what is finished."
        ) from error
    return result
