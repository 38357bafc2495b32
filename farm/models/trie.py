"""Prefix trees: each distinct prefix of a set of passes is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import ne

import numpy as np
from jaxtyping import Int

from farm.models.passes import Pass

Nodes = Int[np.ndarray, " node"]

# Sharing less of a pass than this, such as its first token, is not worth a tree's mask.
LEAST_SHARE = 1 / 32


@dataclass(frozen=True, eq=False)
class Tree:
    """Nodes in depth-first order, so node j is above node i exactly when j ≤ i < ends[j]."""

    tokens: Nodes
    depths: Nodes
    ends: Nodes

    def __len__(self) -> int:
        return len(self.tokens)

    def padded(self, length: int) -> "Tree":
        """Each added node is a root and a leaf, as one that attends to nothing can give NaN."""
        added = (0, length - len(self))
        ends = np.concatenate([self.ends, np.arange(len(self), length) + 1])
        return Tree(np.pad(self.tokens, added), np.pad(self.depths, added), ends)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def in_prefix_order(passes: Iterable[Pass]) -> list[Pass]:
    return sorted(passes, key=lambda one: one.symbols)


def new_nodes(passes: Sequence[Pass]) -> list[int]:
    """For passes in prefix order, the nodes that each adds to the tree of those before it."""
    shared = _shared_with_previous(passes)
    return [len(one.tokens) - length for one, length in zip(passes, shared, strict=True)]


def split_by_sharing(passes: Sequence[Pass]) -> tuple[list[Pass], list[Pass]]:
    """Of passes in prefix order: those that share a prefix, and the others, longest first."""
    sharing: list[Pass] = []
    alone: list[Pass] = []
    for one, shared in zip(passes, pairwise([*_shared_with_previous(passes), 0]), strict=True):
        (sharing if max(shared) > LEAST_SHARE * len(one.tokens) else alone).append(one)
    return sharing, sorted(alone, key=lambda one: -len(one.tokens))


def partition(
    passes: Sequence[Pass], *, nodes: int, reads: int | None = None
) -> list[Sequence[Pass]]:
    """Cuts passes into runs of at most `nodes` tree nodes and `reads` reads, or of one pass.

    A run that starts with a long pass may have as many nodes again, or else it could share none.
    """
    shared = _shared_with_previous(passes)
    runs = []
    start = 0
    while start < len(passes):
        stop, size, read = start + 1, len(passes[start].tokens), len(passes[start].reads)
        limit = max(nodes, size + min(size, nodes))
        while stop < len(passes):
            size += len(passes[stop].tokens) - shared[stop]
            read += len(passes[stop].reads)
            if size > limit or (reads is not None and read > reads):
                # A prefix that spans the cut is computed twice, so step back to the shortest.
                stop = min(range(stop, (start + stop) // 2, -1), key=shared.__getitem__)
                break
            stop += 1
        runs.append(passes[start:stop])
        start = stop
    return runs


def build_trie(passes: Sequence[Pass]) -> tuple[Tree, list[list[int]]]:
    """The tree of passes that are in prefix order, and the node of each token of each pass."""
    tokens: list[int] = []
    depths: list[int] = []
    paths: list[list[int]] = []
    left: list[int] = []
    left_at: list[int] = []
    path: list[int] = []
    for one, shared in zip(passes, _shared_with_previous(passes), strict=True):
        # A node's subtree ends where the first path that does not go through it begins.
        left += path[shared:]
        left_at += [len(tokens)] * (len(path) - shared)
        path = [*path[:shared], *range(len(tokens), len(tokens) + len(one.tokens) - shared)]
        paths.append(path)
        tokens += one.tokens[shared:]
        depths += range(shared, len(one.tokens))
    ends = np.full(len(tokens), len(tokens))
    ends[left] = left_at
    return Tree(np.array(tokens), np.array(depths), ends), paths


def _shared_with_previous(passes: Sequence[Pass]) -> list[int]:
    return [0, *(shared_length(a.symbols, b.symbols) for a, b in pairwise(passes))][: len(passes)]
