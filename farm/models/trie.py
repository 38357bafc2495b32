"""Prefix trees: each distinct prefix of a set of passes is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from farm.models.passes import Pass


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, so node j is above node i exactly when j ≤ i < ends[j]."""

    passes: Sequence[Pass]
    paths: list[list[int]]
    """For each pass, the node of each of its tokens."""
    tokens: list[int]
    depths: list[int]
    ends: list[int]

    def __len__(self) -> int:
        return len(self.tokens)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix."""
    forks = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(forks, min(len(first), len(second)))


def in_prefix_order(passes: Iterable[Pass]) -> list[Pass]:
    return sorted(passes, key=lambda one: one.symbols)


def count_nodes(passes: Sequence[Pass]) -> int:
    """The size of the tree of passes that are in prefix order."""
    return sum(len(one.tokens) for one in passes) - sum(_shared_with_previous(passes))


def partition(
    passes: Sequence[Pass], *, nodes: int, count: int | None = None
) -> list[Sequence[Pass]]:
    """Cuts passes in prefix order into runs of at most `nodes` tree nodes and `count` passes.

    A pass longer than `nodes` makes a run of its own.
    """
    shared = _shared_with_previous(passes)
    runs = []
    start = 0
    while start < len(passes):
        limit = min(len(passes), start + (count or len(passes)))
        stop, size = start + 1, len(passes[start].tokens)
        while stop < limit and (size := size + len(passes[stop].tokens) - shared[stop]) <= nodes:
            stop += 1
        if stop < len(passes):
            # A prefix that spans the cut is computed twice, so step back to where it is shortest.
            stop = min(range(stop, (start + stop) // 2, -1), key=shared.__getitem__)
        runs.append(passes[start:stop])
        start = stop
    return runs


def build_trie(passes: Sequence[Pass]) -> Tree:
    """The tree of passes that are in prefix order."""
    tree = Tree(passes, paths=[], tokens=[], depths=[], ends=[])
    path: list[int] = []
    for one, shared in zip(passes, _shared_with_previous(passes), strict=True):
        first, fresh = len(tree), len(one.tokens) - shared
        path = [*path[:shared], *range(first, first + fresh)]
        tree.paths.append(path)
        tree.tokens.extend(one.tokens[shared:])
        tree.depths.extend(range(shared, len(one.tokens)))
        tree.ends.extend([0] * fresh)
        for node in path:
            tree.ends[node] = first + fresh
    return tree


def _shared_with_previous(passes: Sequence[Pass]) -> list[int]:
    return [0, *(shared_length(a.symbols, b.symbols) for a, b in pairwise(passes))]
