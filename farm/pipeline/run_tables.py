"""The tables that say what a run used: its models, studies, prompts, edits and reads."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import groupby

import numpy as np
import polars as pl
from pydantic_core import to_json

from farm.models.edits import Edit
from farm.models.model import Model
from farm.prompts import Prompt
from farm.requests import Extract, Extracted, Scope, Study, Tables, frame_of
from farm.store.shards import Index

_Read = tuple[str, str, int | None, str | None, str]
"""A prompt's id, a position's name, a token, an edit's id and the vector's key.

Two positions of one name may pool other tokens, at other layers.
"""


def model_tables(models: Sequence[Model]) -> Tables:
    rows = [
        {
            "model": model.label,
            "base_model": model.checkpoint.source,
            "revision": model.checkpoint.revision,
            "commit": model.checkpoint.commit,
            "dtype": model.dtype,
            "backend": model.backend,
            "truncate": model.truncate,
            "finetune": model.tuning and model.tuning.method,
            "finetune_source": model.tuning and model.tuning.source,
            "finetune_commit": model.tuning and model.tuning.commit,
            "layers": model.checkpoint.layers,
            "width": model.checkpoint.width,
        }
        for model in models
    ]
    return {"models": frame_of(rows)}


def study_tables(scope: Scope, study: Study) -> Tables:
    prompts = [
        _naming(scope, prompt, "group_id", "split", "label", "text")
        | {"extra": to_json(prompt.extra, inf_nan_mode="null", bytes_mode="base64").decode()}
        for prompt in study.prompts
    ]
    samples = len({(prompt.dataset, prompt.example_id) for prompt in study.prompts})
    summary = {"samples": samples, "prompts": len(prompts), "notes": list(study.notes)}
    return {"prompts": pl.DataFrame(prompts), "studies": pl.DataFrame([summary])}


class Reads:
    """What one study has read from one model, edited or not. Overlapping requests count once."""

    def __init__(
        self, scope: Scope, model: Model, done: Iterable[tuple[Extract, Extracted]]
    ) -> None:
        self._scope, self._model = scope, model
        self._edits: dict[str, Edit] = {}
        self._reads: dict[_Read, tuple[Prompt, set[int]]] = {}
        for request, extracted in done:
            self._add(request, extracted)

    def _add(self, request: Extract, extracted: Extracted) -> None:
        ids = {e: self._scope.edit_id(self._model, e) for e in dict.fromkeys(request.edits)}
        self._edits |= {edit_id: edit for edit, edit_id in ids.items()}
        for position in request.positions:
            keys = iter(extracted.vectors[position.name].keys)
            for row, tokens in groupby(extracted.rows[position.name]):
                prompt = request.prompts[row]
                edit_id = ids[request.edits[row]] if request.edits else None
                for n, _ in enumerate(tokens):
                    token = n if position.pool == "each" else None
                    read = self._scope.prompt_id(prompt), position.name, token, edit_id, next(keys)
                    _, layers = self._reads.setdefault(read, (prompt, set()))
                    layers.update(request.layers)

    def tables(self, index: Index) -> Tables:
        clean, edited = [], []
        for (_, position, token, edit_id, key), (prompt, layers_read) in self._reads.items():
            for shard, layers in index.sources(key, layers_read).items():
                row = _naming(self._scope, prompt) | {"position": position, "token": token}
                row |= {"key": key, "shard": shard, "layers": layers}
                if edit_id:
                    edited.append(row | {"edit_id": edit_id})
                else:
                    clean.append(row)
        edits = [_describe(edit) | {"edit_id": edit_id} for edit_id, edit in self._edits.items()]
        rows = {"reads": clean, "edited_reads": edited, "edits": edits}
        return {name: frame_of(table) for name, table in rows.items()}


def _describe(edit: Edit) -> dict[str, object]:
    values = {field.name: getattr(edit, field.name) for field in fields(edit)}
    lists = ("layers", "direction", "centre")
    return values | {name: np.asarray(values[name]).tolist() for name in lists}


def _naming(scope: Scope, prompt: Prompt, *more: str) -> dict[str, object]:
    columns = ("dataset", "example_id", "variant", "side", *more)
    return {"prompt_id": scope.prompt_id(prompt)} | {c: getattr(prompt, c) for c in columns}
