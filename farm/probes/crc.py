"""Contrastive representation clustering: `crc`."""

from collections.abc import Sequence

from farm.probes.erasure import ErasedPairs
from farm.probes.hyperplane import principal_axes
from farm.probes.probe import Candidate, Fitter, Labels, Vectors, can_fit


class CRC(Fitter):
    """Takes the top principal component of the erased pairs' differences."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if not can_fit(sides, labels):
            return []
        pairs = ErasedPairs(sides)
        gaps = pairs.pos - pairs.neg
        probe = pairs.probe(principal_axes(gaps - gaps.mean(dim=0))[1][-1], labels)
        return [Candidate(probe)] if probe.direction.any() else []
