"""How this study fits each of its seven methods."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from farm.probes.contrast import random_starts
from farm.probes.erased import ErasedPairs
from farm.probes.linear import discriminant, log_odds_slope, logistic, mean_difference
from farm.probes.probe import Candidate, Direction, Fitter, Labels, Probe, Vectors, is_constant
from farm.probes.random_directions import half_wins, most_half_wins
from farm.studies.quirky.settings import Method

RECIPE = "quirky"
SINGLE = ("lr", "mean-diff", "lda")
UNSUPERVISED = ("ccs", "crc")

LR_PENALTY = 0.001
CCS_PENALTY = 0.005
CCS_STARTS = 10


def sides_of(method: str) -> tuple[str, ...]:
    return ("single",) if method in SINGLE else ("pos", "neg")


@dataclass(frozen=True)
class QuirkyFitter(Fitter):
    method: Method

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        if len(labels.unique()) < 2 or all(map(is_constant, sides)):
            return []
        exact = [side.double() for side in sides]
        if self.method in UNSUPERVISED:
            found = self._unsupervised(ErasedPairs.of(*exact), labels, seed)
        else:
            found = [Candidate(self._supervised(exact, labels))]
        return found if found[0].probe.direction.any() else []

    def _supervised(self, sides: Sequence[Vectors], labels: Labels) -> Probe:
        vectors = torch.cat(list(sides), dim=1)
        if self.method in ("lr", "lr-pair"):
            direction, bias = logistic(vectors, labels, penalty=LR_PENALTY)
        else:
            fit = discriminant if self.method == "lda" else mean_difference
            direction, bias = fit(vectors, labels)
            if 2 * half_wins((vectors @ direction)[None], labels) < most_half_wins(labels):
                direction, bias = -direction, -bias
        # The direction is stored in float32, and the bias takes up what that does to the mean.
        stored = direction.float()
        bias += float(vectors.mean(dim=0) @ (direction - stored))
        is_unit = self.method.startswith("mean-diff")
        scale = abs(log_odds_slope(vectors @ direction, labels)) if is_unit else 1.0
        return Probe.joined(stored, bias, len(sides), scale)

    def _unsupervised(self, pairs: ErasedPairs, labels: Labels, seed: int) -> list[Candidate]:
        if self.method == "crc":
            return [Candidate(_platt_scaled(pairs, pairs.principal_difference(), labels))]
        starts = random_starts(CCS_STARTS, pairs.pos.shape[1] + 1, seed)
        outcomes = [(*pairs.consistent(each, CCS_PENALTY), n) for n, each in enumerate(starts)]
        return [
            Candidate(_platt_scaled(pairs, direction, labels), start, loss=loss)
            for direction, loss, start in sorted(outcomes, key=lambda outcome: outcome[1])
        ]


def _platt_scaled(pairs: ErasedPairs, direction: Direction, labels: Labels) -> Probe:
    """Scores t·w·(e(h⁺) − e(h⁻)), where t, and with it the sign, is fitted to the labels."""
    scores = torch.cat([pairs.pos, pairs.neg]) @ direction
    spread = float(scores.std()) or 1.0
    slope, _ = logistic(scores[:, None] / spread, torch.cat([labels, 1 - labels]), penalty=0)
    folded = (pairs.fold(direction) * slope / spread).float()
    return Probe(folded, 0.0, -folded, combine="sum")
