"""The memory and time that a probe task takes, from the shapes of its request."""

from typing import Any, NamedTuple, Self

from farm.probes.sequences import HELD_BYTES, SequenceFitter
from farm.requests import Fit, ProbeLayer

WORKER_BYTES = 6 * 10**8
"""Python with torch, scikit-learn and Polars."""
ROW_BYTES = 400
"""A row's name, label and group, and its scores."""
# The training vectors as float32 and as float64, each centred or not.
COPIES_IN_A_FIT = 10
# What is read ahead, a shard that is being read, and the pieces that are worked on.
COPIES_IN_A_STREAM = 3
# A Gram matrix in float64, with its eigenvectors and their workspace.
GRAM_BYTES = 32
# On one core, for the truth-judgment study at a 13B model's width.
SECONDS_PER_TASK, SECONDS_PER_VALUE_READ, SECONDS_PER_VALUE_FITTED = 0.3, 1e-8, 1e-7


class ProbeMemory(NamedTuple):
    least: int
    """The layer's vectors and one copy of the largest fit's, without which it cannot run."""
    expected: int
    """The peak of the most demanding built-in method."""

    @classmethod
    def of(cls, request: ProbeLayer[Any], width: int) -> Self:
        shapes = [(_examples(request, f), len(f.sides) * width) for f in request.fits.values()]
        read = sum(len(rows.keys) for rows in request.slices.values())
        read = max([read, *(rows for rows, _ in shapes)])
        whole = cls.of_shapes(read, width, max(shapes, key=lambda s: s[0] * s[1], default=(0, 0)))
        lengths = [rows.lengths for rows in request.slices.values() if rows.lengths is not None]
        longest = 4 * width * max((int(tokens.max()) for tokens in lengths), default=0)
        streamed = min(4 * width * sum(int(n.sum()) for n in lengths), HELD_BYTES)
        return cls(
            whole.least + longest, whole.expected + COPIES_IN_A_STREAM * (streamed + longest)
        )

    @classmethod
    def of_shapes(cls, rows: int, width: int, fit: tuple[int, int]) -> Self:
        held, fitted = 4 * rows * width, 4 * fit[0] * fit[1]
        working = COPIES_IN_A_FIT * fitted + GRAM_BYTES * min(fit) ** 2 + ROW_BYTES * rows
        return cls(held + fitted, WORKER_BYTES + held + working)


def probe_seconds(request: ProbeLayer[Any], width: int) -> float:
    """Estimates a task's time on one core, if none of its fits is stored."""
    read = sum(rows.vector_count for rows in request.slices.values())
    fitted = sum(vectors_of(request, fit) * len(fit.sides) for fit in request.fits.values())
    by_channel = SECONDS_PER_VALUE_READ * read + SECONDS_PER_VALUE_FITTED * fitted
    return SECONDS_PER_TASK + width * by_channel


def vectors_of(request: ProbeLayer[Any], fit: Fit) -> int:
    """Counts the vectors on one side of a fit's training rows."""
    if (lengths := request.slices[fit.sides[0]].lengths) is None:
        return len(fit.labels)
    return int((lengths if fit.rows is None else lengths[list(fit.rows)]).sum())


def _examples(request: ProbeLayer[Any], fit: Fit) -> int:
    """Counts those that are in memory together. A fitter of sequences holds at most rows' means."""
    return len(fit.labels) if isinstance(fit.fitter, SequenceFitter) else vectors_of(request, fit)
