"""The tables that say what a run used: its models, studies, prompts and reads."""

import json
from collections.abc import Sequence

import polars as pl

from farm.models.model import Model
from farm.prompts import Prompt
from farm.requests import Scope, Study, Tables
from farm.stages.extraction import ExtractionPlan
from farm.store.shards import Index


def model_tables(models: Sequence[Model]) -> Tables:
    rows = [
        {
            "model": model.label,
            "base_model": model.checkpoint.source,
            "revision": model.checkpoint.revision,
            "commit": model.checkpoint.commit,
            "dtype": model.dtype,
            "backend": model.backend,
            "finetune": None,
            "layers": model.checkpoint.layers,
            "width": model.checkpoint.width,
        }
        for model in models
    ]
    return {"models": pl.DataFrame(rows, infer_schema_length=None)}


def study_tables(scope: Scope, study: Study) -> Tables:
    prompts = [
        _naming(scope, prompt)
        | {
            "group_id": prompt.group_id,
            "split": prompt.split,
            "label": prompt.label,
            "text": prompt.text,
            "extra": json.dumps(prompt.extra, ensure_ascii=False),
        }
        for prompt in study.prompts
    ]
    samples = len({(prompt.dataset, prompt.example_id) for prompt in study.prompts})
    summary = {"samples": samples, "prompts": len(prompts), "notes": list(study.notes)}
    return {"prompts": pl.DataFrame(prompts), "studies": pl.DataFrame([summary])}


class Reads:
    """What one study has read from one model. Overlapping requests count once."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._reads: dict[tuple[str, str], tuple[Prompt, set[int]]] = {}
        self._keys: dict[tuple[str, str], str] = {}

    def add(self, prompts: Sequence[Prompt], plan: ExtractionPlan) -> None:
        for position, vectors in plan.vectors.items():
            for prompt, key in zip(prompts, vectors.keys, strict=True):
                read = self._scope.prompt_id(prompt), position
                self._reads.setdefault(read, (prompt, set()))[1].update(plan.layers)
                self._keys[read] = key

    def tables(self, index: Index) -> Tables:
        rows = [
            _naming(self._scope, prompt)
            | {"position": read[1], "key": self._keys[read], "shard": shard, "layers": layers}
            for read, (prompt, wanted) in self._reads.items()
            for shard, layers in index.sources(self._keys[read], wanted).items()
        ]
        return {"reads": pl.DataFrame(rows)}


def _naming(scope: Scope, prompt: Prompt) -> dict[str, object]:
    return {
        "prompt_id": scope.prompt_id(prompt),
        "dataset": prompt.dataset,
        "example_id": prompt.example_id,
        "variant": prompt.variant,
        "side": prompt.side,
    }
