"""Serves each kind of request with what the store has, and with Ray for the rest."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from rich.filesize import decimal

from farm.cluster.pools import Pools
from farm.cluster.probe_pool import Priority, Scorers
from farm.cluster.progress import Progress, Stage
from farm.cluster.worker_protocol import Remainder, ReplicaSpec, WorkerDiedError
from farm.cluster.workers import RayWorker
from farm.models.model import Model
from farm.pipeline.driver import StudyJob
from farm.pipeline.extraction import ExtractionPlan, ShardTask
from farm.pipeline.fit_batches import BatchTask, FitBatch, plan_batches
from farm.pipeline.probe_costs import ProbeMemory, probe_seconds
from farm.pipeline.probing import LayerTask
from farm.pipeline.token_keys import adopt_sequences
from farm.pipeline.tuning import TuningPlan
from farm.requests import Extract, Extracted, FineTune, ProbeLayer, Request, Tuned
from farm.store import leases
from farm.store.caches import read_answers
from farm.store.index import Index
from farm.store.runs import Counts
from farm.store.storage import Storage
from farm.store.tables import PartWriter


class _ModelCache:
    """The vectors and log-probabilities that the store holds of one model."""

    def __init__(self, storage: Storage, model_key: str) -> None:
        self.index = Index(storage, model_key)
        self.log_probs = read_answers(storage, model_key)


class RequestExecutor:
    def __init__(self, storage: Storage, run: str, pools: Pools) -> None:
        self._counts = Counts(model_loads=-pools.models.loads)
        self._storage, self._run = storage, run
        self._pools, self._progress = pools, pools.progress
        self._caches: dict[str, _ModelCache] = {}
        self._locks: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def counts(self) -> Counts:
        return self._counts + Counts(model_loads=self._pools.models.loads)

    def index(self, model: Model) -> Index:
        return self._caches[model.key].index

    async def extract(self, job: StudyJob, request: Extract) -> Extracted:
        job = job.running(request)
        model, role = job.model, "Intervener" if request.edits else "Extractor"
        stage: Stage = "intervene" if request.edits else "extract"
        placement = job.placement.for_edits() if request.edits else job.placement
        cache = await self._cache_of(model)
        plan = await asyncio.to_thread(ExtractionPlan, request, model, job.tokenizer)

        has_sequences = any(position.pool == "each" for position in request.positions)

        def lacking() -> list[ShardTask]:
            tasks = list(plan.tasks(cache.index, cache.log_probs))
            if has_sequences and adopt_sequences(self._storage, model.key, cache.index, tasks):
                return list(plan.tasks(cache.index, cache.log_probs))
            return tasks

        async def launch(task: ShardTask, worker: RayWorker) -> Remainder:
            ticket, notes = await worker.call("launch", task)
            _pass_on(self._progress, model, notes)
            return partial(record, task, worker, ticket)

        async def record(task: ShardTask, worker: RayWorker, ticket: int) -> None:
            receipt = await worker.call("receipt", ticket)
            for shard in receipt.shards:
                cache.index.add(shard)
            cache.log_probs.update(receipt.log_probs)
            self._counts += Counts(tokens_computed=task.nodes, vectors_computed=task.vectors)
            self._progress.done(stage, task.nodes)

        # The next request then sees what this one has stored. One that needs other resources does
        # not wait, as its job may hold those that this one needs.
        async with self._locks[model.key, stage, placement.resources]:
            tasks = await asyncio.to_thread(lacking)
            missing = sum(task.vectors for task in tasks)
            self._counts += Counts(vectors_reused=plan.vector_count - missing)
            if missing and has_sequences:
                size = decimal(4 * missing * model.checkpoint.width)
                self._progress.say(f"Every token: {missing:,} vectors, of at most {size}.")
            self._progress.expect(stage, sum(task.nodes for task in tasks))
            if tasks and placement.resources.gpus and not request.edits:
                self._pools.probes.warm_up()
            spec = ReplicaSpec(role, self._storage, model, job.check_prompts, placement)
            await self._pools.models.run(spec, [partial(launch, task) for task in tasks])
        return await asyncio.to_thread(plan.result, cache.log_probs)

    async def probe(
        self,
        job: StudyJob,
        request: ProbeLayer[Any],
        writer: PartWriter,
        priority: Priority,
        scorers: Scorers,
    ) -> Any:
        self._progress.expect("probe", 1)
        model, plan = job.model, partial(LayerTask.plan, request, await self._index_of(job))
        cost = probe_seconds(request, model.checkpoint.width)
        memory = ProbeMemory.of(request, model.checkpoint.width).expected
        run = partial(self._pools.probes.run, cost=cost, memory=memory, priority=priority)
        summary, counts = await run(writer, plan, scorers)
        self._counts += counts
        self._progress.done("probe", 1)
        return summary

    async def fit_batches(
        self, job: StudyJob, requests: Sequence[Request[Any]]
    ) -> dict[FitBatch, BatchTask]:
        """Plans the batches of a round that the job's GPUs should fit, and that are not stored."""
        if not job.fits_on_gpus or not any(isinstance(r, ProbeLayer) for r in requests):
            return {}
        index = await self._index_of(job)

        def plan() -> dict[FitBatch, BatchTask]:
            batches = plan_batches(requests, job.model.checkpoint.width)
            return {b: task for b in batches if (task := b.task(self._storage, index))}

        return await asyncio.to_thread(plan)

    async def fit(
        self,
        job: StudyJob,
        tasks: Mapping[FitBatch, BatchTask],
        done: Mapping[FitBatch, asyncio.Event],
    ) -> None:
        async def fit(batch: FitBatch, worker: RayWorker) -> None:
            cores = worker.cores(job.placement)
            count, notes = await worker.call("fit", self._storage, tasks[batch], cores)
            _pass_on(self._progress, job.model, notes)
            # The layers' own tasks will count them as reused.
            self._counts += Counts(probes_fitted=count, probes_reused=-count)
            done[batch].set()

        needs = self._storage, job.model, job.check_prompts, job.placement
        spec = ReplicaSpec("Fitter", *needs, needs_weights=False)
        await self._pools.models.run(spec, [partial(fit, batch) for batch in tasks])

    async def fine_tune(self, job: StudyJob, request: FineTune) -> Tuned:
        storage, placement = self._storage, job.placement
        plan = await asyncio.to_thread(TuningPlan.of, request, job.model, job.tokenizer)
        async with self._locks[plan.key, placement.resources]:
            if not await asyncio.to_thread(plan.is_stored, storage):
                self._progress.expect("fine-tune", plan.schedule.steps)
                task = _TuningTask(storage, plan, self._progress)
                model = plan.base.in_training()
                spec = ReplicaSpec("Trainer", storage, model, job.check_prompts, placement)
                await self._pools.models.run(spec, [task])
                self._counts += Counts(steps_trained=task.steps_taken)
        return await asyncio.to_thread(plan.result, storage, request.label)

    async def _index_of(self, job: StudyJob) -> Index:
        own, *others = [(await self._cache_of(j.model)).index for j in (job, *job.others.values())]
        return own.joined(others) if others else own

    async def _cache_of(self, model: Model) -> _ModelCache:
        async with self._locks[key := model.key]:
            if key not in self._caches:
                await leases.acquire(self._storage, self._run, key, self._progress.say)
                self._caches[key] = await asyncio.to_thread(_ModelCache, self._storage, key)
        return self._caches[key]


def _pass_on(progress: Progress, model: Model, notes: list[str]) -> None:
    for note in notes:
        progress.say_once(f"{model.checkpoint.source}: {note}")


class _TuningTask:
    """Runs a fine-tune in the model pool. If its worker dies, the next resumes the last save."""

    def __init__(self, storage: Storage, plan: TuningPlan, progress: Progress) -> None:
        self.steps_taken = 0
        self._storage, self._plan, self._progress = storage, plan, progress
        self._reached = 0

    async def __call__(self, worker: RayWorker) -> None:
        plan, before = self._plan, self._reached
        # An earlier worker may have died just after its commit.
        if await asyncio.to_thread(plan.is_stored, self._storage):
            return
        try:
            step = await worker.call("start_tuning", plan)
            while step < plan.schedule.steps:
                earlier, (step, notes) = step, await worker.call("train")
                _pass_on(self._progress, plan.base, notes)
                self.steps_taken += step - earlier
                self._progress.done("fine-tune", max(0, step - self._reached))
                self._reached = max(step, self._reached)
        except WorkerDiedError as error:
            error.after_progress = self._reached > before
            raise
