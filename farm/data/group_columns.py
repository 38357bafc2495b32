"""Finds columns that seem to mark related rows, though the splits take no account of them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from math import sqrt
from statistics import median

from farm.data.labels import normalise_name
from farm.prompts import Prompt

GROUP_WORDS = {"id", "uid", "uuid", "group", "pair", "document", "doc", "conversation", "thread"}
GROUP_WORDS |= {"session", "author", "speaker", "user", "participant", "patient"}
CATEGORY_WORDS = {"label", "class", "category", "topic", "type", "age"}
MIN_GROUPS = 10
MIN_SHARE = 0.1
"""The least share of test rows that must have a training row's value."""
NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")


def straddling_columns(
    columns: Sequence[str], rows: Sequence[Prompt], training: Sequence[Prompt]
) -> Iterator[str]:
    """Yields each column that looks like a group, and relates test rows to training rows."""
    for column in columns:
        if _looks_like_group(column, Counter(_values(rows, column))):
            seen, tested = set(_values(training, column)), [r for r in rows if r.split == "test"]
            shared = sum(value in seen for value in _values(tested, column))
            if tested and shared >= MIN_SHARE * len(tested):
                yield column


def _values(rows: Sequence[Prompt], column: str) -> Iterator[str]:
    cells = (row.extra.get(column) for row in rows)
    return filter(None, (normalise_name(c) for c in cells if not isinstance(c, list | dict)))


def _looks_like_group(column: str, sizes: Counter[str]) -> bool:
    """Tells a group from a category, which has few and large values, and from a measurement."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()
    words = re.findall(r"[a-z]+", name)
    repeated = [size for size in sizes.values() if size > 1]
    if len(repeated) < MIN_GROUPS or CATEGORY_WORDS.intersection(words):
        return False
    if GROUP_WORDS.intersection(words[-1:]):
        return True
    typical = median(sizes[value] for value in sizes.elements())
    if typical > sqrt(sizes.total()) / 2:
        return False
    # Counts and measurements repeat by chance, and so unevenly.
    is_even = repeated.count(int(typical)) >= 0.8 * len(sizes)
    return is_even or not all(map(NUMBER.fullmatch, sizes))
