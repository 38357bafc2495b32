"""Rows of token vectors that may not fit in memory, and the interface of what is fitted on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from farm.probes.probe import Candidate, Fitter, Labels, Lengths, LogOdds, RowProbe, Vectors
from farm.util.ragged import cut_by_size, ranges

Numbers = Int[np.ndarray, " row"]

HELD_BYTES = 2**29
"""Of the vectors that are read ahead."""
PIECE_BYTES = 2**26
"""Of those that are worked on at once. A longer row goes alone."""


class Sequences(ABC):
    lengths: Numbers
    width: int
    device = torch.device("cpu")
    """Where `stream` puts its tensors."""

    def __len__(self) -> int:
        return len(self.lengths)

    @abstractmethod
    def read(self, rows: Numbers) -> Vectors:
        """Gives those rows' tokens, end to end, on the CPU."""

    def pieces(self, rows: Numbers) -> list[Numbers]:
        most = PIECE_BYTES // (4 * self.width)
        return [rows[part] for part in cut_by_size(self.lengths[rows].tolist(), most)]

    def stream(self, pieces: Iterable[Numbers] | None = None) -> Iterator[tuple[Vectors, Lengths]]:
        """Yields each piece's tokens; by default, all rows in order. What fits is read once."""
        for group in self._groups(self.pieces(np.arange(len(self))) if pieces is None else pieces):
            rows = np.unique(np.concatenate(group))
            held = HeldSequences(self.read(rows).to(self.device), self.lengths[rows])
            for piece in group:
                lengths = torch.from_numpy(self.lengths[piece]).to(self.device)
                yield held.read(rows.searchsorted(piece)), lengths
            del held

    def means(self) -> Vectors:
        parts = (torch.segment_reduce(v.double(), "mean", lengths=n) for v, n in self.stream())
        return torch.cat([part.float() for part in parts])

    def scores(self, probes: Sequence[RowProbe]) -> list[LogOdds]:
        """Scores all rows with each probe, in one pass."""
        parts = [[probe.score(*piece) for probe in probes] for piece in self.stream()]
        return [torch.cat(scores) for scores in zip(*parts, strict=True)]

    def _groups(self, pieces: Iterable[Numbers]) -> Iterator[list[Numbers]]:
        group, held, tokens = list[Numbers](), set[int](), 0
        for piece in pieces:
            new = sum(self.lengths[row] for row in piece.tolist() if row not in held)
            if group and 4 * self.width * (tokens + new) > HELD_BYTES:
                yield group
                group, held, tokens, new = [], set(), 0, self.lengths[piece].sum()
            group.append(piece)
            held.update(piece.tolist())
            tokens += new
        yield group


class HeldSequences(Sequences):
    def __init__(self, vectors: Vectors, lengths: Numbers) -> None:
        self.lengths, self.width = lengths, vectors.shape[1]
        self._vectors, self._starts = vectors, lengths.cumsum() - lengths

    def read(self, rows: Numbers) -> Vectors:
        tokens = torch.from_numpy(ranges(self._starts[rows], self.lengths[rows]))
        return self._vectors.index_select(0, tokens.to(self._vectors.device))


class SomeSequences(Sequences):
    def __init__(self, whole: Sequences, rows: Numbers) -> None:
        self.lengths, self.width, self.device = whole.lengths[rows], whole.width, whole.device
        self._whole, self._rows = whole, rows

    def read(self, rows: Numbers) -> Vectors:
        return self._whole.read(self._rows[rows])


class SequenceFitter(Fitter):
    """A method that is fitted on rows of tokens, with a label for each row.

    The study chooses among its candidates on validation rows.
    """

    @abstractmethod
    def fit_rows(self, rows: Sequences, labels: Labels, seed: int) -> list[Candidate[RowProbe]]: ...

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Any]:
        return self.fit_rows(HeldSequences(sides[0], np.ones(len(labels), int)), labels, seed)


@dataclass(frozen=True)
class OnMeans(SequenceFitter):
    """Fits a linear method on each row's mean, and not on its tokens."""

    fitter: Fitter

    def fit_rows(self, rows: Sequences, labels: Labels, seed: int) -> list[Candidate[RowProbe]]:
        return [*self.fitter([rows.means()], labels, seed)]
