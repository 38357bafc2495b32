"""Serves each kind of request with what the store has, and with Ray for the rest."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from rich.filesize import decimal

from farm.cluster.actors import Extractor, Intervener
from farm.cluster.fleet import Fleet
from farm.cluster.placement import Placement
from farm.cluster.probe_pool import probe_in_pool
from farm.cluster.progress import Progress, Stage
from farm.cluster.tuning import tune
from farm.models.model import Model
from farm.models.passes import Pass
from farm.models.tokens import Tokenizer
from farm.pipeline.catalogue import Reads
from farm.pipeline.extraction import ExtractionPlan, ShardReceipt, ShardTask
from farm.pipeline.probing import LayerTask
from farm.pipeline.tuning import TuningPlan
from farm.requests import Extract, Extracted, FineTune, ProbeLayer, Tables, Tuned
from farm.store.answers import read_answers
from farm.store.claims import claim
from farm.store.folder import Folder
from farm.store.runs import Counts, write_tables
from farm.store.shards import Index


@dataclass(frozen=True)
class Subject:
    """A model, with all that it takes to run it."""

    model: Model
    tokenizer: Tokenizer
    placement: Placement
    samples: Sequence[Pass]
    """What each replica is checked on, against plain transformers."""


class _Holdings:
    """What the store holds of one model."""

    def __init__(self, folder: Folder, model_key: str) -> None:
        self.index = Index(folder, model_key)
        self.log_probs = read_answers(folder, model_key)


class RequestExecutor:
    def __init__(self, folder: Folder, run: str, progress: Progress) -> None:
        self.counts = Counts()
        self._folder = folder
        self._run = run
        self._progress = progress
        self._parts = count()
        self._holdings: dict[str, _Holdings] = {}
        self._fleets: dict[tuple[str, Stage], Fleet] = {}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def index(self, model: Model) -> Index:
        return self._holdings[model.key].index

    def commit(self, stamps: Mapping[str, str], tables: Tables) -> None:
        write_tables(self._folder, stamps, self._next_part(), tables)

    async def extract(self, subject: Subject, request: Extract, reads: Reads) -> Extracted:
        model = subject.model
        holdings = await self._holdings_of(model)
        stage: Stage = "intervene" if request.edits else "extract"
        role = Intervener if request.edits else Extractor
        placement = subject.placement.for_edits() if request.edits else subject.placement
        fleet = self._fleets.setdefault(
            (model.key, stage),
            Fleet(role, self._folder, model, subject.samples, placement, self._progress.say),
        )

        def on_done(task: ShardTask, receipt: ShardReceipt) -> None:
            if receipt.shard:
                holdings.index.add(receipt.shard)
            holdings.log_probs.update(receipt.log_probs)
            self.counts += Counts(tokens_computed=task.nodes, vectors_computed=task.vectors)
            self._progress.done(stage, task.nodes)

        async with fleet.reserved():
            plan = await asyncio.to_thread(ExtractionPlan, request, model, subject.tokenizer)
            async with fleet.turn:
                tasks = list(plan.tasks(holdings.index, holdings.log_probs))
                missing = sum(task.vectors for task in tasks)
                self.counts += Counts(vectors_reused=plan.vector_count - missing)
                if missing and any(each.pool == "each" for each in request.positions):
                    size = decimal(4 * missing * model.checkpoint.width)
                    self._progress.say(f"Every token: {missing:,} vectors, of at most {size}.")
                self._progress.expect(stage, sum(task.nodes for task in tasks))
                await fleet.run(tasks, on_done)
        reads.add(request, plan)
        return plan.result(holdings.log_probs)

    async def probe(self, model: Model, request: ProbeLayer[Any], stamps: Mapping[str, str]) -> Any:
        self._progress.expect("probe", 1)
        task = LayerTask.plan(request, (await self._holdings_of(model)).index)
        summary, counts = await probe_in_pool(self._folder, stamps, self._next_part(), task)
        self.counts += counts
        self._progress.done("probe", 1)
        return summary

    async def fine_tune(self, subject: Subject, request: FineTune) -> Tuned:
        plan = await asyncio.to_thread(TuningPlan.of, request, subject.model, subject.tokenizer)
        async with self._turns[plan.key]:
            steps = await tune(
                self._folder, plan, subject.samples, subject.placement, self._progress
            )
        self.counts += Counts(steps_trained=steps)
        return await asyncio.to_thread(plan.result, self._folder, request.label)

    async def _holdings_of(self, model: Model) -> _Holdings:
        async with self._turns[model.key]:
            if model.key not in self._holdings:
                await claim(self._folder, self._run, model.key, self._progress.say)
                self._holdings[model.key] = await asyncio.to_thread(
                    _Holdings, self._folder, model.key
                )
        return self._holdings[model.key]

    def _next_part(self) -> str:
        return f"{next(self._parts):06}"
