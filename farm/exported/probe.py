"""An exported probe with its model, which scores texts as the farm did."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from jaxtyping import Float
from transformers import PreTrainedModel

from farm.data.positions import PAIR_END, PROMPT_END, parse_position
from farm.data.prompt_format import (
    PromptFormat,
    before_answer,
    build_prompts,
    columns_for,
    with_answer,
)
from farm.data.readers import read_table
from farm.data.table import Record, Table
from farm.errors import FarmError, printable
from farm.exported.card import Card, Weights
from farm.exported.frames import frame_with
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.edits import Edit
from farm.models.generation import generate
from farm.models.model import Model
from farm.models.network import best_device, load_network
from farm.models.parity import trees_are_safe
from farm.models.passes import Pass
from farm.models.reference import CheckPrompts
from farm.models.tokens import Encoding, Tokenizer
from farm.probes import probe as frozen
from farm.prompts import Position, Prompt

Scores = Float[np.ndarray, " row"]
Input = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A text, a chat, or a row with the columns that the probe was trained on."""

ROWS_AT_ONCE = 512
EVERY_TOKEN = parse_position("all")


class Probe:
    """An exported probe with its model, which is loaded on first use. Get one from `load`."""

    def __init__(
        self,
        card: Card,
        weights: Weights,
        model: str | None = None,
        trust_remote_code: bool = False,
        truncate: bool = False,
    ) -> None:
        self.card = card
        self._model_name = model or card.model.name
        self._trust = trust_remote_code
        self._truncate = truncate or card.model.truncate
        self._device = best_device(torch.cuda.device_count())
        self._backend: TransformersBackend | None = None
        self._is_format_1 = card.form.format == 1
        self._position = replace(parse_position(card.position), with_first=self._is_format_1)
        self._spans = [self._position.span] if self._position.span else []
        terms = card.model_dump(include={"bias", "neg_bias", "combine", "scale"})
        directions = {name: direction.tolist() for name, direction in weights.items()}
        self._frozen = frozen.Probe.from_columns(terms | directions)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        model: str | Path | None = None,
        trust_remote_code: bool = False,
        truncate: bool = False,
    ) -> Self:
        """Returns the probe that `farm export` wrote to `folder`.

        `model` is where its model is now, if that folder has moved. `trust_remote_code` runs the
        model's own code, and `truncate` drops the start of texts that are too long.
        """
        moved = str(Path(model).expanduser().resolve()) if model else None
        return cls(*Card.read(Path(folder).expanduser()), moved, trust_remote_code, truncate)

    def __repr__(self) -> str:
        card = self.card
        return f"<Probe {card.method} of {card.trained_on}: {card.model.name}, layer {card.layer}>"

    def __call__(self, *sides: Float[np.ndarray, "row width"]) -> Scores:
        """Returns the log-odds of each row of vectors, given one array or a pair's pos and neg."""
        return self._frozen(*(torch.tensor(np.atleast_2d(side)) for side in sides)).numpy()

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
                form = self._form_for("text" if isinstance(item, str) else "messages")
                cells = {form.source: item}
            table = Table.holding(Record(f"Input {number}", cells, is_frame))
            prompts += build_prompts(table, form, self._spans, dataset=str(number))
        return self._score(prompts) if prompts else np.empty(0)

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
        own = self.card.form
        form = self._form_for(own.kind, column) if column else own
        needs = columns_for(form, self._spans)
        if is_flexible := not column and own.kind != "template":
            needs = [[*needs[0], *columns_for(None, ())[0]], *needs[1:]]
        table = read_table(path, needs, "Name the column of texts with --text.", sheet, encoding)
        for note in table.notes:
            print(printable(note), file=sys.stderr)
        if is_flexible and not table.find(own.source):
            usual = PromptFormat.detect(table)
            form = self._form_for(usual.kind, usual.source)
        prompts = list(build_prompts(table, form, self._spans, ""))
        added: dict[str, Any] = {"score": self._score(prompts)}
        if self.card.threshold is not None:
            added["flagged"] = added["score"] > self.card.threshold
        if tokens:
            self._refuse_pairs("score tokens")
            encodings = self._tokenizer.encode(prompts)
            added["tokens"] = [e.pieces() for e in encodings]
            scores = self._scores_at(encodings, replace(EVERY_TOKEN, with_first=self._is_format_1))
            # With no BOS before it, a text's first token is the attention sink, and has no score.
            added["token_scores"] = [
                [None] * (len(pieces) - len(row)) + row.tolist()
                for pieces, row in zip(added["tokens"], scores, strict=True)
            ]
        return frame_with(table, added)

    def steer(self, prompt: str, strength: float, *, max_tokens: int = 60) -> str:
        """Returns up to `max_tokens` that follow `prompt` greedily, steered along the probe.

        A `strength` of 1 moves each token by the gap between the labels.
        """
        self._refuse_pairs("steer")
        if not np.isfinite(strength) or max_tokens < 1 or not prompt.strip():
            raise FarmError("Steering needs a prompt, a finite strength and 1 token or more.")
        direction = self._frozen.direction.double()
        step = direction * self.card.label_gap / (self.card.scale * direction.square().sum())
        edit = Edit("steer", "add", (self.card.layer,), step.float().numpy(), strength)
        is_chat = self.card.form.kind == "messages"
        encoding = self._tokenizer.encode_prompt(prompt, is_chat=is_chat, room=max_tokens)
        new = generate(self._network, encoding, edit, max_tokens, self._tokenizer.stops)
        return self._tokenizer.decode(new)

    def _form_for(self, kind: str, source: str = "input") -> PromptFormat:
        is_chat = kind == "messages"
        if is_chat != (self.card.form.kind == "messages"):
            trained_on = "plain texts" if is_chat else "chats"
            raise FarmError(f"This probe was trained on {trained_on}. Give it those.")
        return PromptFormat("messages" if is_chat else "text", source, self.card.form.format)

    def _refuse_pairs(self, purpose: str) -> None:
        if self.card.answer_template:
            raise FarmError(f"A probe of pairs cannot {purpose}. Export lr, mean-diff or lda.")

    def _score(self, prompts: Sequence[Prompt]) -> Scores:
        if not (template := self.card.answer_template):
            if self._position.name == PROMPT_END.name:
                prompts = [*map(before_answer, prompts)]
            by_prompt = self._scores_at(self._tokenizer.encode(prompts), self._position)
            return np.array([scores.mean() for scores in by_prompt])
        answers = self.card.answers
        pairs = [
            with_answer(p, template, answers, side) for p in prompts for side in ("pos", "neg")
        ]
        vectors = np.concatenate([*self._vectors(self._tokenizer.encode(pairs), PAIR_END)])
        return self(vectors[::2], vectors[1::2])

    def _scores_at(self, encodings: Sequence[Encoding], position: Position) -> list[Scores]:
        return [self(vectors) for vectors in self._vectors(encodings, position)]

    def _vectors(self, encodings: Sequence[Encoding], position: Position) -> Iterable[np.ndarray]:
        backend = self._backend = self._backend or self._open_backend(encodings)
        for start in range(0, len(encodings), ROWS_AT_ONCE):
            chunk = encodings[start : start + ROWS_AT_ONCE]
            passes = [Pass(e.name, e.tokens, tuple(e.locate(position))) for e in chunk]
            outputs = backend.run(passes, [self.card.layer]).by_pass()
            yield from (outputs[p].vectors[0] for p in passes)

    def _open_backend(self, encodings: Sequence[Encoding]) -> TransformersBackend:
        # As in a run, the attention is checked with no adapter.
        model = self._model.without_adapter()
        check_prompts = CheckPrompts.of(encodings, model.checkpoint)
        trees, _ = trees_are_safe(model, self._device, check_prompts.passes)
        is_tf32 = model.dtype == "tf32"
        # Compiling flex attention would take longer than most calls do.
        return TransformersBackend(self._network, trees=trees, tf32=is_tf32, fast=False)

    @cached_property
    def _model(self) -> Model:
        card, name = self.card.model, self._model_name
        is_folder = Path(name).is_absolute()
        if is_folder and not Path(name).is_dir():
            raise FarmError(f"The probe's model was in {name}. Say where it is now with --model.")
        revision = None if is_folder else card.commit
        checkpoint, tuning = find_checkpoint(name, revision, trust_remote_code=self._trust), None
        if card.adapter:
            tuning = find_tuning(
                card.adapter, checkpoint, card.adapter_commit, is_format_1=self._is_format_1
            )
        if (checkpoint.commit, tuning and tuning.commit) != (card.commit, card.adapter_commit):
            raise FarmError(
                f"{name} is not the model that the probe was fitted on. Restore its files."
            )
        if self.card.layer > checkpoint.layers or card.width != checkpoint.width:
            raise FarmError(f"The probe's layer or width does not fit {name}. Export it again.")
        return Model(name, checkpoint, card.dtype, tuning=tuning)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        checkpoint, tuning = self._model.checkpoint, self._model.tuning
        return Tokenizer(checkpoint, tuning, truncate=self._truncate, is_format_1=self._is_format_1)

    @cached_property
    def _network(self) -> PreTrainedModel:
        return load_network(self._model, self._device)
