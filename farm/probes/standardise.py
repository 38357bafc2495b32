"""Scales each channel to unit variance for a fit, and folds that into the probe afterwards."""

from collections.abc import Sequence
from typing import Self

import torch

from farm.probes.batch import Training
from farm.probes.probe import Direction, Probe, Vectors


class Standardised:
    """Sides laid end to end. Each channel has unit variance, or is 0 if only rounding varies."""

    def __init__(self, sides: Sequence[Vectors]) -> None:
        joined = torch.cat(list(sides), dim=1)
        self._sides, self._mean = len(sides), joined.mean(dim=0, dtype=torch.float64).float()
        spread = joined.sub_(self._mean).std(dim=0, correction=0)
        self._gain = gain_of(spread, self._mean)
        self.vectors = joined.mul_(self._gain)

    @classmethod
    def of(cls, training: Training) -> Self:
        return cls(training.sides)

    def probe(self, direction: Direction, bias: float) -> Probe:
        """Makes the probe that scores the raw sides as this hyperplane scores `vectors`."""
        direction = direction.float() * self._gain
        bias -= float(self._mean.double() @ direction.double())
        return Probe.joined(direction, bias, self._sides)


def gain_of(spread: Direction, mean: Direction) -> Direction:
    return torch.where(spread > 1e-6 * mean.abs(), 1 / spread, 0)
