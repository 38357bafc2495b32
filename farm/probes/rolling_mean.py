"""The highest mean of a linear probe over adjacent tokens: `rolling-mean`."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from farm.probes.batch import solved
from farm.probes.logistic import StandardisedLogistic, platt_scaling
from farm.probes.probe import (
    Candidate,
    Direction,
    Features,
    Labels,
    Lengths,
    LogOdds,
    RowProbe,
    Vectors,
    project,
)
from farm.probes.sequences import SequenceFitter, Sequences
from farm.probes.windows import by_row, for_each_token, places, windows

WINDOWS = (1, 16, 40)


@dataclass(frozen=True, eq=False)
class RollingMeanProbe(RowProbe):
    """A row that is shorter than the window gets the mean of all its tokens."""

    direction: Direction
    bias: float
    window_size: int
    scale: float = 1.0
    combine: str = "rolling-mean"

    def features(self, vectors: Vectors) -> Features:
        return self.scale * (project(vectors, self.direction[:, None]) + self.bias)

    def pool(self, features: Features, lengths: Lengths) -> LogOdds:
        sizes = for_each_token(lengths.clamp_max(self.window_size), lengths, len(features))
        means = windows(features, lengths, self.window_size, 0).sum(dim=0)[:, 0] / sizes
        is_full = places(lengths, len(features)) + 1 >= sizes
        return by_row(means.where(is_full, -torch.inf), "max", lengths)

    def calibrated(self, scores: LogOdds, labels: Labels) -> tuple[Self, float, float]:
        ((slope, shift),) = solved(platt_scaling(scores[None], labels))
        if not slope > 0:
            # Reversed, the maximum would be a minimum.
            slope, shift = 1.0, -float(scores.mean())
        scale = slope * self.scale
        return replace(self, scale=scale, bias=self.bias + shift / scale), slope, shift


@dataclass(frozen=True)
class RollingMean(SequenceFitter):
    """Fits `lr` on the rows' means, and gives a candidate for each penalty and window."""

    penalties: tuple[float, ...]

    def fit_rows(self, rows: Sequences, labels: Labels, seed: int) -> list[Candidate[RowProbe]]:
        return [
            Candidate(RollingMeanProbe(c.probe.direction, c.probe.bias, size), penalty=c.penalty)
            for c in StandardisedLogistic(self.penalties)([rows.means()], labels, seed)
            for size in WINDOWS
        ]
