"""An exported probe without its model: how a row becomes its prompts, and vectors its score."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from farm.data.positions import PAIR_END, PROMPT_END, parse_position
from farm.data.prompt_format import (
    PromptFormat,
    before_answer,
    build_prompts,
    columns_for,
    with_answer,
)
from farm.data.readers import read_table
from farm.data.table import Columns, Table
from farm.errors import FarmError, printable
from farm.exported.card import Card, Weights
from farm.probes.kinds import probe_of
from farm.prompts import PAIR_SIDES, Position, Prompt

REMEDY = "Name the column of texts with --text."


class Reading:
    def __init__(self, card: Card, weights: Weights) -> None:
        self.card, self.is_format_1 = card, card.form.format == 1
        self.position = PAIR_END if card.is_pair else self._position(card.position)
        tensors = [{"name": n, "shape": w.shape, "data": w} for n, w in weights.items()]
        directions = {n: w.tolist() for n, w in weights.items() if n.endswith("direction")}
        self.probe = probe_of(card.model_dump() | directions | {"tensors": tensors})
        self._spans = [self.position.span] if self.position.span and not card.is_pair else []

    @property
    def shaded(self) -> Position:
        """Gives the tokens that get scores of their own. A linear probe can score any."""
        self.refuse_pairs("score tokens")
        return self._position("all") if self.card.combine == "single" else self.position

    def refuse_pairs(self, purpose: str) -> None:
        if self.card.is_pair:
            raise FarmError(f"A probe of pairs cannot {purpose}. Export lr, mean-diff or lda.")

    def needs(self, column: str | None) -> Columns:
        """`column` holds the texts, if its name is neither the probe's own nor a usual one."""
        own = self.card.form
        needs = columns_for(self.form_for(own.kind, column) if column else own, self._spans)
        is_flexible = not column and own.kind != "template"
        return [[*needs[0], *columns_for(None, ())[0]], *needs[1:]] if is_flexible else needs

    def form_of(self, table: Table, column: str | None) -> PromptFormat:
        form = self.form_for(self.card.form.kind, column) if column else self.card.form
        if not column and form.kind != "template" and not table.find(form.source):
            usual = PromptFormat.detect(table)
            form = self.form_for(usual.kind, usual.source)
        for names in columns_for(form, self._spans):
            table.column(names, REMEDY)
        return form

    def form_for(self, kind: str, source: str = "input") -> PromptFormat:
        is_chat = kind == "messages"
        if is_chat != (self.card.form.kind == "messages"):
            trained_on = "plain texts" if is_chat else "chats"
            raise FarmError(f"This probe was trained on {trained_on}. Give it those.")
        return PromptFormat("messages" if is_chat else "text", source, self.card.form.format)

    def prompts(self, table: Table, form: PromptFormat, dataset: str = "") -> Iterator[Prompt]:
        return build_prompts(table, form, self._spans, dataset)

    def read_file(
        self,
        path: str | Path,
        column: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
    ) -> tuple[Table, list[Prompt]]:
        table = read_table(path, self.needs(column), REMEDY, sheet, encoding)
        for note in table.notes:
            print(printable(note), file=sys.stderr)
        return table, list(self.prompts(table, self.form_of(table, column)))

    def wordings(self, prompt: Prompt) -> list[Prompt]:
        """Gives what the model reads of a row: one prompt, or the two sides of a pair."""
        if template := self.card.answer_template:
            return [with_answer(prompt, template, self.card.answers, side) for side in PAIR_SIDES]
        return [before_answer(prompt) if self.position.name == PROMPT_END.name else prompt]

    def _position(self, name: str) -> Position:
        return replace(parse_position(name), with_first=self.is_format_1)
