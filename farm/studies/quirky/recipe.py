"""The fitter behind each of this study's seven methods."""

from collections.abc import Mapping

from farm.probes.ccs import ErasedCCS
from farm.probes.crc import CRC
from farm.probes.lda import LDA
from farm.probes.logistic import Logistic
from farm.probes.mean_difference import MeanDifference
from farm.probes.probe import Fitter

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
