"""Random directions: the control `random`, and the quirky study's random baseline."""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from farm.probes.auroc import auroc, auroc_denominator, auroc_numerator
from farm.probes.batch import BatchFitter, Steps, Training
from farm.probes.hyperplane import log_odds_slope
from farm.probes.probe import Candidate, Labels, Vectors, can_fit
from farm.probes.standardise import Standardised

AT_ONCE = 1024


@dataclass(frozen=True)
class BestRandomDirection(BatchFitter):
    """Draws directions in standardised space, and keeps the one of highest training AUROC."""

    count: int = 100

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        yield from ()
        if not can_fit(training.sides, labels := training.labels):
            return []
        standardised = training.shared(Standardised.of)
        vectors, generator = standardised.vectors, torch.Generator().manual_seed(training.seed)
        directions = torch.randn(self.count, vectors.shape[1], generator=generator).to(vectors)
        scores = directions @ vectors.T
        best = (2 * auroc_numerator(scores, labels) - auroc_denominator(labels)).abs().argmax()
        slope = log_odds_slope(scores[best], labels)
        middle = float(scores[best][labels == 0].mean() + scores[best][labels == 1].mean()) / 2
        return [Candidate(standardised.probe(slope * directions[best], -slope * middle))]


def auroc_counts(
    train: tuple[Vectors, Labels], test: tuple[Vectors, Labels], count: int, seed: int
) -> Int[Tensor, " value"]:
    """Counts the directions with each test AUROC, from 0 to 1 in equal steps, in flat memory.

    A direction is reversed if its training AUROC is below a half.
    """
    generator = torch.Generator().manual_seed(seed)
    most = auroc_denominator(test[1])
    # AUROC ignores an offset, which would cost float32 the digits that rank the rows.
    train_rows, test_rows = ((rows - rows.double().mean(0)).float().T for rows, _ in (train, test))
    counts = torch.zeros(most + 1, dtype=torch.int64)
    for done in range(0, count, AT_ONCE):
        directions = torch.randn(min(AT_ONCE, count - done), len(test_rows), generator=generator)
        is_reversed = auroc(directions @ train_rows, train[1]) < 0.5
        wins = auroc_numerator(directions @ test_rows, test[1])
        counts += torch.where(is_reversed, most - wins, wins).bincount(minlength=most + 1)
    return counts
