"""The AUROC of many directions' scores at once."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from farm.probes.probe import Labels

Scores = Float[Tensor, "direction row"]


def auroc(scores: Scores, labels: Labels) -> Float[Tensor, " direction"]:
    return auroc_numerator(scores, labels).double() / auroc_denominator(labels)


def auroc_numerator(scores: Scores, labels: Labels) -> Int[Tensor, " direction"]:
    """Counts, over pairs of a true and a false row, 2 if the true one is higher and 1 for a tie."""
    false, true = scores[:, labels == 0].sort().values, scores[:, labels == 1].contiguous()
    return (torch.searchsorted(false, true) + torch.searchsorted(false, true, right=True)).sum(1)


def auroc_denominator(labels: Labels) -> int:
    return 2 * int(labels.sum()) * int((1 - labels).sum())
