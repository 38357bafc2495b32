"""The AUROC of very many random directions, in memory that does not grow with their number."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from farm.probes.probe import Labels, Vectors

AT_ONCE = 1024


def half_wins(scores: Float[Tensor, "direction row"], labels: Labels) -> Int[Tensor, " direction"]:
    """Over pairs of a true and a false row: 2 where the true one scores higher, and 1 for a tie."""
    false, true = scores[:, labels == 0].sort().values, scores[:, labels == 1].contiguous()
    return (torch.searchsorted(false, true) + torch.searchsorted(false, true, right=True)).sum(1)


def most_half_wins(labels: Labels) -> int:
    return 2 * int(labels.sum()) * int((1 - labels).sum())


def auroc_counts(
    train: tuple[Vectors, Labels], test: tuple[Vectors, Labels], count: int, seed: int
) -> Int[Tensor, " value"]:
    """How many directions have each test AUROC, from 0 to 1 in equal steps.

    A direction is turned round if its training AUROC is below a half.
    """
    generator = torch.Generator().manual_seed(seed)
    most = most_half_wins(test[1])
    # AUROC ignores an offset, which would cost float32 the digits that rank the rows.
    train_rows, test_rows = ((rows - rows.double().mean(0)).float().T for rows, _ in (train, test))
    counts = torch.zeros(most + 1, dtype=torch.int64)
    for done in range(0, count, AT_ONCE):
        directions = torch.randn(min(AT_ONCE, count - done), len(test_rows), generator=generator)
        turned = 2 * half_wins(directions @ train_rows, train[1]) < most_half_wins(train[1])
        wins = half_wins(directions @ test_rows, test[1])
        counts += torch.where(turned, most - wins, wins).bincount(minlength=most + 1)
    return counts
