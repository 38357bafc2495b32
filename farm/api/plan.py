"""What a sweep will cost, worked out with no weights and no cluster."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl
import polars.selectors as cs
import psutil
import torch

from farm.api.probe_memory import MemoryCheck
from farm.api.resolve import ResolvedModel, resolve_models
from farm.api.sweep import Sweep
from farm.models.model import Model
from farm.models.sizes import parameter_count, working_bytes
from farm.models.tokens import RoughTokenizer
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.parking import unparked
from farm.pipeline.probe_costs import ProbeMemory, probe_seconds
from farm.pipeline.tuning import TuningPlan, has_master_weights
from farm.prompts import tokens_by_vector
from farm.requests import Extract, ProbeLayer, Scope, Study
from farm.store.caches import read_answers
from farm.store.index import Index
from farm.store.shards import Shard
from farm.store.storage import MARKER, Storage, store_path

# After compression. A mean over tokens has all the digits of a float32.
BYTES_PER_VALUE = {"float32": 3.3, "float16": 1.9, "bfloat16": 1.4}
# A fit's candidates, directions, scores and metrics, as the demo has them.
FIT_BYTES_PER_CHANNEL = 150
GPU_BYTES = 0.9 * 80e9
# A second, from texts to stored vectors: on an H100 in bfloat16, and on a core in float32.
GPU_OPERATIONS, CORE_OPERATIONS = 4e14, 1e11
STEP_SECONDS = 0.02
CORES = psutil.cpu_count(logical=False) or 1


@dataclass
class Cost:
    """Of one study on one model. Tokens, vectors, steps and disk are those that the store lacks."""

    study: str
    model: str
    dtype: str
    tokens: int = 0
    edited_tokens: int = 0
    vectors: int = 0
    vectors_stored: int = 0
    probes: int = 0
    steps: int = 0
    disk_bytes: int = 0
    gpu_bytes: int = 0
    gpus_of_80gb: int = 0
    probe_ram_bytes: int = 0
    model_seconds: int = 0
    probe_core_seconds: int = 0
    remark: str = ""


def plan(
    sweep: Sweep | Mapping[str, Any] | str | Path | None = None,
    *,
    store: str | Path | None = None,
    gpu: bool | None = None,
    node_gb: float | None = None,
) -> pl.DataFrame:
    """Works out what a sweep will cost, with no weights and no cluster.

    `sweep` and `store` are as for `farm.run`. `gpu` says whether the cluster has GPUs; by default,
    it has if this machine has. A study whose probes need more memory than `node_gb` is refused;
    if neither is given, that is this machine's. Returns a row for each study and model.
    """
    sweep = Sweep.given(sweep)
    sweep.study_sql()  # It refuses SQL that a run would.
    storage = Storage(store_path(store or sweep.store))
    storage = Storage.open(storage.root) if storage.exists(MARKER) else storage
    has_gpus = torch.cuda.is_available() if gpu is None else gpu
    own_memory = psutil.virtual_memory().total if gpu is None else None
    node_bytes = node_gb * 1e9 if node_gb else own_memory
    planner, costs = _Planner(replace(storage, discards=False), has_gpus, node_bytes), []
    for resolved in resolve_models(sweep, planning=True, parks=True):
        with unparked(resolved.study):
            costs += [planner.cost(resolved.study, model, True) for model in resolved.helpers]
            costs += [planner.cost(resolved.study, model, False) for model in resolved.models]
    return pl.DataFrame(map(asdict, costs))


def with_total(costs: pl.DataFrame) -> pl.DataFrame:
    sums = costs.select(cs.integer() - cs.starts_with("gpu", "probe_ram")).sum()
    total = sums.with_columns(study=pl.lit("all"))
    return pl.concat([costs, total], how="diagonal") if len(costs) > 1 else costs


class _Planner:
    """Takes what it has counted as stored, so that work which studies share counts once."""

    def __init__(self, storage: Storage, has_gpus: bool, node_bytes: float | None) -> None:
        self.storage, self._has_gpus, self.node_bytes = storage, has_gpus, node_bytes
        self.index = cache(lambda key: Index(storage, key))
        self.answers = cache(lambda key: read_answers(storage, key))

    def cost(self, study: Study, resolved: ResolvedModel, is_survey: bool) -> Cost:
        gpus, scope = resolved.settings.gpus, Scope("", "", study.name)
        has_gpus = self._has_gpus if gpus is None else gpus > 0
        model = resolved.model(on_gpu=has_gpus)
        cost, on_gpu = Cost(study.name, model.label, model.dtype), resolved.model(on_gpu=True)
        parameters = parameter_count(model.checkpoint)
        weights = parameters * getattr(torch, on_gpu.weights_dtype).itemsize
        cost.gpu_bytes = weights + working_bytes(on_gpu)
        rounds = study.survey(model) if is_survey else study.rounds(scope, model)
        counter = _Counter(self, cost, on_gpu)
        others = {n: (o.model(on_gpu=has_gpus), o.tokenizer) for n, o in resolved.others.items()}
        is_whole = counter.follow(rounds, model, resolved.tokenizer, others)
        tokens = cost.tokens + cost.edited_tokens + 2 * counter.trained_tokens
        rate = GPU_OPERATIONS if has_gpus else CORE_OPERATIONS * (resolved.settings.cpus or CORES)
        cost.model_seconds = math.ceil(2 * parameters * tokens / rate + STEP_SECONDS * cost.steps)
        cost.probe_core_seconds = math.ceil(counter.probe_seconds)
        is_rough = isinstance(resolved.tokenizer, RoughTokenizer)
        remarks = {
            "It has no tokenizer, so tokens are a guess.": is_rough,
            model.checkpoint.padding_remark: _is_padded(model),
            "Its rows are picked later, and may add to this.": study.helpers and not is_survey,
            "Rounds that depend on results are not counted.": not is_whole,
        }
        cost.remark = " ".join(remark for remark, applies in remarks.items() if applies)
        if cost.vectors:
            cost.disk_bytes += cost.probes * FIT_BYTES_PER_CHANNEL * model.checkpoint.width
        cost.gpus_of_80gb = 2 ** max(0, math.ceil(math.log2(cost.gpu_bytes / GPU_BYTES)))
        return cost


class _Counter(MemoryCheck):
    """Adds each request of one study on one model to its cost."""

    def __init__(self, planner: _Planner, cost: Cost, on_gpu: Model) -> None:
        super().__init__(cost.study, planner.node_bytes)
        self._planner, self._cost, self._on_gpu = planner, cost, on_gpu
        self._fits: set[int] = set()
        self.trained_tokens = self.probe_seconds = 0.0

    def fine_tune(self, plan: TuningPlan) -> Model:
        cost, storage, schedule = self._cost, self._planner.storage, plan.schedule
        cost.dtype = plan.base.dtype
        if plan.is_stored(storage):
            return plan.result(storage, "").model
        cost.steps += schedule.steps
        self.trained_tokens += (
            schedule.steps * schedule.batch * fmean(len(p.tokens) for p in plan.rows)
        )
        if schedule.method == "full":
            in_float32 = 4 * parameter_count(plan.base.checkpoint)
            cost.disk_bytes += in_float32
            # Gradients, AdamW's two moments, and any master weights.
            copies = 3 + has_master_weights(schedule, self._on_gpu.in_training())
            cost.gpu_bytes += copies * in_float32
        return super().fine_tune(plan)

    def probe(self, request: ProbeLayer[Any], model: Model) -> None:
        super().probe(request, model)
        cost, width = self._cost, model.checkpoint.width
        self._fits.update(_fit_hashes(request))
        cost.probes = len(self._fits)
        cost.probe_ram_bytes = max(cost.probe_ram_bytes, ProbeMemory.of(request, width).expected)
        self.probe_seconds += probe_seconds(request, width)

    def extract(self, request: Extract, plan: ExtractionPlan, model: Model) -> None:
        cost, key = self._cost, model.key
        index, answers = self._planner.index(key), self._planner.answers(key)
        tasks = list(plan.tasks(index, answers))
        missing, tokens = sum(task.vectors for task in tasks), sum(task.nodes for task in tasks)
        if _is_padded(model):
            tokens = sum(len(p.tokens) for task in tasks for p in task.passes)
        cost.vectors += missing
        cost.vectors_stored += plan.vector_count - missing
        if request.edits:
            cost.edited_tokens += tokens
        else:
            cost.tokens += tokens
        for task in tasks:
            reads = [(p.key(key, span), span) for p in task.passes for span in p.reads]
            index.add(Shard("", [key for key, _ in reads], task.layers))
            answers.update((p.key(key, span), 0) for p in task.passes for span in p.answers)
            per_channel = sum(
                BYTES_PER_VALUE[model.weights_dtype if tokens == 1 else "float32"]
                for _, read in reads
                for tokens in tokens_by_vector(read)
            )
            cost.disk_bytes += int(per_channel * len(task.layers) * model.checkpoint.width)


def _fit_hashes(request: ProbeLayer[Any]) -> Iterator[int]:
    """Tells fits apart, as one that a later round asks for again is reused."""
    for fit in request.fits.values():
        vectors = request.slices[fit.sides[0]]
        vectors = vectors if fit.rows is None else vectors.take(fit.rows)
        yield hash((request.layer, repr(fit.fitter), fit.labels, vectors))


def _is_padded(model: Model) -> bool:
    """Tells whether each prompt is computed whole, whatever it shares with others."""
    return model.backend == "transformers" and not model.checkpoint.has_trees
