"""Prompts, and the places in them that can be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Split = Literal["train", "validation", "test"]
Side = Literal["pos", "neg", "single"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class Span(NamedTuple):
    """A half-open range of characters or of tokens."""

    start: int
    stop: int


class Turn(NamedTuple):
    """A message of a chat."""

    fields: Mapping[str, object]
    """All but its content, such as its role."""
    content: Span


@dataclass(frozen=True)
class Prompt:
    """One text for a model. Within a study, dataset, example, variant and side identify it."""

    dataset: str
    example_id: str
    group_id: str
    variant: str
    side: Side
    split: Split
    label: int
    text: str
    origin: str
    """Where the text came from, as an error message would name it."""
    spans: Mapping[str, Sequence[Span]] = field(default_factory=dict)
    """Ranges of characters, by name. A name that is read must have just one."""
    extra: Mapping[str, object] = field(default_factory=dict)
    """The study's own columns."""
    turns: Sequence[Turn] = ()
    """Where `text` is a chat's transcript. The model reads these through its chat template."""


@dataclass(frozen=True)
class Position:
    """Where a vector is read: some tokens of a span or of the whole text, or their mean."""

    name: str
    span: str | None = None
    pool: Literal["first", "last", "mean", "each"] = "last"


LAST = Position("last")
