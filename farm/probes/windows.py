"""The last few tokens at each token of rows that lie end to end."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from farm.probes.probe import Lengths


def for_each_token(values: Tensor, lengths: Lengths, tokens: int) -> Tensor:
    return values.repeat_interleave(lengths, dim=0, output_size=tokens)


def places(lengths: Lengths, tokens: int) -> Int[Tensor, " token"]:
    """Gives each token's index in its row."""
    starts = for_each_token(lengths.cumsum(0) - lengths, lengths, tokens)
    return torch.arange(tokens, device=lengths.device) - starts


def windows(
    values: Float[Tensor, "token channel"], lengths: Lengths, size: int, fill: float
) -> Float[Tensor, "size token channel"]:
    """Stacks the `size` values that end at each token, with `fill` before a row's start."""
    padded = torch.nn.functional.pad(values, (0, 0, size - 1, 0))
    ages = torch.arange(size - 1, -1, -1, device=values.device)
    is_inside = ages[:, None] <= places(lengths, len(values))
    shifted = torch.stack([padded[start : start + len(values)] for start in range(size)])
    return shifted.where(is_inside[..., None], fill)


def by_row(values: Tensor, how: str, lengths: Lengths) -> Tensor:
    return torch.segment_reduce(values, how, lengths=lengths, unsafe=True)
