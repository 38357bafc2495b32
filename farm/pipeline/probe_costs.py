"""The memory and time that a probe task takes, from the shapes of its request."""

from typing import Any, NamedTuple, Self

from farm.requests import ProbeLayer

WORKER_BYTES = 6 * 10**8
"""Python with torch, scikit-learn and Polars."""
ROW_BYTES = 400
"""A row's name, label and group, and its scores."""
# The training vectors as float32 and as float64, each centred or not.
COPIES_IN_A_FIT = 10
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
        read = sum(len(rows.keys) for rows in request.slices.values())
        shapes = [(len(fit.labels), len(fit.sides) * width) for fit in request.fits.values()]
        return cls.of_shapes(read, width, max(shapes, key=lambda s: s[0] * s[1], default=(0, 0)))

    @classmethod
    def of_shapes(cls, rows: int, width: int, fit: tuple[int, int]) -> Self:
        held, fitted = 4 * rows * width, 4 * fit[0] * fit[1]
        working = COPIES_IN_A_FIT * fitted + GRAM_BYTES * min(fit) ** 2 + ROW_BYTES * rows
        return cls(held + fitted, WORKER_BYTES + held + working)


def probe_seconds(request: ProbeLayer[Any], width: int) -> float:
    """Estimates a task's time on one core, if none of its fits is stored."""
    read = sum(len(rows.keys) for rows in request.slices.values())
    fitted = sum(len(fit.labels) * len(fit.sides) for fit in request.fits.values())
    by_channel = SECONDS_PER_VALUE_READ * read + SECONDS_PER_VALUE_FITTED * fitted
    return SECONDS_PER_TASK + width * by_channel
