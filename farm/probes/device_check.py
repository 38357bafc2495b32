"""Checks that a device's solvers give the fits that the CPU's do."""

import numpy as np
import torch

from farm.probes.attention_training import Attention
from farm.probes.batch import Training, fit_layers
from farm.probes.ccr import CentredCCR
from farm.probes.ccs import CentredCCS, ErasedCCS
from farm.probes.crc import CRC
from farm.probes.kinds import probe_of
from farm.probes.logistic import Logistic, StandardisedLogistic
from farm.probes.probe import Fitter, Probe
from farm.probes.sequences import HeldSequences
from farm.probes.shrunk_lda import ShrunkLDA

FITTERS: tuple[Fitter, ...] = (
    CentredCCS(steps=(20,)),
    CentredCCR(steps=(20,)),
    ErasedCCS(),
    CRC(),
    Logistic(0.01),
    StandardisedLogistic((0.01,)),
    ShrunkLDA(),
)
LAYERS, PAIRS, WIDTH = 2, 64, 8
TOLERANCE = 0.01
"""L-BFGS stops this near its minimum."""


def check_solvers(device: torch.device) -> None:
    """Fits small layers in one batch there, and one at a time here. Raises if they differ."""
    generator, labels = torch.Generator().manual_seed(0), torch.arange(PAIRS) % 2
    layers = torch.randn(LAYERS, 2, PAIRS, WIDTH, generator=generator)
    # Pairs far from a tie, where the loss of ccs has a kink, and labels that no probe gets right.
    layers += 3 * (torch.stack([labels, 1 - labels]) - 0.5)[..., None]
    labels[:4] = 1 - labels[:4]
    batch = [Training(sides.to(device).unbind(), labels.to(device), 0) for sides in layers]
    for sides, fits in zip(layers, fit_layers(FITTERS, batch), strict=True):
        for fitter, (fit, *_) in zip(FITTERS, fits, strict=True):
            expected = fitter(sides.unbind(), labels, 0)[0].probe(*sides)
            actual = Probe.from_columns(fit.probe.columns())(*sides)
            _compare(fitter, actual, expected)
    here, there = (HeldSequences(layers[0, 0], np.full(PAIRS // 2, 2)) for _ in range(2))
    there.device = device
    for pooling in (Attention(window, seeds=(0,), steps=5, epochs=0) for window in (None, 2)):
        fitted = (pooling.fit_rows(rows, labels[: len(rows)], 0)[0].probe for rows in (there, here))
        _compare(pooling, *here.scores([probe_of(probe.columns()) for probe in fitted]))


def _compare(fitter: Fitter, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not (actual - expected).norm() <= TOLERANCE * expected.norm():
        raise ArithmeticError(f"{type(fitter).__name__} differs from the CPU's")
