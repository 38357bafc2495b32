"""What a sweep will cost, worked out with no weights and no cluster."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import polars as pl
import polars.selectors as cs
import torch

from farm.api.resolve import ResolvedModel, resolve_models
from farm.api.sweep import Sweep
from farm.models.model import Model, Tuning
from farm.models.sizes import parameter_count, working_bytes
from farm.models.tokens import RoughTokenizer
from farm.pipeline.driver import advance
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.tuning import TuningPlan, has_master_weights
from farm.requests import Extract, FineTune, ProbeLayer, Rounds, Scope, Study, Tables
from farm.store.caches import read_answers
from farm.store.shards import Index, Shard
from farm.store.storage import MARKER, Storage, store_path

# After compression. A mean over tokens has all the digits of a float32.
BYTES_PER_VALUE = {"float32": 3.3, "float16": 1.9, "bfloat16": 1.4}
# A fit's candidates, directions, scores and metrics, as the demo has them.
FIT_BYTES_PER_CHANNEL = 150
GPU_BYTES = 0.9 * 80e9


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
    remark: str = ""


def plan(
    sweep: Sweep | Mapping[str, Any] | str | Path | None = None,
    *,
    store: str | Path | None = None,
    gpu: bool | None = None,
) -> pl.DataFrame:
    """Works out what a sweep will cost, with no weights and no cluster.

    `sweep` and `store` are as for `farm.run`. `gpu` says whether the cluster has GPUs; by default,
    it has if this machine has. Returns a row for each study and model.
    """
    sweep = Sweep.given(sweep)
    sweep.study_sql()  # It refuses SQL that a run would.
    storage = Storage(store_path(store or sweep.store))
    storage = Storage.open(storage.root) if storage.exists(MARKER) else storage
    planner, costs = _Planner(replace(storage, discards=False)), []
    has_gpus = torch.cuda.is_available() if gpu is None else gpu
    for resolved in resolve_models(sweep, planning=True):
        costs += [planner.cost(resolved.study, m, has_gpus, True) for m in resolved.helpers]
        costs += [planner.cost(resolved.study, m, has_gpus, False) for m in resolved.models]
    return pl.DataFrame(map(asdict, costs))


def with_total(costs: pl.DataFrame) -> pl.DataFrame:
    sums = costs.select(cs.integer() - cs.starts_with("gpu")).sum()
    total = sums.with_columns(study=pl.lit("all"))
    return pl.concat([costs, total], how="diagonal") if len(costs) > 1 else costs


class _NotComputedError(Exception):
    """A study has asked for a part of a result that only a real run has."""


class _PartialResult(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise _NotComputedError


class _Planner:
    """Follows a study's rounds as far as they do not depend on what is computed.

    It takes what it has counted as stored, so that work which studies share counts once.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._index = cache(lambda key: Index(storage, key))
        self._answers = cache(lambda key: read_answers(storage, key))

    def cost(self, study: Study, resolved: ResolvedModel, has_gpus: bool, is_survey: bool) -> Cost:
        gpus, scope = resolved.settings.gpus, Scope("", "", study.name)
        model = resolved.model(on_gpu=has_gpus if gpus is None else gpus > 0)
        cost, on_gpu = Cost(study.name, model.label, model.dtype), resolved.model(on_gpu=True)
        weights = parameter_count(model.checkpoint) * getattr(torch, on_gpu.weights_dtype).itemsize
        cost.gpu_bytes = weights + working_bytes(on_gpu)
        rounds = study.survey(model) if is_survey else study.rounds(scope, model)
        is_whole = self._follow(rounds, cost, resolved, model)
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

    def _follow(
        self, rounds: Rounds[Tables], cost: Cost, base: ResolvedModel, model: Model
    ) -> bool:
        """Adds each round to `cost`. Returns whether all of the model's work has been seen."""
        results: list[Any] | None = None
        fits, saw_last = set[int](), False
        with suppress(_NotComputedError):
            while results is None or all(result is not None for result in results):
                if not isinstance(requests := advance(rounds, results), Sequence):
                    return True
                results = []
                for request in requests:
                    if isinstance(request, FineTune):
                        tuning = TuningPlan.of(request, model, base.tokenizer)
                        model = self._fine_tune(cost, tuning, base.model(on_gpu=True).in_training())
                        cost.dtype = model.dtype
                        results.append(_PartialResult(model=model))
                    elif isinstance(request, Extract):
                        plan = ExtractionPlan(request, model, base.tokenizer)
                        self._extract(cost, request, plan, model)
                        saw_last |= request.is_last
                        results.append(_PartialResult(vectors=plan.vectors, rows=plan.rows))
                    elif isinstance(request, ProbeLayer):
                        fits.update(_fit_hashes(request))
                        cost.probes = len(fits)
                        results.append(request.placeholder)
        return saw_last

    def _fine_tune(self, cost: Cost, tuning: TuningPlan, on_gpu: Model) -> Model:
        if tuning.is_stored(self._storage):
            return tuning.result(self._storage, "").model
        cost.steps += tuning.schedule.steps
        if tuning.schedule.method == "full":
            in_float32 = 4 * parameter_count(on_gpu.checkpoint)
            cost.disk_bytes += in_float32
            # Gradients, AdamW's two moments, and any master weights.
            cost.gpu_bytes += (3 + has_master_weights(tuning.schedule, on_gpu)) * in_float32
        return replace(tuning.base, tuning=Tuning(tuning.schedule.method, "", tuning.key))

    def _extract(self, cost: Cost, request: Extract, plan: ExtractionPlan, model: Model) -> None:
        key = model.key
        index, answers = self._index(key), self._answers(key)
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
                BYTES_PER_VALUE[model.weights_dtype if at[-1] - at[0] == 1 else "float32"]
                for _, at in reads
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
