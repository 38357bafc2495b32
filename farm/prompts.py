"""Prompts, and the places in them that can be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

Split = Literal["train", "validation", "test"]
Side = Literal["pos", "neg", "single"]
PAIR_SIDES: tuple[Side, Side] = ("pos", "neg")
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class Span(NamedTuple):
    """A half-open range of characters or of tokens."""

    start: int
    stop: int


Ranges = tuple[int, ...]
"""The starts and stops, in turn, of ranges of tokens."""


@dataclass(frozen=True)
class EachToken:
    ranges: Ranges


Read = Ranges | EachToken
"""What has one key in the store: the mean of some tokens, or the sequence of them."""


def tokens_of(read: Read) -> list[int]:
    edges = read.ranges if isinstance(read, EachToken) else read
    return [*chain.from_iterable(map(range, edges[::2], edges[1::2]))]


def tokens_by_vector(read: Read) -> list[int]:
    """Counts the tokens that each of a read's vectors is the mean of."""
    edges = read.ranges if isinstance(read, EachToken) else read
    count = sum(edges[1::2]) - sum(edges[::2])
    return [1] * count if isinstance(read, EachToken) else [count]


def vector_count(read: Read) -> int:
    return sum(read.ranges[1::2]) - sum(read.ranges[::2]) if isinstance(read, EachToken) else 1


class Turn(NamedTuple):
    """A message of a chat. Its parts are ranges of the transcript, where its content is last."""

    fields: Mapping[str, Any]
    """All but its content and reasoning, such as its role and its `tool_calls`."""
    content: Span
    reasoning: Span | None = None
    calls: Span | None = None

    @property
    def whole(self) -> Span:
        return Span((self.reasoning or self.calls or self.content).start, self.content.stop)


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
    """Ranges of characters, by name. A position reads all of a name's ranges together."""
    extra: Mapping[str, object] = field(default_factory=dict)
    """The study's own columns."""
    turns: Sequence[Turn] = ()
    """Where `text` is a chat's transcript. The model reads these through its chat template."""
    tools: Sequence[Mapping[str, Any]] = ()
    """The functions that a chat offers."""
    to_answer: bool = False
    """Whether a chat ends with the words that open the model's answer."""


@dataclass(frozen=True)
class Position:
    """Where a vector is read: some tokens of a span or of the whole text, or their mean."""

    name: str
    span: str | None = None
    pool: Literal["first", "last", "mean", "each"] = "last"
    with_first: bool = False
    """Whether `mean` and `each` take in the model's very first token.

    Attention sinks there, which makes its vector up to some hundred times as long as the others.
    """
    from_start: bool = False
    """Whether it takes in all of the text before its span too."""


LAST = Position("last")
