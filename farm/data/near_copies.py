"""Finds the texts that are nearly the same, apart from wording that many texts share."""

from collections.abc import Iterator, Sequence, Set
from itertools import chain
from math import isqrt

import numpy as np
from jaxtyping import Int
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.stats import binom

from farm.data.sketches import EMPTY, Sketches, compare, sketch
from farm.data.table import fold_case

SIMILARITIES = (0.3, 0.45, 0.6, 0.8)
"""The similarity that joins two texts. It rises each time that a set is too large."""
MIN_SHARED = 8
"""The fewest shingles that near-copies share. One short word or number in common gives fewer."""
TEMPLATE_SHARE = 0.05
PAIRS_AT_ONCE = 2**14
FEWEST_FAMILIES = 10
"""Fewer cannot be split. A label that so few wordings give away is caught by the text controls."""
FAMILY_PURITY, FAMILY_CHANCE = 0.9, 0.01


def near_copies(texts: Sequence[str], labels: Sequence[int] = ()) -> list[list[int]]:
    """Gives the indices of each set of near-copies. The order of the texts changes no set.

    Of n different texts, at most √n are in a set. More than that are taken to share a template,
    and are compared again without it, unless their `labels` show them to be copies all the same.
    """
    plain = [" ".join(fold_case(text).split()) for text in texts]
    distinct = sorted(set(plain))
    limit = max(isqrt(len(distinct)), 2)
    found = [*_sets(distinct, limit, SIMILARITIES)] if distinct else []
    if len(set(labels)) > 1:
        positive = {text for text, label in zip(plain, labels, strict=True) if label}
        found = _with_families(found, _families(distinct, positive, limit))
    number_of = {text: number for number, copies in enumerate(found) for text in copies}
    sets: dict[int, list[int]] = {}
    for index, text in enumerate(plain):
        if text in number_of:
            sets.setdefault(number_of[text], []).append(index)
    return list(sets.values())


def _sets(texts: Sequence[str], limit: int, similarities: Sequence[float]) -> Iterator[list[str]]:
    for copies in _linked(texts, max(limit, int(TEMPLATE_SHARE * len(texts))), similarities[0]):
        if len(copies) <= limit:
            yield copies
        elif similarities[1:]:
            yield from _sets(copies, limit, similarities[1:])


def _families(texts: Sequence[str], positive: Set[str], limit: int) -> list[list[str]]:
    """Finds many copies of few originals. Unlike a template's rows, each set has one label."""
    share = len(positive) / len(texts)

    def has_one_label(copies: Sequence[str]) -> bool:
        ones = len(positive & set(copies))
        most, rate = max((ones, share), (len(copies) - ones, 1 - share))
        is_by_chance = binom.sf(most - 1, len(copies), rate) > FAMILY_CHANCE
        return most >= FAMILY_PURITY * len(copies) and not is_by_chance

    linked = _linked(texts, 2 * len(texts) // FEWEST_FAMILIES, SIMILARITIES[0])
    families = [copies for copies in linked if 2 * len(copies) > limit and has_one_label(copies)]
    return families if len(families) >= FEWEST_FAMILIES else []


def _with_families(sets: list[list[str]], families: list[list[str]]) -> list[list[str]]:
    """Joins each family with the sets that it overlaps."""
    if not families:
        return sets
    related = DisjointSet(chain(*sets, *families))
    for first, *others in chain(sets, families):
        for other in others:
            related.merge(first, other)
    return [*map(list, related.subsets())]


def _linked(texts: Sequence[str], max_texts: int, similarity: float) -> list[list[str]]:
    """Chains similar texts into sets, ignoring wording that more than `max_texts` share."""
    left, right = np.concatenate(list(_similar_pairs(sketch(texts, max_texts), similarity)), axis=1)
    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(len(texts), len(texts)))
    _, component = connected_components(graph, directed=False)
    sets: dict[int, list[str]] = {}
    for row in np.union1d(left, right):
        sets.setdefault(component[row], []).append(texts[row])
    return list(sets.values())


def _similar_pairs(sketches: Sketches, similarity: float) -> Iterator[Int[np.ndarray, "2 pair"]]:
    yield np.empty((2, 0), int)
    for neighbours in _neighbours(sketches):
        for start in range(0, neighbours.shape[1], PAIRS_AT_ONCE):
            pairs = neighbours[:, start : start + PAIRS_AT_ONCE]
            shared, similarities = compare(*sketches[pairs])
            yield pairs[:, (shared >= MIN_SHARED) & (similarities >= similarity)]


def _neighbours(sketches: Sketches) -> Iterator[Int[np.ndarray, "2 pair"]]:
    """Yields the rows that lie side by side when sorted by four min-hashes, in 32 such orders."""
    rows = len(sketches)
    for hashes in (sketches.reshape(rows, 16, -1).min(2), sketches.reshape(rows, -1, 16).min(1)):
        for first in range(16):
            keys = np.zeros(rows, np.uint64)
            for offset in (0, 1, 3, 7):
                keys = keys << 16 | (hashes[:, (first + offset) % 16] >> 8).astype(np.uint16)
            order = np.argsort(keys, kind="stable")
            leading = hashes[order, first]
            alike = (leading[:-1] == leading[1:]) & (leading[1:] != EMPTY)
            yield np.stack([order[:-1][alike], order[1:][alike]])
