"""Runs a corpus on Ray: CPU tasks survey its files, and the model pool scores their parts."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import ray

from farm.cluster.nodes import WORKER_DEATHS, installed_version, require_version
from farm.cluster.pools import Pools
from farm.cluster.worker_protocol import ReplicaSpec
from farm.cluster.workers import RayWorker
from farm.corpus.parts import PartTask
from farm.corpus.survey import Layout, Survey, survey
from farm.data.input_file import InputFile
from farm.errors import FarmError, first_line
from farm.exported.reading import Reading

# A worker's imports take longer than reading so much here.
SMALL_BYTES = 2**27


@ray.remote(num_cpus=1, max_retries=2)
def _survey(
    name: str, file: InputFile, readings: Sequence[Reading], layout: Layout, version: str
) -> Survey | FarmError:
    try:
        require_version(version)
        return survey(name, file, readings, layout)
    except FarmError as error:
        return error


def survey_files(
    pools: Pools, files: Mapping[str, InputFile], readings: Sequence[Reading], layout: Layout
) -> dict[str, Survey]:
    if len(files) == 1 or sum(file.stamp()[0] for file in files.values()) < SMALL_BYTES:
        return {name: survey(name, file, readings, layout) for name, file in files.items()}
    remote = _survey.options(label_selector=pools.nodes.selector()).remote
    shared = ray.put(readings), layout, installed_version()
    replies = {name: remote(name, file, *shared) for name, file in files.items()}

    async def gather() -> dict[str, Survey]:
        surveys = {}
        for name, reply in replies.items():
            try:
                found = await reply
            except WORKER_DEATHS as error:
                raise FarmError(
                    f"The worker that read {name} died ({first_line(error)})."
                ) from error
            if isinstance(found, FarmError):
                raise found
            surveys[name] = found
        return surveys

    return pools.wait_for(gather)


def score_parts(
    pools: Pools, spec: ReplicaSpec, tasks: Sequence[PartTask]
) -> dict[str, Counter[str]]:
    """Commits each part, and gives its counts."""
    counts: dict[str, Counter[str]] = {}
    in_order: dict[RayWorker, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def score(task: PartTask, worker: RayWorker) -> None:
        async with in_order[worker]:
            ticket = await worker.call("start_part", spec.storage, spec.model, task)
        counts[task.name] = await worker.call("receipt", ticket)
        for note in await worker.call("notes"):
            pools.progress.say_once(note)
        pools.progress.done("score", len(task.rows))

    pools.progress.expect("score", sum(len(task.rows) for task in tasks))
    pools.wait_for(partial(pools.models.run, spec, [partial(score, task) for task in tasks]))
    return counts
