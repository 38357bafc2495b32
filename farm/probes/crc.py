"""Contrastive representation clustering: `crc`."""

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.batch import BatchFitter, Steps, Training
from farm.probes.erasure import ErasedPairs
from farm.probes.hyperplane import gram_work, principal_axes
from farm.probes.probe import Candidate, can_fit


class CRC(BatchFitter):
    """Takes the top principal component of the erased pairs' differences."""

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        if not can_fit(training.sides, training.labels):
            return []
        pairs = training.shared(ErasedPairs.of)
        (probe,) = yield from pairs.probes(_top_axis(pairs), training.labels)
        return [Candidate(probe)] if probe.direction.any() else []

    def gpu_work(self, rows: int, width: int) -> float:
        return 2 * gram_work(rows, width)


def _top_axis(pairs: ErasedPairs) -> Float[Tensor, "1 width"]:
    gaps = torch.sub(*pairs.both.chunk(2))
    return principal_axes(gaps - gaps.mean(dim=0))[1][-1:].clone()
