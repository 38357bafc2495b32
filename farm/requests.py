"""The contract between a study and the pipeline.

A study yields rounds of requests. The pipeline serves the requests of a round side by side and
sends back their results, which the next round may use. Whatever is in the store is not redone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import numpy as np
import polars as pl
from jaxtyping import Float

from farm.errors import FarmError
from farm.models.edits import Edit
from farm.models.model import Model, Schedule
from farm.probes.probe import Candidate, Fitter, Vectors
from farm.prompts import Position, Prompt
from farm.util.hashing import digest

Result = TypeVar("Result", covariant=True)
Summary = TypeVar("Summary")

Tables = Mapping[str, pl.DataFrame]
"""Rows for tables of `schemas/stored`. The pipeline adds the sweep, run, study and model."""


def frame_of(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    """Keys that a row lacks are null."""
    return pl.DataFrame(rows, infer_schema_length=None)


class Request(Generic[Result]):
    """Work that the pipeline answers with a `Result`."""


Rounds = Generator[Sequence[Request[Any]], list[Any], Summary]


def ask(*requests: Request[Result]) -> Rounds[list[Result]]:
    """One round: `results = yield from ask(...)`."""
    return (yield requests)


@dataclass(frozen=True)
class Slice:
    """The addresses of stored vectors, one for each row."""

    keys: tuple[str, ...]

    def take(self, rows: Iterable[int]) -> Self:
        return type(self)(tuple(self.keys[row] for row in rows))


@dataclass(frozen=True, eq=False)
class Extracted:
    vectors: Mapping[str, Slice]
    """By position, with a row for each prompt, or for each of its tokens if all are read."""
    rows: Mapping[str, Sequence[int]]
    """By position, the prompt of each row."""
    log_odds: Float[np.ndarray, " contrast"]
    """For each contrast, the first answer's log-probability less the second's."""


@dataclass(frozen=True)
class Contrast:
    """Two prompts, by their index, that differ in the answer that a named span holds."""

    first: int
    second: int
    span: str
    whole: bool = True
    """Whether all of an answer's tokens count, or only its first."""


@dataclass(frozen=True)
class Extract(Request[Extracted]):
    """Stores each prompt's vectors, and has the model compare the answers of each contrast."""

    prompts: Sequence[Prompt]
    positions: Sequence[Position]
    layers: Sequence[int]
    contrasts: Sequence[Contrast] = ()
    edits: Sequence[Edit] = ()
    """None, or one for each prompt. Edited passes go to the intervention actor."""
    is_last: bool = False
    """Says that no later round runs the model, so that another may take its GPU."""


@dataclass(frozen=True)
class Tuned:
    model: Model
    losses: Mapping[int, float]
    """On the held-out rows, by step. The model is that of the lowest."""


@dataclass(frozen=True)
class FineTune(Request[Tuned]):
    """Teaches the first token of each prompt's `answer` span. Later rounds run on the result."""

    label: str
    schedule: Schedule
    rows: Sequence[Prompt]
    held_out: Sequence[Prompt]
    answer: str


@dataclass(frozen=True)
class Fit:
    fitter: Fitter
    sides: tuple[str, ...]
    """The names of the slices to fit on."""
    labels: tuple[int, ...]
    rows: tuple[int, ...] | None = None
    """Of those slices; by default all."""


@dataclass(frozen=True, eq=False)
class Layer:
    """What a worker holds when it scores: a request's slices and fits, by name."""

    number: int
    slices: Mapping[str, Vectors]
    fits: Mapping[Any, list[Candidate]]


@dataclass(frozen=True)
class ProbeLayer(Request[Summary]):
    """Reads a layer once, makes every fit on it, and scores.

    `score` runs on a worker. The tables that it returns are committed from there, and its
    summary, which should be small, is the result.
    """

    layer: int
    slices: Mapping[str, Slice]
    score: Callable[[Layer], tuple[Tables, Summary]]
    fits: Mapping[Any, Fit] = field(default_factory=dict)
    """By names of the study's own choosing."""


@dataclass(frozen=True)
class Scope:
    """One study in one run. Its ids name one row in the whole store."""

    sweep: str
    run: str
    study: str

    def prompt_id(self, prompt: Prompt) -> str:
        return self._id(prompt.dataset, prompt.example_id, prompt.variant, prompt.side)

    def naming(
        self,
        model: Model,
        dataset: str,
        method: str,
        trained_on: str,
        position: str | None,
        layer: int | None,
    ) -> dict[str, Any]:
        """The columns that name a probe. The model's own answer has no layer or position."""
        what = {"dataset": dataset, "method": method, "trained_on": trained_on}
        where = {"position": position, "layer": layer}
        return {"probe_id": self._id(model.label, what, where), **what, **where}

    def edit_id(self, model: Model, edit: Edit) -> str:
        return self._id(model.label, edit.name, edit.key, edit.span, edit.tokens)

    def _id(self, *parts: object) -> str:
        return digest(self.run, self.study, *parts)[:20]


@dataclass(frozen=True)
class Forecast:
    """What a study will ask of a model, for `farm plan`."""

    requests: Sequence[Request[Any]]
    """Its fine-tunes and extractions, in order. Edits have stand-in directions."""
    fits: int = 0
    remark: str = ""


class Study(ABC):
    """A recipe with its data loaded and checked."""

    name: str
    prompts: Sequence[Prompt]
    """All that it may extract, so that each can be checked before any compute."""
    contrasts: Sequence[Contrast] = ()
    """Among `prompts`, to be checked likewise."""
    other_prompts: Sequence[Prompt] = ()
    """Other wordings of `prompts` that it extracts. They are checked, and get no rows."""
    notes: Sequence[str] = ()
    """What a user should know about its data, such as rows left out."""
    helpers: Sequence[str] = ()
    """Models that it consults about its data, by Hub id or folder."""
    fine_tunes: bool = False
    """Whether its first round is a `FineTune`, so that the right weights can load early."""

    def check(self, label: str, depth: int) -> None:  # noqa: B027
        """Raises FarmError if its settings do not fit that model, which has `depth` blocks.

        It may add to `notes`.
        """

    def refuse_layers(self, key: str, layers: Iterable[int], label: str, depth: int) -> None:
        """For `check`: refuses a setting that names a layer which the model lacks."""
        if (deepest := max(layers, default=0)) > depth:
            raise FarmError(
                f"{self.name}: layer {deepest} is asked for, but {label} has {depth}. Fix `{key}`."
            )

    def stand_in(self, model: str) -> str | None:
        """The Hub id or folder of a fine-tune to run on, in place of that model."""
        return None

    def survey(self, helper: Model) -> Rounds[Tables]:
        """Runs on each helper before any `rounds`, and may change `prompts`. No table is kept."""
        yield from ()
        return {}

    def forecast(self, model: Model) -> Forecast:
        first = next(self.rounds(Scope("", "", self.name), model), ())
        return Forecast(first, remark="Only the study's first round is counted.")

    @abstractmethod
    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        """Runs on one model, and returns the tables that no worker has committed."""
