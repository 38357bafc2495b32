"""Packs passes into batches under a token budget, and lays a batch out as model inputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import PreTrainedConfig

from farm.models.architectures import TREE_ARCHITECTURES, rope_regime
from farm.models.passes import Pass
from farm.models.trees import Tree, cut, grow, in_prefix_order


@dataclass(frozen=True)
class Budget:
    tree_nodes: int
    """Attention within a tree is dense, so a larger one costs more for each node."""
    batch_tokens: int
    """Rows times the longest row."""


@dataclass(frozen=True)
class Batch:
    """One tree to a row, padded on the right. Without prefix sharing, each tree is one pass."""

    trees: Sequence[Tree]

    @property
    def length(self) -> int:
        return max(map(len, self.trees))

    def paths(self) -> Iterator[tuple[Pass, list[int]]]:
        """Each pass, with the index of each of its tokens in the flattened batch."""
        length = self.length
        for row, tree in enumerate(self.trees):
            for one, path in zip(tree.passes, tree.paths, strict=True):
                yield one, [row * length + node for node in path]

    def inputs(
        self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device
    ) -> dict[str, Any]:
        tokens = self._pad([tree.tokens for tree in self.trees], device)
        ends = self._pad([tree.ends for tree in self.trees], device)
        if config.model_type not in TREE_ARCHITECTURES:
            return {"input_ids": tokens, "attention_mask": (ends > 0).long()}

        depths = self._pad([tree.depths for tree in self.trees], device)
        key = torch.arange(self.length, device=device)
        query = key[:, None]
        # Padding attends to itself, as a row with nothing to attend to can give NaN.
        above = (key <= query) & (query < ends[:, None, :]) | (key == query)
        windows = TREE_ARCHITECTURES[config.model_type]
        window = None if windows == "none" else config.sliding_window
        mask: Tensor | dict[str, Tensor] = _additive(above, dtype)
        if window is not None:
            near = _additive(above & (depths[:, :, None] - depths[:, None, :] < window), dtype)
            by_type = {"full_attention": _additive(above, dtype), "sliding_attention": near}
            mask = near if windows == "every-layer" else by_type
        return {"input_ids": tokens, "position_ids": depths, "attention_mask": mask}

    def _pad(self, rows: list[list[int]], device: torch.device) -> Int[Tensor, "row node"]:
        length = self.length
        return torch.tensor([row + [0] * (length - len(row)) for row in rows], device=device)


def pack(passes: Sequence[Pass], config: PreTrainedConfig, budget: Budget) -> Iterator[Batch]:
    """Batches that depend on the set of passes alone, not on their order."""
    regimes = defaultdict(list)
    for one in in_prefix_order(passes):
        regimes[rope_regime(config.get_text_config(), len(one.tokens))].append(one)
    per_tree = None if config.model_type in TREE_ARCHITECTURES else 1
    for alike in regimes.values():
        trees = [grow(run) for run in cut(alike, nodes=budget.tree_nodes, count=per_tree)]
        trees.sort(key=len, reverse=True)
        start = 0
        while start < len(trees):
            rows = max(1, budget.batch_tokens // len(trees[start]))
            yield Batch(trees[start : start + rows])
            start += rows


def _additive(
    allowed: Bool[Tensor, "row query key"], dtype: torch.dtype
) -> Float[Tensor, "row 1 query key"]:
    # Eager attention adds the mask to its logits, so a boolean one would be silently wrong.
    mask = torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)
    return mask[:, None]
