"""The fitter behind each of this study's methods and controls."""

from farm.probes.attention_training import Attention
from farm.probes.ccr import PlattScaledCCR
from farm.probes.ccs import ErasedCCS
from farm.probes.crc import CRC
from farm.probes.logistic import StandardisedLogistic
from farm.probes.mean_difference import MeanDifference
from farm.probes.probe import Fitter
from farm.probes.random_directions import BestRandomDirection
from farm.probes.rolling_mean import RollingMean
from farm.probes.shrunk_lda import ShrunkLDA
from farm.util.plugins import load_class


def fitter_of(method: str, penalties: tuple[float, ...]) -> Fitter:
    """Gives the fitter of a method of `settings.Method`, of a control, or of a `module:Class`."""
    fitters = {
        "lr": StandardisedLogistic(penalties),
        "lr-pair": StandardisedLogistic(penalties),
        "mean-diff": MeanDifference(),
        "mean-diff-pair": MeanDifference(),
        "lda": ShrunkLDA(),
        "ccs": ErasedCCS(),
        "ccr": PlattScaledCCR(),
        "crc": CRC(),
        "rolling-mean": RollingMean(penalties),
        "attention": Attention(),
        "rolling-attention": Attention(window_size=10),
        "shuffled-labels": StandardisedLogistic(penalties, shuffle_labels=True),
        "random": BestRandomDirection(),
        "embeddings": StandardisedLogistic(penalties),
    }
    return fitters.get(method) or load_class(method, Fitter)()  # type: ignore[type-abstract]
