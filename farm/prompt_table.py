"""Prompts as the rows of an Arrow table, which takes a fraction of the memory of their objects."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, Self, overload

import polars as pl
import psutil

from farm.errors import FarmError
from farm.prompts import Prompt
from farm.util.chunks import in_chunks

MEMORY_SHARE = 0.25
"""The most that one table may take. A study holds a few such."""

_FIELDS = [field.name for field in fields(Prompt)]
_SCALARS, _NESTED = _FIELDS[: _FIELDS.index("spans")], _FIELDS[_FIELDS.index("spans") :]
_SCHEMA = dict.fromkeys(_SCALARS, pl.String) | {"label": pl.Int64, "nested": pl.Binary}


class PromptTable(Sequence[Prompt]):
    """Makes each `Prompt` anew when it is asked for."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    @classmethod
    def of(cls, prompts: Iterable[Prompt]) -> Self:
        scalars, nested = attrgetter(*_SCALARS), attrgetter(*_NESTED)
        # These pickles never leave the process.
        rows = ((*scalars(prompt), pickle.dumps(nested(prompt))) for prompt in prompts)
        return cls(frame_in_chunks(rows, _SCHEMA))

    @classmethod
    def joined(cls, tables: Iterable["PromptTable"]) -> Self:
        return cls(pl.concat(table.frame for table in tables))

    def __len__(self) -> int:
        return len(self.frame)

    def __iter__(self) -> Iterator[Prompt]:
        return map(_prompt, self.frame.iter_rows())

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Prompt | Self:
        if isinstance(index, slice):
            return type(self)(self.frame[index])
        return _prompt(self.frame.row(range(len(self))[index]))


def _prompt(row: tuple[Any, ...]) -> Prompt:
    return Prompt(*row[:-1], *pickle.loads(row[-1]))


def columns_of(prompts: Iterable[Prompt], *names: str) -> pl.DataFrame:
    """Gives some of the fields that hold a word or a number."""
    if isinstance(prompts, PromptTable):
        return prompts.frame.select(names)
    rows = ([_cell(prompt, name) for name in names] for prompt in prompts)
    return frame_in_chunks(rows, {name: _SCHEMA[name] for name in names})


def _cell(prompt: Prompt, name: str) -> str | int:
    value = getattr(prompt, name)
    if name == "label" and (isinstance(value, str) or value != int(value)):
        raise FarmError(f"{prompt.origin}: its label {value!r} is not a whole number. Fix it.")
    return int(value) if name == "label" else str(value)


def frame_in_chunks(rows: Iterable[Sequence[Any]], schema: dict[str, Any]) -> pl.DataFrame:
    """Makes a table of rows, few of which are Python objects at any one time."""
    chunks = ([*zip(*chunk, strict=True)] for chunk in in_chunks(rows))
    frames, room = [pl.DataFrame(schema=schema)], MEMORY_SHARE * psutil.virtual_memory().total
    for columns in chunks:
        frames.append(pl.DataFrame(columns, schema, orient="col"))
        if (room := room - frames[-1].estimated_size()) < 0:
            raise FarmError(
                f"The first {sum(map(len, frames)):,} rows fill {MEMORY_SHARE:.0%} of this "
                "machine's memory. Use a sample of the rows, or a machine with more."
            )
    return pl.concat(frames, rechunk=True)
