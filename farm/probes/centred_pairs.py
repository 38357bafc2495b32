"""The frame of the methods that centre each side of the pairs and fit one unit direction."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeGuard

import torch

from farm.probes.descent import Loss, Objective, descend, random_starts
from farm.probes.joint import JointFitter
from farm.probes.probe import Candidate, Direction, Labels, Probe, Vectors, is_constant

Directions = Iterable[tuple[Direction, dict[str, Any]]]
"""Directions, best first, each with the other fields of its `Candidate`."""


class CentredPairFitter(JointFitter):
    """Centres each side, finds directions, scales them to length 1 and points them at "true"."""

    @staticmethod
    def fit_jointly(
        fitters: Sequence["CentredPairFitter"], sides: Sequence[Vectors], labels: Labels, seed: int
    ) -> list[list[Candidate]]:
        means = [side.mean(dim=0, keepdim=True, dtype=torch.float64) for side in sides]
        pos, neg = ((side - mean).float() for side, mean in zip(sides, means, strict=True))
        towards_true = pair_mean_difference(pos, neg, labels)
        if all(map(is_constant, sides)) or not towards_true.any():
            return [[] for _ in fitters]

        def candidate(direction: Direction, fields: dict[str, Any]) -> Candidate:
            unit = direction / direction.norm()
            unit = -unit if unit @ towards_true < 0 else unit
            return Candidate(Probe.centred(unit, means[0], means[1]), **fields)

        descending = [fitter for fitter in fitters if _descends(fitter)]
        descended = iter(_descend_jointly(descending, pos, neg, seed) if descending else ())
        outcomes = (
            next(descended) if _descends(f) else f.directions(pos, neg, labels, seed)
            for f in fitters
        )
        return [[candidate(*o) for o in directions if o[0].any()] for directions in outcomes]

    @abstractmethod
    def directions(self, pos: Vectors, neg: Vectors, labels: Labels, seed: int) -> Directions: ...


@dataclass(frozen=True)
class DescentFitter(CentredPairFitter):
    """Minimises a loss that needs no labels. Each start gives a candidate at each of `steps`."""

    loss_class: ClassVar[type[Loss]]
    starts: int = 1
    steps: tuple[int, ...] = (1000,)

    def directions(self, pos: Vectors, neg: Vectors, labels: Labels, seed: int) -> Directions:
        return _descend_jointly([self], pos, neg, seed)[0]


def _descends(fitter: CentredPairFitter) -> TypeGuard[DescentFitter]:
    """A subclass that finds its directions in its own way is left to do so."""
    return type(fitter).directions is DescentFitter.directions


def _descend_jointly(
    fitters: Sequence[DescentFitter], pos: Vectors, neg: Vectors, seed: int
) -> list[Directions]:
    objective = Objective(pos, neg, [(fitter.loss_class, fitter.starts) for fitter in fitters])
    starts = torch.cat([random_starts(fitter.starts, pos.shape[1], seed) for fitter in fitters])
    owners = [(n, start) for n, fitter in enumerate(fitters) for start in range(fitter.starts)]
    outcomes: list[list[tuple[Direction, dict[str, Any]]]] = [[] for _ in fitters]
    for steps, weights in descend(objective, starts, {s for f in fitters for s in f.steps}):
        for (n, start), row, loss in zip(owners, weights, objective(weights).tolist(), strict=True):
            if steps in fitters[n].steps:
                outcomes[n].append((row, {"seed": start, "steps": steps, "loss": loss}))
    return [sorted(own, key=lambda outcome: outcome[1]["loss"]) for own in outcomes]


def centre(vectors: Vectors) -> Vectors:
    return (vectors - vectors.mean(dim=0, dtype=torch.float64)).float()


def pair_mean_difference(pos: Vectors, neg: Vectors, labels: Labels) -> Direction:
    """Subtracts the mean of the pairs' false members from that of their true members."""
    return ((2 * labels - 1)[:, None] * (pos - neg)).mean(dim=0)
