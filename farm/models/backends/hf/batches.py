"""Packs passes into batches under a token budget, and lays a batch out as model inputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import PreTrainedConfig

from farm.models.architectures import TREE_ARCHITECTURES, rope_regime
from farm.models.backends.hf.tree_attention import Branches, run_length
from farm.models.passes import Pass
from farm.models.trie import Tree, build_trie, in_prefix_order, partition


@dataclass(frozen=True)
class Batch:
    """One row that holds a tree of all its passes, or else a row for each, padded on the right."""

    passes: Sequence[Pass]
    is_tree: bool

    @cached_property
    def trees(self) -> Sequence[Tree]:
        return (
            [build_trie(self.passes)]
            if self.is_tree
            else [build_trie([one]) for one in self.passes]
        )

    @cached_property
    def length(self) -> int:
        longest = max(map(len, self.trees))
        return -(-longest // self._run_length) * self._run_length if self.is_tree else longest

    @property
    def size(self) -> int:
        return len(self.trees) * self.length

    def halves(self) -> list[Self]:
        middle = len(self.passes) // 2
        return [
            type(self)(half, self.is_tree) for half in (self.passes[:middle], self.passes[middle:])
        ]

    @cached_property
    def paths(self) -> list[tuple[Pass, list[int]]]:
        """Each pass, with the index of each of its tokens in the flattened batch."""
        return [
            (one, [row * self.length + node for node in path] if row else path)
            for row, tree in enumerate(self.trees)
            for one, path in zip(tree.passes, tree.paths, strict=True)
        ]

    def inputs(
        self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device
    ) -> dict[str, Any]:
        tokens = self._pad([tree.tokens for tree in self.trees], device)
        ends = self._pad([tree.ends for tree in self.trees], device)
        if not self.is_tree:
            return {"input_ids": tokens, "attention_mask": (ends > 0).long()}

        depths = self._pad([tree.depths for tree in self.trees], device)
        is_eager = config._attn_implementation == "eager"
        branches = Branches.of(depths[0], ends[0], self._run_length, is_eager)
        windows = TREE_ARCHITECTURES[config.model_type]
        window = None if windows == "none" else config.sliding_window
        near = branches.mask(dtype, window)
        mask: Tensor | dict[str, Tensor] = near
        if window is not None and windows == "by-layer-type":
            mask = {"full_attention": branches.mask(dtype), "sliding_attention": near}
        return {
            "input_ids": tokens,
            "position_ids": depths,
            "attention_mask": mask,
            "branches": branches,
        }

    @cached_property
    def _run_length(self) -> int:
        return run_length(max(len(one.tokens) for one in self.passes))

    def _pad(self, rows: list[list[int]], device: torch.device) -> Int[Tensor, "row node"]:
        return torch.tensor([row + [0] * (self.length - len(row)) for row in rows], device=device)


def pack(
    passes: Sequence[Pass], config: PreTrainedConfig, tokens: int, *, as_trees: bool
) -> Iterator[Batch]:
    """Batches of about so many tokens, that depend on the set of passes and not on their order."""
    regimes = defaultdict(list)
    for one in in_prefix_order(passes):
        regimes[rope_regime(config.get_text_config(), len(one.tokens))].append(one)
    for alike in regimes.values():
        if as_trees:
            # A budget below two prompts would share nothing between long ones.
            nodes = max(tokens, 2 * max(len(one.tokens) for one in alike))
            yield from (Batch(run, is_tree=True) for run in partition(alike, nodes=nodes))
            continue
        alike.sort(key=lambda one: len(one.tokens), reverse=True)
        while alike:
            rows = max(1, tokens // len(alike[0].tokens))
            yield Batch(alike[:rows], is_tree=False)
            del alike[:rows]
