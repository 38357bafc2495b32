"""Prefix trees: each distinct prefix of a set of passes is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import ne

import numpy as np
from jaxtyping import Int

from farm.models.passes import Pass

Nodes = Int[np.ndarray, " node"]
Numbers = Int[np.ndarray, " pass"]

# Sharing less of a pass than this, such as its first token, is not worth a tree's mask.
MIN_SHARE = 1 / 32


@dataclass(frozen=True, eq=False)
class Tree:
    """Nodes in depth-first order, so node j is above node i exactly when j ≤ i < ends[j]."""

    tokens: Nodes
    depths: Nodes
    ends: Nodes

    def __len__(self) -> int:
        return len(self.tokens)

    def padded(self, length: int) -> "Tree":
        """Pads with lone roots, which attend to themselves, as attending to nothing gives NaN."""
        added = (0, length - len(self))
        ends = np.concatenate([self.ends, np.arange(len(self), length) + 1])
        return Tree(np.pad(self.tokens, added), np.pad(self.depths, added), ends)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def in_prefix_order(passes: Iterable[Pass]) -> list[Pass]:
    return sorted(passes, key=lambda p: p.symbols)


def new_nodes(passes: Sequence[Pass]) -> list[int]:
    """Counts the nodes that each pass, in prefix order, adds to the tree of those before it."""
    shared = _shared_with_previous(passes)
    return [len(p.tokens) - length for p, length in zip(passes, shared, strict=True)]


def split_by_sharing(passes: Sequence[Pass]) -> tuple[list[Pass], list[Pass]]:
    """Splits passes in prefix order into those that share a prefix, and the rest, longest first."""
    sharing, alone = sharing_order([len(p.tokens) for p in passes], _shared_with_previous(passes))
    return [passes[n] for n in sharing], [passes[n] for n in alone]


def sharing_order(lengths: Sequence[int], shared: Sequence[int]) -> tuple[Numbers, Numbers]:
    """Does what `split_by_sharing` does, from lengths and those shared with the pass before."""
    sizes, edges = np.array(lengths, int), np.array([*shared, 0])
    shares = np.maximum(edges[:-1], edges[1:]) > MIN_SHARE * sizes
    alone = np.flatnonzero(~shares)
    return np.flatnonzero(shares), alone[np.argsort(-sizes[alone], kind="stable")]


def partition(
    passes: Sequence[Pass], *, nodes: int, reads: int | None = None
) -> list[Sequence[Pass]]:
    """Cuts passes into runs of at most `nodes` tree nodes and `reads` reads, or of one pass."""
    lengths, counts = [len(p.tokens) for p in passes], [len(p.reads) for p in passes]
    return [
        passes[run] for run in cut(lengths, _shared_with_previous(passes), counts, nodes, reads)
    ]


def cut(
    lengths: Sequence[int],
    shared: Sequence[int],
    counts: Sequence[int],
    nodes: int,
    reads: int | None,
) -> list[slice]:
    """Does what `partition` does, from each pass's length, shared length and number of reads.

    A run that starts with a long pass may have as many nodes again, or else it could share none.
    """
    runs = []
    start = 0
    while start < len(lengths):
        stop, size, read = start + 1, lengths[start], counts[start]
        limit = max(nodes, size + min(size, nodes))
        while stop < len(lengths):
            size += lengths[stop] - shared[stop]
            read += counts[stop]
            if size > limit or (reads is not None and read > reads):
                # A prefix that spans the cut is computed twice, so step back to the shortest.
                stop = min(range(stop, (start + stop) // 2, -1), key=shared.__getitem__)
                break
            stop += 1
        runs.append(slice(start, stop))
        start = stop
    return runs


def build_trie(passes: Sequence[Pass]) -> tuple[Tree, list[list[int]]]:
    """Builds the tree of passes in prefix order, and lists the node of each token of each pass."""
    tokens: list[int] = []
    depths: list[int] = []
    paths: list[list[int]] = []
    left: list[int] = []
    left_at: list[int] = []
    path: list[int] = []
    for forward_pass, shared in zip(passes, _shared_with_previous(passes), strict=True):
        # A node's subtree ends where the first path that does not go through it begins.
        left += path[shared:]
        left_at += [len(tokens)] * (len(path) - shared)
        new_tokens = forward_pass.tokens[shared:]
        path = [*path[:shared], *range(len(tokens), len(tokens) + len(new_tokens))]
        paths.append(path)
        tokens += new_tokens
        depths += range(shared, len(forward_pass.tokens))
    ends = np.full(len(tokens), len(tokens))
    ends[left] = left_at
    return Tree(np.array(tokens), np.array(depths), ends), paths


def _shared_with_previous(passes: Sequence[Pass]) -> list[int]:
    return [0, *(shared_length(a.symbols, b.symbols) for a, b in pairwise(passes))][: len(passes)]
