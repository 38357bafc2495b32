"""The tables that say what a run used: its models, studies, prompts, edits and reads."""

import json
from collections.abc import Sequence
from dataclasses import fields
from itertools import zip_longest

import numpy as np
import polars as pl

from farm.models.edits import Edit
from farm.models.model import Model
from farm.prompts import Prompt
from farm.requests import Extract, Scope, Study, Tables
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
            "finetune": model.tuning and model.tuning.method,
            "finetune_source": model.tuning and model.tuning.source,
            "finetune_commit": model.tuning and model.tuning.commit,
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
    """What one study has read from one model, edited or not. Overlapping requests count once."""

    def __init__(self, scope: Scope, model: Model) -> None:
        self._scope = scope
        self._model = model
        self._edits: dict[str, Edit] = {}
        self._reads: dict[tuple[str, str, str | None], tuple[Prompt, str, set[int]]] = {}

    def add(self, request: Extract, plan: ExtractionPlan) -> None:
        ids = {
            edit: self._scope.edit_id(self._model, edit) for edit in dict.fromkeys(request.edits)
        }
        self._edits |= {edit_id: edit for edit, edit_id in ids.items()}
        for position, vectors in plan.vectors.items():
            for prompt, key, edit in zip_longest(request.prompts, vectors.keys, request.edits):
                read = self._scope.prompt_id(prompt), position, ids.get(edit)
                self._reads.setdefault(read, (prompt, key, set()))[2].update(plan.layers)

    def tables(self, index: Index) -> Tables:
        clean, edited = [], []
        for (_, position, edit_id), (prompt, key, wanted) in self._reads.items():
            for shard, layers in index.sources(key, wanted).items():
                row = _naming(self._scope, prompt)
                row |= {"position": position, "key": key, "shard": shard, "layers": layers}
                if edit_id:
                    edited.append(row | {"edit_id": edit_id})
                else:
                    clean.append(row)
        edits = [_describe(edit) | {"edit_id": edit_id} for edit_id, edit in self._edits.items()]
        rows = {"reads": clean, "edited_reads": edited, "edits": edits}
        return {name: pl.DataFrame(each, infer_schema_length=None) for name, each in rows.items()}


def _describe(edit: Edit) -> dict[str, object]:
    values = {each.name: getattr(edit, each.name) for each in fields(edit)}
    lists = ("layers", "direction", "centre")
    return values | {name: np.asarray(values[name]).tolist() for name in lists}


def _naming(scope: Scope, prompt: Prompt) -> dict[str, object]:
    return {
        "prompt_id": scope.prompt_id(prompt),
        "dataset": prompt.dataset,
        "example_id": prompt.example_id,
        "variant": prompt.variant,
        "side": prompt.side,
    }
