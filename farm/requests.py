"""The contract between a study and the pipeline.

A study yields rounds of requests. The pipeline serves the requests of a round side by side and
sends back their results, which the next round may use. Whatever is in the store is not redone.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from farm.errors import FarmError
from farm.models.edits import Edit
from farm.models.model import Model, Schedule
from farm.probes.probe import Candidate, Fitter, Vectors
from farm.probes.sequences import Sequences
from farm.prompt_table import columns_of, frame_in_chunks
from farm.prompts import Position, Prompt
from farm.util.hashing import digest, run_tag

if TYPE_CHECKING:
    from farm.models.tokens import Encoding

Result = TypeVar("Result", covariant=True)
Summary = TypeVar("Summary")

PROMPT_KEY = ("dataset", "example_id", "variant", "side")

Tables = Mapping[str, pl.DataFrame]
"""Rows for stored tables, by name. The pipeline adds the sweep, run, study and model."""


def frame_of(rows: Iterable[Mapping[str, Any]]) -> pl.DataFrame:
    """Makes a table of rows. Keys that a row lacks are null."""
    return pl.DataFrame(list(rows), infer_schema_length=None)


class Request(Generic[Result]):
    """Work that the pipeline answers with a `Result`."""


Rounds = Generator[Sequence[Request[Any]], list[Any], Summary]


def ask(*requests: Request[Result]) -> Rounds[list[Result]]:
    """Makes one round: `results = yield from ask(...)`."""
    return (yield requests)


class Slice:
    """The addresses of stored vectors, one for each row."""

    def __init__(
        self, keys: pl.Series | Sequence[str], lengths: Int[np.ndarray, " row"] | None = None
    ) -> None:
        """With `lengths`, each key has a sequence of so many tokens."""
        self.keys, self.lengths = pl.Series("key", keys, None if len(keys) else pl.String), lengths

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        lengths = [part.lengths for part in parts if part.lengths is not None]
        return cls(pl.concat(p.keys for p in parts), np.concatenate(lengths) if lengths else None)

    @property
    def vector_count(self) -> int:
        return len(self.keys) if self.lengths is None else int(self.lengths.sum())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slice) and self.keys.equals(other.keys)

    def __hash__(self) -> int:
        return hash(self.keys.hash().to_numpy().tobytes())

    def take(self, rows: Iterable[int]) -> Self:
        indices = rows if isinstance(rows, np.ndarray) else np.fromiter(rows, int)
        lengths = None if self.lengths is None else self.lengths[indices]
        return type(self)(self.keys.gather(indices), lengths)

    def group_by(self, names: Iterable[Hashable]) -> dict[Any, Self]:
        """Splits it into a slice for each name, given the name of every row."""
        rows = defaultdict(list)
        for name, row in zip(names, range(len(self.keys)), strict=True):
            rows[name].append(row)
        return {name: self.take(group) for name, group in rows.items()}


@dataclass(frozen=True, eq=False)
class Extracted:
    vectors: Mapping[str, Slice]
    """By position, with a row for each prompt."""
    log_odds: Float[np.ndarray, " contrast"]
    """For each contrast, the first answer's log-probability less the second's."""
    encoding: Callable[[int], "Encoding"] | None = None
    """Tokenises the prompt of that number again."""


@dataclass(frozen=True, slots=True)
class Contrast:
    """Two prompts, by their index, that differ in the answer that a named span holds."""

    first: int
    second: int
    span: str
    whole: bool = True
    """Whether all of an answer's tokens count, or only its first."""

    @classmethod
    def between_sides(cls, prompts: Sequence[Prompt], span: str, whole: bool = True) -> list[Self]:
        """Contrasts each pos prompt with its neg prompt. Both sides must be in the same order."""
        sides = columns_of(prompts, "side")["side"]
        pos, neg = ((sides == side).arg_true().to_list() for side in ("pos", "neg"))
        return [cls(first, second, span, whole) for first, second in zip(pos, neg, strict=True)]


@dataclass(frozen=True)
class Extract(Request[Extracted]):
    """Stores each prompt's vectors, and has the model compare the answers of each contrast."""

    prompts: Sequence[Prompt]
    positions: Sequence[Position]
    layers: Sequence[int]
    contrasts: Sequence[Contrast] = ()
    edits: Sequence[Edit] = ()
    """Empty, or one for each prompt."""
    is_last: bool = False
    """Says that no later round runs the model, so that another may take its GPU."""
    on_model: str | None = None
    """One of the study's `other_models`, to run in place of its own."""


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
    sides: tuple[Hashable, ...]
    """The names of the slices to fit on."""
    labels: tuple[int, ...]
    rows: tuple[int, ...] | None = None
    """Of those slices; by default all."""


@dataclass(frozen=True, eq=False)
class Layer:
    """What a worker holds when it scores: a request's slices and fits, by name."""

    number: int
    slices: Mapping[Any, Vectors]
    fits: Mapping[Any, list[Candidate]]
    sides: Mapping[Any, tuple[Hashable, ...]]
    """The slices that each fit was made on, in the order in which its probes take them."""
    sequences: Mapping[Any, Sequences] = field(default_factory=dict)
    """The slices that have every token. They are read only as they are used."""

    def row_means(self, name: Hashable) -> Vectors:
        return self.sequences[name].means() if name in self.sequences else self.slices[name]


@dataclass(frozen=True)
class ProbeLayer(Request[Summary]):
    """Reads a layer once, makes every fit on it, and scores.

    `score` runs on a worker. The tables that it returns are committed from there, and its
    summary, which should be small, is the result.
    """

    layer: int
    slices: Mapping[Any, Slice]
    score: Callable[[Layer], tuple[Tables, Summary]]
    fits: Mapping[Any, Fit] = field(default_factory=dict)
    """By names of the study's own choosing."""
    placeholder: Summary | None = None
    """A made-up summary, with which `farm plan` can go on to count the next round."""

    def training_rows(self, fit: Fit) -> list[Slice]:
        """Gives the rows of each side that one of its fits is made on."""
        sides = [self.slices[side] for side in fit.sides]
        return sides if fit.rows is None else [side.take(fit.rows) for side in sides]


@dataclass(frozen=True)
class Scope:
    """One study in one run. Its ids name one row in the whole store."""

    sweep: str
    run: str
    study: str

    def prompt_id(self, prompt: Prompt) -> str:
        return self._id(*(str(getattr(prompt, name)) for name in PROMPT_KEY))

    def with_prompt_ids(self, prompts: pl.DataFrame) -> pl.DataFrame:
        """Adds `prompt_id` to a table that has the columns of `PROMPT_KEY`."""
        ids = ([self._id(*key)] for key in prompts.select(PROMPT_KEY).iter_rows())
        return prompts.hstack(frame_in_chunks(ids, {"prompt_id": pl.String}))

    def naming(
        self,
        model: Model,
        dataset: str,
        method: str,
        trained_on: str,
        position: str | None,
        layer: int | None,
    ) -> dict[str, Any]:
        """Gives the columns that name a probe. The model's own answer has no layer or position."""
        probe = {"dataset": dataset, "method": method, "trained_on": trained_on}
        where = {"position": position, "layer": layer}
        return {"probe_id": self._id(model.label, probe, where), **probe, **where}

    def edit_id(self, model: Model, edit: Edit) -> str:
        return self._id(model.label, edit.name, edit.key, edit.span, edit.tokens)

    def _id(self, *parts: object) -> str:
        return digest(self.study, *parts)[:16] + run_tag(self.run)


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
    other_models: Sequence[str] = ()
    """Fine-tunes or revisions of its model that it extracts from too, as NAME or NAME@REVISION."""
    fine_tunes: bool = False
    """Whether its first round is a `FineTune`, so that the right weights can load early."""

    def check(self, label: str, depth: int) -> None:  # noqa: B027
        """Raises FarmError if its settings do not fit that model, which has `depth` blocks.

        It may add to `notes`.
        """

    def refuse_layers(self, key: str, layers: Iterable[int], label: str, depth: int) -> None:
        """Refuses, for `check`, a setting that names a layer which the model lacks."""
        if (deepest := max(layers, default=0)) > depth:
            raise FarmError(
                f"{self.name}: layer {deepest} is asked for, but {label} has {depth}. Fix `{key}`."
            )

    def stand_in(self, model: str) -> str | None:
        """Gives the Hub id or folder of a fine-tune to run on, in place of that model."""
        return None

    def survey(self, helper: Model) -> Rounds[Tables]:
        """Runs on each helper before any `rounds`, and may change `prompts`. No table is kept."""
        yield from ()
        return {}

    @abstractmethod
    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        """Runs on one model, and returns the tables that no worker has committed."""
