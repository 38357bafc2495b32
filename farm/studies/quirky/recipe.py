"""The fitter behind each of this study's seven methods."""

from collections.abc import Mapping
from dataclasses import dataclass

from farm.probes.batch import BatchFitter, Steps, Training, steps_of
from farm.probes.ccs import ErasedCCS
from farm.probes.crc import CRC
from farm.probes.lda import LDA
from farm.probes.logistic import Logistic
from farm.probes.mean_difference import MeanDifference
from farm.probes.probe import Candidate, Fitter

SINGLE = ("lr", "mean-diff", "lda")
UNSUPERVISED = ("ccs", "crc")
FITTERS: Mapping[str, Fitter] = {
    "lr": Logistic(penalty=0.001),
    "mean-diff": MeanDifference(),
    "lda": LDA(),
    "lr-pair": Logistic(penalty=0.001),
    "mean-diff-pair": MeanDifference(),
    "ccs": ErasedCCS(penalty=0.005, starts=10),
    "crc": CRC(),
}


def sides_of(method: str) -> tuple[str, ...]:
    return ("single",) if method in SINGLE else ("pos", "neg")


@dataclass(frozen=True)
class QuirkyFitter(BatchFitter):
    """Fits one of `FITTERS`, by its name."""

    method: str

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        return steps_of(FITTERS[self.method], training)

    def gpu_work(self, rows: int, width: int) -> float:
        return FITTERS[self.method].gpu_work(rows, width)
