"""Packs passes into batches under a token budget, and lays each out in arrays on the host."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int
from transformers import PreTrainedConfig

from farm.models.architectures import rope_regime, sliding_window
from farm.models.edits import Edit
from farm.models.passes import Pass
from farm.models.trie import Nodes, Tree, build_trie, in_prefix_order, partition, split_by_sharing
from farm.prompts import tokens_by_vector, tokens_of

# Rows that would be padded more than this are better off end to end, in a tree.
MIN_FILL = 0.95

Paths = Sequence[tuple[Pass, Sequence[int]]]
"""Each pass, with the index of each of its tokens in the flattened batch."""


@dataclass(frozen=True, eq=False)
class Reads:
    nodes: Nodes
    lengths: Int[np.ndarray, " read"]
    """Each vector is the mean of so many of the nodes."""

    @classmethod
    def of(cls, paths: Paths) -> Self:
        nodes = [path[at] for p, path in paths for read in p.reads for at in tokens_of(read)]
        lengths = [n for p, _ in paths for read in p.reads for n in tokens_by_vector(read)]
        return cls(_array(nodes), _array(lengths))


@dataclass(frozen=True, eq=False)
class Answers:
    nodes: Nodes
    """Those whose logits are needed."""
    steps: Int[np.ndarray, "step 2"]
    """For each token of each answer, the place in `nodes` that predicts it, and its id."""
    lengths: Int[np.ndarray, " answer"]

    @classmethod
    def of(cls, paths: Paths) -> Self:
        places: dict[int, int] = {}
        steps, lengths = [], []
        for forward_pass, path in paths:
            for start, stop in forward_pass.answers:
                lengths.append(stop - start)
                for at in range(start, stop):
                    place = places.setdefault(path[at - 1], len(places))
                    steps.append((place, forward_pass.tokens[at]))
        return cls(_array(list(places)), _array(steps), _array(lengths))


@dataclass(frozen=True, eq=False)
class Batch:
    """One row that holds a tree of all its passes, or else a row for each, padded on the right.

    Reads and answers are in the order of `passes`.
    """

    passes: Sequence[Pass]
    tokens: Int[np.ndarray, "row node"]
    tree: Tree | None
    reads: Reads
    answers: Answers
    edits: Sequence[tuple[Edit, Nodes]]
    """Each node is edited once, however many passes share it."""

    @classmethod
    def of(cls, passes: Sequence[Pass], *, is_tree: bool) -> Self:
        """Lays the passes out as a tree, for which they must be in prefix order, or as rows."""
        tree: Tree | None = None
        nodes: Sequence[Sequence[int]]
        if is_tree:
            tree, nodes = build_trie(passes)
            tokens = tree.tokens[None]
        else:
            length = max(len(p.tokens) for p in passes)
            tokens = np.zeros((len(passes), length), np.int64)
            for row, forward_pass in zip(tokens, passes, strict=True):
                row[: len(forward_pass.tokens)] = forward_pass.tokens
            nodes = [range(start, start + length) for start in range(0, tokens.size, length)]
        paths = list(zip(passes, nodes, strict=True))
        return cls(passes, tokens, tree, Reads.of(paths), Answers.of(paths), _edits(paths))

    def halves(self) -> list[Self]:
        middle, is_tree = len(self.passes) // 2, self.tree is not None
        halves = self.passes[:middle], self.passes[middle:]
        return [self.of(half, is_tree=is_tree) for half in halves]


def pack(
    passes: Sequence[Pass], config: PreTrainedConfig, tokens: int, *, as_trees: bool
) -> Iterator[Batch]:
    """Yields batches of about `tokens`, which depend on the set of passes, not on their order."""
    regimes = defaultdict(list)
    for forward_pass in in_prefix_order(passes):
        regimes[rope_regime(config, len(forward_pass.tokens))].append(forward_pass)
    for same_regime in regimes.values():
        if as_trees:
            rows, rest = _split_off_rows(same_regime, config, tokens)
        else:
            longest_first = sorted(same_regime, key=lambda p: -len(p.tokens))
            rows, rest = list(_row_batches(longest_first, tokens, 0)), []
        yield from (Batch.of(group, is_tree=False) for group in rows)
        yield from (Batch.of(run, is_tree=True) for run in partition(rest, nodes=tokens))


def is_plainly_causal(config: PreTrainedConfig, length: int) -> bool:
    """Tells whether a fused causal kernel, with no mask, is exact for a row of that length."""
    return config._attn_implementation != "eager" and length <= (sliding_window(config) or length)


def _split_off_rows(
    passes: Sequence[Pass], config: PreTrainedConfig, tokens: int
) -> tuple[list[Sequence[Pass]], list[Pass]]:
    """Returns batches of rows that share nothing, and the passes that are left for trees."""
    rest, alone = split_by_sharing(passes)
    causal: list[Pass] = []
    for forward_pass in alone:
        is_causal = is_plainly_causal(config, len(forward_pass.tokens))
        (causal if is_causal else rest).append(forward_pass)
    full: list[Sequence[Pass]] = []
    thin: list[Sequence[Pass]] = []
    for rows in _row_batches(causal, tokens, MIN_FILL):
        (full if 2 * len(rows) * len(rows[0].tokens) >= tokens else thin).append(rows)
    # Each batch reads all the weights, so thin ones join a tree, unless that saves no batch.
    if len(thin) == 1 and not rest:
        return full + thin, []
    return full, in_prefix_order([*rest, *(p for rows in thin for p in rows)])


def _row_batches(passes: Sequence[Pass], tokens: int, min_fill: float) -> Iterator[Sequence[Pass]]:
    """Cuts passes, longest first, into batches of which at least that share is not padding."""
    start = 0
    while start < len(passes):
        length = len(passes[start].tokens)
        rows = passes[start : start + max(1, tokens // length)]
        fills = np.cumsum([len(p.tokens) for p in rows]) / np.arange(1, len(rows) + 1) / length
        count = int((fills >= min_fill).sum())
        yield rows[:count]
        start += count


def _edits(paths: Paths) -> list[tuple[Edit, Nodes]]:
    targets: dict[str, tuple[Edit, set[int]]] = {}
    for forward_pass, path in paths:
        if forward_pass.edit and forward_pass.edited:
            _, nodes = targets.setdefault(forward_pass.edit.key, (forward_pass.edit, set()))
            nodes.update(path[index] for index in forward_pass.edited)
    return [(edit, _array(sorted(nodes))) for edit, nodes in targets.values()]


def _array(values: Sequence[object]) -> Int[np.ndarray, "..."]:
    return np.array(values, np.int64)
