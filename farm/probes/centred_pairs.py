"""The frame of the methods that centre each side of the pairs and fit one unit direction."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from farm.probes.descent import Loss, descend, random_starts
from farm.probes.probe import Candidate, Direction, Fitter, Labels, Probe, Vectors, is_constant

Directions = Iterable[tuple[Direction, dict[str, Any]]]
"""Directions, best first, each with the other fields of its `Candidate`."""


class CentredPairFitter(Fitter):
    """Centres each side, finds directions, scales them to length 1 and points them at "true"."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        pos, neg = map(centre, sides)
        towards_true = pair_mean_difference(pos, neg, labels)
        if all(map(is_constant, sides)) or not towards_true.any():
            return []
        candidates = []
        for direction, fields in self.directions(pos, neg, labels, seed):
            if direction.any():
                unit = direction / direction.norm()
                unit = -unit if unit @ towards_true < 0 else unit
                candidates.append(Candidate(Probe.centred(unit, sides[0], sides[1]), **fields))
        return candidates

    @abstractmethod
    def directions(self, pos: Vectors, neg: Vectors, labels: Labels, seed: int) -> Directions: ...


@dataclass(frozen=True)
class DescentFitter(CentredPairFitter):
    """Minimises a loss that needs no labels. Each start gives a candidate at each of `steps`."""

    loss_class: ClassVar[type[Loss]]
    starts: int = 1
    steps: tuple[int, ...] = (1000,)

    def directions(self, pos: Vectors, neg: Vectors, labels: Labels, seed: int) -> Directions:
        loss, starts = self.loss_class(pos, neg), random_starts(self.starts, pos.shape[1], seed)
        outcomes = [
            (weights[start], {"seed": start, "steps": steps, "loss": value})
            for steps, weights in descend(loss, starts, self.steps)
            for start, value in enumerate(loss(weights).tolist())
        ]
        return sorted(outcomes, key=lambda outcome: outcome[1]["loss"])


def centre(vectors: Vectors) -> Vectors:
    return (vectors - vectors.mean(dim=0, dtype=torch.float64)).float()


def pair_mean_difference(pos: Vectors, neg: Vectors, labels: Labels) -> Direction:
    """Subtracts the mean of the pairs' false members from that of their true members."""
    return ((2 * labels - 1)[:, None] * (pos - neg)).mean(dim=0)
