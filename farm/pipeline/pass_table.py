"""Passes as the rows of an Arrow table, which takes a fraction of the memory of their objects.

Numbers are packed as big-endian bytes, which sort as the numbers do.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self, overload

import pyarrow as pa

from farm.models.edits import Edit
from farm.models.passes import Pass
from farm.models.trie import shared_length
from farm.prompts import EachToken, Read, Span

COLUMNS = ("name", "symbols", "edit", "reads", "answers")


def pack(numbers: Sequence[int]) -> bytes:
    return struct.pack(f">{len(numbers)}I", *numbers)


def unpack(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f">{len(packed) // 4}I", packed)


class Symbols:
    """Packs passes' symbols. In a request with edits, each token follows a mark for its edit."""

    def __init__(self, edits: Iterable[Edit]) -> None:
        keys = sorted({edit.key for edit in edits})
        self._marks = {key: mark for mark, key in enumerate(keys, start=1)}
        self.size = 8 if keys else 4
        """The bytes of each symbol."""

    def pack(self, forward_pass: Pass) -> bytes:
        if not self._marks:
            return pack(forward_pass.tokens)
        marks = [0] * len(forward_pass.tokens)
        for index in forward_pass.edited:
            marks[index] = self._marks[forward_pass.edit.key] if forward_pass.edit else 0
        return pack([*chain.from_iterable(zip(marks, forward_pass.tokens, strict=True))])

    def shared_with_previous(self, packed: Iterable[bytes]) -> list[int]:
        # As words, they compare in a fraction of the steps.
        words = (memoryview(data).cast("Q" if self._marks else "I") for data in packed)
        return [shared_length(a, b) for a, b in pairwise(chain([memoryview(b"")], words))]


@dataclass(frozen=True, eq=False)
class PassTable(Sequence[Pass]):
    """Makes each `Pass` anew when it is asked for."""

    table: pa.Table
    edits: dict[int, Edit]
    """By the number in the column `edit`."""

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Pass]:
        rows = zip(*(self.table[column].to_pylist() for column in COLUMNS), strict=True)
        for name, symbols, edit, reads, answers in rows:
            numbers = unpack(symbols)
            outputs = tuple(map(_read, reads or ())), tuple(Span(*unpack(a)) for a in answers or ())
            if edit is None:
                yield Pass(name, numbers, *outputs)
            else:
                edited = tuple(index for index, mark in enumerate(numbers[::2]) if mark)
                yield Pass(name, numbers[1::2], *outputs, self.edits[edit], edited)

    @overload
    def __getitem__(self, index: int) -> Pass: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Pass | Self:
        if isinstance(index, slice):
            return type(self)(self.table[index], self.edits)
        start = range(len(self))[index]
        return next(iter(self[start : start + 1]))


def pack_read(read: Read) -> bytes:
    return pack((*read.ranges, 0) if isinstance(read, EachToken) else read)


def _read(packed: bytes) -> Read:
    edges = unpack(packed)
    if len(edges) % 2:
        return EachToken(edges[:-1])
    return Span(*edges) if len(edges) == 2 else edges
