"""Rows of different lengths that lie end to end."""

from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Int


def ranges(
    starts: Int[np.ndarray, " row"], lengths: Int[np.ndarray, " row"]
) -> Int[np.ndarray, " item"]:
    """Joins the ranges that have these starts and lengths."""
    shifts = starts - (lengths.cumsum() - lengths)
    joined: np.ndarray = np.arange(lengths.sum()) + shifts.repeat(lengths)
    return joined


def cut_by_size(sizes: Iterable[int], most: int) -> Iterator[slice]:
    """Cuts items into runs whose sizes add up to at most `most`, or of one item."""
    start = stop = total = 0
    for size in sizes:
        if stop > start and total + size > most:
            yield slice(start, stop)
            start, total = stop, 0
        stop, total = stop + 1, total + size
    if stop > start:
        yield slice(start, stop)
