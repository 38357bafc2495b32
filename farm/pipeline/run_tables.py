"""The tables that say what a run used: its models, studies, prompts, edits and reads."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields

import numpy as np
import polars as pl
from jaxtyping import Int
from pydantic_core import to_json

from farm.models.edits import Edit
from farm.models.model import Model
from farm.prompt_table import columns_of, frame_in_chunks
from farm.requests import PROMPT_KEY, Extract, Extracted, Scope, Study, Tables, frame_of
from farm.store.index import Index

_READ = ("prompt_id", "position", "edit_id", "key")
"""Two positions of one name may pool other tokens, at other layers, and so have other keys."""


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
    columns = columns_of(study.prompts, *PROMPT_KEY, "group_id", "split", "label", "text")
    extras = (to_json(p.extra, inf_nan_mode="null", bytes_mode="base64") for p in study.prompts)
    extra = frame_in_chunks(([text.decode()] for text in extras), {"extra": pl.String})
    samples = columns.n_unique(["dataset", "example_id"])
    summary = {"samples": samples, "prompts": len(columns), "notes": list(study.notes)}
    prompts = scope.with_prompt_ids(columns).hstack(extra)
    return {"prompts": prompts, "studies": pl.DataFrame([summary])}


class Reads:
    """What one study has read from one model, edited or not. Overlapping requests count once."""

    def __init__(
        self, scope: Scope, model: Model, done: Iterable[tuple[Extract, Extracted]]
    ) -> None:
        self._scope, self._model = scope, model
        self._edits: dict[str, Edit] = {}
        self._reads: list[tuple[set[int], pl.DataFrame]] = []
        self._named: dict[int, pl.DataFrame] = {}
        """By the id of a request's prompts, which several requests may share."""
        for request, extracted in list(done):
            self._add(request, extracted)

    def _add(self, request: Extract, extracted: Extracted) -> None:
        ids = {e: self._scope.edit_id(self._model, e) for e in dict.fromkeys(request.edits)}
        self._edits |= {edit_id: edit for edit, edit_id in ids.items()}
        if not request.positions:
            return
        if (given := id(request.prompts)) not in self._named:
            names = columns_of(request.prompts, *PROMPT_KEY)
            self._named[given] = self._scope.with_prompt_ids(names)
        edit_ids = pl.Series([*map(ids.get, request.edits)]) if ids else pl.lit(None, pl.String)
        prompts = self._named[given].with_columns(edit_id=edit_ids)
        for position in request.positions:
            keys = extracted.vectors[position.name].keys
            reads = prompts.with_columns(key=keys, position=pl.lit(position.name))
            self._reads.append((set(request.layers), reads))

    def tables(self, index: Index) -> Tables:
        layers_of = defaultdict(list)
        for layer in set().union(*(layers for layers, _ in self._reads)):
            readers = (n for n, (layers, _) in enumerate(self._reads) if layer in layers)
            layers_of[tuple(readers)].append(layer)
        frames = []
        for numbers, layers in layers_of.items():
            reads = pl.concat(self._reads[n][1] for n in numbers)
            if reads.select(pl.struct(_READ).hash().n_unique()).item() < len(reads):
                reads = reads.unique(_READ, maintain_order=True)
            sources = index.sources(reads["key"], layers)
            frames.append(_rows(reads, sources["target"].to_numpy()).hstack(sources.drop("target")))
        edits = [_describe(edit) | {"edit_id": edit_id} for edit_id, edit in self._edits.items()]
        tables = {"edits": frame_of(edits)}
        if frames:
            reads, is_clean = pl.concat(frames), pl.col("edit_id").is_null()
            tables["reads"] = (reads.filter(is_clean) if self._edits else reads).drop("edit_id")
            tables["edited_reads"] = reads.filter(~is_clean)
        return tables


def _rows(frame: pl.DataFrame, indices: Int[np.ndarray, " row"]) -> pl.DataFrame:
    """Takes some rows, with no copy if they are all of them in order."""
    return frame if np.array_equal(indices, np.arange(len(frame))) else frame[indices]


def _describe(edit: Edit) -> dict[str, object]:
    values = {field.name: getattr(edit, field.name) for field in fields(edit)}
    lists = ("layers", "direction", "centre")
    return values | {name: np.asarray(values[name]).tolist() for name in lists}
