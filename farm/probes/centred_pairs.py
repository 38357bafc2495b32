"""The frame of the methods that centre each side of the pairs and fit one unit direction."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from farm.probes.batch import BatchFitter, Steps, Training
from farm.probes.descent import Descent, Loss, random_starts
from farm.probes.probe import Candidate, Direction, Labels, Probe, Vectors, is_constant

Directions = Sequence[tuple[Direction, dict[str, Any]]]
"""Directions, best first, each with the other fields of its `Candidate`."""


class CentredPairs:
    def __init__(self, training: Training) -> None:
        sides, self.labels, self.seed = training.sides, training.labels, training.seed
        self.means = [side.mean(dim=0, dtype=torch.float64) for side in sides]
        centred = [(side - mean).float() for side, mean in zip(sides, self.means, strict=True)]
        self.both = torch.cat(centred)
        self.pos, self.neg = self.both.chunk(2)
        self.towards_true = pair_mean_difference(self.pos, self.neg, self.labels)


class CentredPairFitter(BatchFitter):
    """Centres each side, finds directions, scales them to length 1 and points them at "true"."""

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        pairs, candidates = training.shared(CentredPairs), []
        if all(map(is_constant, training.sides)) or not pairs.towards_true.any():
            return []
        for direction, fields in (yield from self.directions(pairs)):
            if direction.any():
                unit = direction / direction.norm()
                unit = -unit if unit @ pairs.towards_true < 0 else unit
                candidates.append(Candidate(Probe.centred(unit, pairs.means), **fields))
        return candidates

    @abstractmethod
    def directions(self, pairs: CentredPairs) -> Steps[Directions]: ...


@dataclass(frozen=True)
class DescentFitter(CentredPairFitter):
    """Minimises a loss that needs no labels. Each start gives a candidate at each of `steps`."""

    loss_class: ClassVar[type[Loss]]
    starts: int = 1
    steps: tuple[int, ...] = (1000,)

    def directions(self, pairs: CentredPairs) -> Steps[Directions]:
        starts = random_starts(self.starts, pairs.both.shape[1], pairs.seed)
        (outcomes,) = yield [Descent(pairs.both, self.loss_class, starts, self.steps)]
        return [(o.direction, {"seed": o.seed, "steps": o.steps, "loss": o.loss}) for o in outcomes]

    def gpu_work(self, rows: int, width: int) -> float:
        return 2 * max(self.steps) * rows * width


def centre(vectors: Vectors) -> Vectors:
    return (vectors - vectors.mean(dim=0, dtype=torch.float64)).float()


def pair_mean_difference(pos: Vectors, neg: Vectors, labels: Labels) -> Direction:
    """Subtracts the mean of the pairs' false members from that of their true members."""
    return ((2 * labels - 1)[:, None] * (pos - neg)).mean(dim=0)
