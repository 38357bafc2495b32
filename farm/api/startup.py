"""The start of a run. Ray, a worker and its weights come up while the input is read and checked."""

import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from threading import Thread
from typing import TYPE_CHECKING, Any, TypeVar

from farm.api.sweep import ModelSettings, Sweep
from farm.cluster.connection import connected
from farm.cluster.nodes import Nodes
from farm.cluster.placement import place
from farm.cluster.pools import Pools, open_pools
from farm.errors import FarmError
from farm.pipeline.resources import Placement
from farm.store.runs import read_runs
from farm.store.storage import Root, Storage
from farm.util.garbage_collector import rare_collections

if TYPE_CHECKING:
    from farm.api.resolve import ResolvedModel, ResolvedStudy
    from farm.pipeline.driver import StudyJob
    from farm.requests import Study

Result = TypeVar("Result")
Requirements = tuple[int | None, ...]
Placements = dict[Requirements, Placement]

# With its imports done, as in a notebook, a process finds most mistakes before Ray need start.
HEAD_START_SECONDS = 0.25
CORES_TO_WARM = 4


@contextmanager
def start_run(
    sweep: Sweep, root: Root, address: str | None
) -> Iterator[tuple[Pools, list["StudyJob"]]]:
    """Gives the pools and the sweep's jobs, once the input has no mistake."""
    reader = _InputReader(sweep)
    if reader.is_warm and wait([reader.validated], HEAD_START_SECONDS).done:
        reader.validated.result()
    with rare_collections(), connected(address), open_pools() as pools:
        try:
            placements = _place_all(sweep, pools.nodes)
        except FarmError:
            reader.result(reader.validated)  # A mistake in the input is told first.
            raise
        placement = next(iter(placements.values()))
        # On a cluster that must grow first, a node is paid for only once there is work for it.
        if _has_finished(sweep, root):
            pools.probes.warm_up(CORES_TO_WARM)  # It will likely need no model.
        elif placement.replicas:
            pools.start_worker(placement)
            _preload(pools, reader.result(reader.resolved), placement, Storage(root))
        studies = reader.result(reader.validated)
        jobs = [_job(s.study, m, placements, is_survey=False) for s in studies for m in s.models]
        jobs += [_job(s.study, h, placements, is_survey=True) for s in studies for h in s.helpers]
        yield pools, jobs


class _InputReader:
    """Imports, reads and tokenises on a thread, as Ray must be started from the main one."""

    def __init__(self, sweep: Sweep) -> None:
        self.is_warm = "transformers" in sys.modules
        self.resolved: Future[ResolvedStudy] = Future()
        self.validated: Future[list[ResolvedStudy]] = Future()
        Thread(target=self._read, args=[sweep], daemon=True).start()

    def result(self, stage: Future[Result]) -> Result:
        # Polars has SIGINT restart a wait, so one with no timeout would never see Ctrl-C.
        either: list[Future[Any]] = [stage, self.validated]
        while not wait(either, 0.2, FIRST_COMPLETED).done:
            pass
        if not stage.done():
            self.validated.result()
        return stage.result()

    def _read(self, sweep: Sweep) -> None:
        try:
            from farm.api.resolve import resolve_models

            self.validated.set_result(
                resolve_models(sweep, parks=True, before_tokenising=self.resolved.set_result)
            )
        except BaseException as error:
            self.validated.set_exception(error)


def _has_finished(sweep: Sweep, root: Root) -> bool:
    settings = sweep.model_dump_json()
    return any(r.status == "finished" and r.settings == settings for r in read_runs(Storage(root)))


def _place_all(sweep: Sweep, nodes: Nodes) -> Placements:
    """Places the first job's model first, while no worker has started and free CPUs are known."""
    used = (m for s in sweep.studies for m in sweep.models if s.only is None or m.label in s.only)
    placements: Placements = {}
    for given in [*used, ModelSettings(name="helper")]:
        if (needs := _requirements(given)) not in placements:
            gpus, cpus, replicas = needs
            placements[needs] = place(nodes, given.label, gpus=gpus, cpus=cpus, replicas=replicas)
    return placements


def _requirements(given: ModelSettings) -> Requirements:
    return given.gpus, given.cpus, given.replicas


def _preload(pools: Pools, first: "ResolvedStudy", placement: Placement, storage: Storage) -> None:
    """Loads the first job's weights, unless the store may have all that they would give."""
    study, model = first.study, first.models[0].model(on_gpu=placement.resources.gpus > 0)
    results = "finetunes" if study.fine_tunes else f"activations/{model.key}"
    # Helpers run first, and vLLM must know its longest prompt.
    if model.backend == "vllm" or first.helpers or storage.entries(results):
        return
    pools.preload(model.in_training() if study.fine_tunes else model, placement)


def _job(
    study: "Study", resolved: "ResolvedModel", placements: Placements, is_survey: bool
) -> "StudyJob":
    from farm.models.reference import CheckPrompts
    from farm.pipeline.driver import StudyJob

    placement = placements[_requirements(resolved.settings)]
    model = resolved.model(on_gpu=placement.resources.gpus > 0)
    check_prompts = CheckPrompts.of(resolved.check_encodings, model.checkpoint)
    tokenizer, tokens = resolved.tokenizer, resolved.tokens
    others = {n: _job(study, other, placements, is_survey) for n, other in resolved.others.items()}
    return StudyJob(study, model, tokenizer, placement, check_prompts, is_survey, tokens, others)
