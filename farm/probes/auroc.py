"""The AUROC of many directions' scores at once."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from farm.probes.probe import Labels

SCORES_AT_ONCE = 2**22

Scores = Float[Tensor, "direction row"]


def auroc(scores: Scores, labels: Labels) -> Float[Tensor, " direction"]:
    return auroc_numerator(scores, labels).double() / auroc_denominator(labels)


def auroc_numerator(scores: Scores, labels: Labels) -> Int[Tensor, " direction"]:
    """Counts, over pairs of a true and a false row, 2 if the true one is higher and 1 for a tie."""
    counts = []
    for part in scores.split(max(1, SCORES_AT_ONCE // (len(labels) + 1))):
        false, true = part[:, labels == 0].sort().values, part[:, labels == 1].contiguous()
        below = torch.searchsorted(false, true) + torch.searchsorted(false, true, right=True)
        counts.append(below.sum(1))
    return torch.cat(counts)


def auroc_denominator(labels: Labels) -> int:
    return 2 * int(labels.sum()) * int((1 - labels).sum())
