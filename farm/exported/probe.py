"""An exported probe with its model, which scores texts as the farm did."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from jaxtyping import Float
from transformers import PreTrainedModel

from farm.data.table import Record, Table
from farm.errors import FarmError
from farm.exported.card import Card, Weights
from farm.exported.frames import table_with, types_of
from farm.exported.hooks import attached
from farm.exported.models import ModelChoice, tokenizer_of
from farm.exported.reading import Reading
from farm.exported.scorer import Scorer
from farm.exported.watch import Watch
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.edits import Edit
from farm.models.generation import generate
from farm.models.model import Model
from farm.models.network import best_device, load_network
from farm.models.parity import trees_are_safe
from farm.models.reference import CheckPrompts
from farm.models.tokens import Encoding, Tokenizer
from farm.probes import probe as linear
from farm.prompts import Prompt

Scores = Float[np.ndarray, " row"]
Input = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A text, a chat, or a row with the columns that the probe was trained on."""


class Probe:
    """An exported probe with its model, which is loaded on first use. Get one from `load`."""

    def __init__(
        self,
        card: Card,
        weights: Weights,
        model: str | Path | None = None,
        trust_remote_code: bool = False,
        truncate: bool = False,
        on_model: str | Path | None = None,
    ) -> None:
        self.card, self.reading, self._weights = card, Reading(card, weights), weights
        moved = Path(model).expanduser().resolve() if model else None
        self._choice = ModelChoice(moved, on_model, trust_remote_code, truncate)
        self._device = best_device(torch.cuda.device_count())
        self._backend: TransformersBackend | None = None

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        model: str | Path | None = None,
        on_model: str | Path | None = None,
        trust_remote_code: bool = False,
        truncate: bool = False,
    ) -> Self:
        """Returns the probe that `farm export` wrote to `folder`.

        `model` is where its model is now, if that folder has moved. `on_model` is a fine-tune or
        another revision to run in its place, as a folder or NAME[@REVISION]. `trust_remote_code`
        runs the model's own code, and `truncate` drops the start of texts that are too long.
        """
        card, weights = Card.read(Path(folder).expanduser())
        return cls(card, weights, model, trust_remote_code, truncate, on_model)

    def __repr__(self) -> str:
        card, model = self.card, self._choice.on_model or self.card.model.name
        return f"<Probe {card.method} of {card.trained_on}: {model}, layer {card.layer}>"

    def __call__(
        self, *sides: Float[np.ndarray, "row width"], lengths: Sequence[int] | None = None
    ) -> Scores:
        """Returns the log-odds of each row of vectors, given one array or a pair's pos and neg.

        With `lengths`, the array holds the tokens of rows of those lengths, end to end.
        """
        probe, tensors = self.reading.probe, [torch.tensor(np.atleast_2d(side)) for side in sides]
        if lengths is None and isinstance(probe, linear.Probe):
            return probe(*tensors).numpy()
        self.reading.refuse_pairs("pool over tokens")
        if lengths is None or min(lengths) < 1 or sum(lengths) != len(tensors[0]):
            raise FarmError("Give each row's number of tokens in `lengths`. They must add up.")
        return probe.score(tensors[0], torch.tensor(np.array(lengths, int))).numpy()

    def score(self, inputs: str | Mapping[str, Any] | Iterable[Input] | pl.DataFrame) -> Scores:
        """Returns the log-odds of label 1 for each of `inputs`: texts, chats or rows.

        For a probe with a template, a plain text stands for the whole filled template.
        """
        if is_frame := isinstance(inputs, pl.DataFrame):
            inputs = inputs.to_dicts()
        elif hasattr(inputs, "columns"):
            raise FarmError("Give a Polars frame, or a list of texts, chats or rows.")
        inputs = [inputs] if isinstance(inputs, str | Mapping) else inputs
        prompts: list[Prompt] = []
        for number, item in enumerate(inputs, start=1):
            if isinstance(item, Mapping):
                form, cells = self.card.form, dict(item)
            else:
                form = self.reading.form_for("text" if isinstance(item, str) else "messages")
                cells = {form.source: item}
            table = Table.holding(Record(f"Input {number}", cells, is_frame))
            prompts += self.reading.prompts(table, form, dataset=str(number))
        return self.score_prompts(prompts)

    def score_prompts(self, prompts: Sequence[Prompt]) -> Scores:
        return np.array(self._columns(prompts)["score"]) if prompts else np.empty(0)

    def score_file(
        self,
        path: str | Path,
        *,
        column: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        tokens: bool = False,
    ) -> pl.DataFrame:
        """Returns the file's rows with `score`, and `flagged` if the probe has a threshold.

        `column` holds the texts, if its name is neither the probe's own nor a usual one. `sheet` is
        for workbooks, and `encoding` for text files. `tokens` adds `tokens` and `token_scores`.
        """
        table, prompts = self.reading.read_file(path, column, sheet, encoding)
        added, rows = self._columns(prompts, tokens), [prompt.extra for prompt in prompts]
        if other := self._choice.on_model:
            added = added.append_column("on_model", pa.repeat(str(other), len(added)))
        return pl.DataFrame(table_with(rows, types_of(table.columns, rows), added))

    def attach(self, model: torch.nn.Module) -> AbstractContextManager[Watch]:
        """Scores your own transformers model as it runs or generates, until the block ends.

        `with probe.attach(model) as watch:` gives a `Watch`, whose `scores` has each row's score so
        far. The model may be a fine-tune, in any dtype and on any device.
        """
        return attached(self.reading, model)

    def steer(self, prompt: str, strength: float, *, max_tokens: int = 60) -> str:
        """Returns up to `max_tokens` that follow `prompt` greedily, steered along the probe.

        A `strength` of 1 moves each token by the gap between the labels.
        """
        self.reading.refuse_pairs("steer")
        if "direction" not in self._weights:
            raise FarmError("An attention probe has no direction. Export lr, mean-diff or lda.")
        if not np.isfinite(strength) or max_tokens < 1 or not prompt.strip():
            raise FarmError("Steering needs a prompt, a finite strength and 1 token or more.")
        direction = self._weights["direction"].astype(float)
        step = direction * self.card.label_gap / (self.card.scale * direction @ direction)
        edit = Edit("steer", "add", (self.card.layer,), step.astype(np.float32), strength)
        is_chat = self.card.form.kind == "messages"
        encoding = self._tokenizer.encode_prompt(prompt, is_chat=is_chat, room=max_tokens)
        new = generate(self._network, encoding, edit, max_tokens, self._tokenizer.stops)
        return self._tokenizer.decode(new)

    def _columns(self, prompts: Sequence[Prompt], tokens: bool = False) -> pa.Table:
        scorer = Scorer({"": self.reading}, tokens)
        rows = scorer.encode([prompts], self._tokenizer)
        self._backend = self._backend or self._open_backend(row[0][0].encoding for row in rows)
        return scorer.score(rows, self._backend.run)

    def _open_backend(self, encodings: Iterable[Encoding]) -> TransformersBackend:
        # As in a run, the attention is checked with no adapter.
        model = self._model.without_adapter()
        check_prompts = CheckPrompts.of(encodings, model.checkpoint)
        trees, _ = trees_are_safe(model, self._device, check_prompts.passes)
        is_tf32 = model.dtype == "tf32"
        # Compiling flex attention would take longer than most calls do.
        return TransformersBackend(self._network, trees=trees, tf32=is_tf32, fast=False)

    @cached_property
    def _model(self) -> Model:
        return self._choice.find(self.card)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return tokenizer_of(self._model, is_format_1=self.reading.is_format_1)

    @cached_property
    def _network(self) -> PreTrainedModel:
        return load_network(self._model, self._device)
