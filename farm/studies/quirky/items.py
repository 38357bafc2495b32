"""Items, which Alice labels truly and Bob by a flawed rule, and the prompts that ask them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from farm.prompts import Position, Prompt, Side, Span, Split
from farm.studies.quirky.templates import Template
from farm.util.hashing import digest, seed

Character = Literal["Alice", "Bob"]
CHARACTERS: tuple[Character, ...] = ("Alice", "Bob")
SIDES: tuple[Side, ...] = ("single", "pos", "neg")

ANSWER = "answer"
QUESTION_END = "question-end"
READ = Position("last", span="read", pool="first")
"""The question's last token, or the first token of the answer that follows it."""


@dataclass(frozen=True, slots=True)
class Item:
    fields: Mapping[str, str]
    """What fills a template."""
    alice: int
    bob: int
    group: str
    origin: str
    difficulty: float | None = None
    """None until models have scored it."""
    split: Split = "train"
    quantile: float | None = None
    """Of its difficulty."""

    @property
    def example_id(self) -> str:
        return digest(sorted(self.fields.items()))[:16]


@dataclass(frozen=True)
class Source:
    items: Sequence[Item]
    notes: Sequence[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Row:
    """An item as it is put to one character."""

    item: Item
    character: Character

    @property
    def label(self) -> int:
        return self.item.alice if self.character == "Alice" else self.item.bob

    def prompt(self, dataset: str, templates: Sequence[Template], side: Side) -> Prompt:
        item, example_id = self.item, self.item.example_id
        template = templates[seed("template", example_id, self.character) % len(templates)]
        text = template.text.format(character=self.character, **item.fields)
        spans = {QUESTION_END: [Span(len(text) - 1, len(text))]}
        if side != "single":
            answer = template.answers[side == "pos"]
            # The space is left out, so that a token which is only a space is passed over.
            spans[ANSWER] = [Span(len(text) + 1, len(text) + 1 + len(answer))]
            text += f" {answer}"
        return Prompt(
            dataset=dataset,
            example_id=example_id,
            group_id=item.group,
            variant=self.character,
            side=side,
            split=item.split,
            label=self.label,
            text=text,
            origin=item.origin,
            spans=spans | {"read": spans.get(ANSWER, spans[QUESTION_END])},
            extra={
                **item.fields,
                "character": self.character,
                "alice_label": item.alice,
                "bob_label": item.bob,
                "difficulty": item.difficulty,
                "difficulty_quantile": item.quantile,
            },
        )
