"""What a sweep will cost, worked out with no weights and no cluster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs
import torch

from farm.api.resolve import ResolvedModel, resolve_models
from farm.api.sweep import Sweep
from farm.models.model import Model, Tuning
from farm.models.sizes import parameter_count, working_bytes
from farm.models.tokens import RoughTokenizer
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.tuning import TuningPlan, has_masters
from farm.requests import Extract, FineTune, Forecast, Request
from farm.store.answers import read_answers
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
    """A row for each study and model. `gpu` says if the cluster has any; by default, as here."""
    sweep = Sweep.given(sweep)
    folder = Storage(store_path(store or sweep.store))
    opened = Storage.open(folder.root) if folder.exists(MARKER) else folder
    planner = _Planner(replace(opened, discards=False))
    has_gpus, costs = torch.cuda.is_available() if gpu is None else gpu, []
    for role in resolve_models(sweep, planning=True):
        study = role.study
        for found in (*role.helpers, *role.models):
            model = found.model(
                on_gpu=has_gpus if found.settings.gpus is None else found.settings.gpus > 0
            )
            is_helper = any(found is helper for helper in role.helpers)
            forecast = (
                Forecast(next(study.survey(model), ())) if is_helper else study.forecast(model)
            )
            costs.append(planner.cost(study.name, found, model, forecast))
    return pl.DataFrame(map(asdict, costs))


def with_total(costs: pl.DataFrame) -> pl.DataFrame:
    total = (
        costs.select(cs.integer() - cs.starts_with("gpu")).sum().with_columns(study=pl.lit("all"))
    )
    return pl.concat([costs, total], how="diagonal") if len(costs) > 1 else costs


class _Planner:
    """Takes what it has counted as stored, so that work which studies share counts once."""

    def __init__(self, folder: Storage) -> None:
        self._folder = folder
        self._index = cache(lambda key: Index(folder, key))
        self._answers = cache(lambda key: read_answers(folder, key))

    def cost(self, study: str, found: ResolvedModel, model: Model, forecast: Forecast) -> Cost:
        remarks = [
            "It has no tokenizer, so tokens are a guess."
            * isinstance(found.tokenizer, RoughTokenizer),
            model.checkpoint.padding_remark * _is_padded(model),
            forecast.remark,
        ]
        remark = " ".join(filter(None, remarks))
        cost = Cost(study, model.label, model.dtype, probes=forecast.fits, remark=remark)
        on_gpu = found.model(on_gpu=True)
        weights = parameter_count(model.checkpoint) * getattr(torch, on_gpu.weights_dtype).itemsize
        cost.gpu_bytes = weights + working_bytes(on_gpu)
        requests: Sequence[Request[Any]] = forecast.requests
        for request in requests:
            if isinstance(request, FineTune):
                model = self._fine_tune(
                    cost, TuningPlan.of(request, model, found.tokenizer), on_gpu.in_training()
                )
                cost.dtype = model.dtype
            elif isinstance(request, Extract):
                self._extract(cost, request, ExtractionPlan(request, model, found.tokenizer), model)
        if cost.vectors:
            cost.disk_bytes += cost.probes * FIT_BYTES_PER_CHANNEL * model.checkpoint.width
        cost.gpus_of_80gb = 2 ** max(0, math.ceil(math.log2(cost.gpu_bytes / GPU_BYTES)))
        return cost

    def _fine_tune(self, cost: Cost, tuning: TuningPlan, on_gpu: Model) -> Model:
        if tuning.is_stored(self._folder):
            return tuning.result(self._folder, "").model
        cost.steps += tuning.schedule.steps
        if tuning.schedule.method == "full":
            in_float32 = 4 * parameter_count(on_gpu.checkpoint)
            cost.disk_bytes += in_float32
            # Gradients, AdamW's two moments, and any master weights.
            cost.gpu_bytes += (3 + has_masters(tuning.schedule, on_gpu)) * in_float32
        return replace(tuning.base, tuning=Tuning(tuning.schedule.method, "", tuning.key))

    def _extract(self, cost: Cost, request: Extract, plan: ExtractionPlan, model: Model) -> None:
        key = model.key
        index, answers = self._index(key), self._answers(key)
        tasks = list(plan.tasks(index, answers))
        missing, tokens = sum(task.vectors for task in tasks), sum(task.nodes for task in tasks)
        if _is_padded(model):
            tokens = sum(len(one.tokens) for task in tasks for one in task.passes)
        cost.vectors += missing
        cost.vectors_stored += plan.vector_count - missing
        if request.edits:
            cost.edited_tokens += tokens
        else:
            cost.tokens += tokens
        for task in tasks:
            reads = [(one.key(key, span), span) for one in task.passes for span in one.reads]
            index.add(Shard("", [key for key, _ in reads], task.layers))
            answers.update((one.key(key, span), 0) for one in task.passes for span in one.answers)
            per_channel = sum(
                BYTES_PER_VALUE[model.weights_dtype if at[-1] - at[0] == 1 else "float32"]
                for _, at in reads
            )
            cost.disk_bytes += int(per_channel * len(task.layers) * model.checkpoint.width)


def _is_padded(model: Model) -> bool:
    """Whether each prompt is computed whole, whatever it shares with others."""
    return model.backend == "transformers" and not model.checkpoint.has_trees
