"""Fits on a batch of layers against the same fits one at a time, and the solvers' twins."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from farm.probes import device_check
from farm.probes.batch import Training, fit_layers
from farm.probes.ccs import ErasedCCS
from farm.probes.logistic import Logistic, StandardisedLogistic
from farm.probes.probe import Probe
from farm.studies.classify.recipe import fitter_of
from farm.studies.quirky import recipe as quirky
from farm.studies.truth_judgment.recipe import fitter
from tests import literal
from tests.probes.other_device import DEVICE, OtherDevice

CLASSIFY = ("lr", "lda", "ccs", "ccr", "crc", "shuffled-labels")
FITTERS = [
    *(fitter(m, scale_free=s, starts=2, steps=(5, 30)) for m in ("ccs", "ccr") for s in (0, 1)),
    *(quirky.FITTERS[method] for method in ("lr-pair", "lda", "ccs", "crc")),
    *(fitter_of(method, (1.0, 0.01)) for method in CLASSIFY),
]
LABELS = torch.arange(60) % 2


def layers(width=6):
    """Three layers of rising scale, and one that is constant.

    No pair is near a tie, where the loss of `ccs` has a kink that L-BFGS stops at by chance.
    """
    torch.manual_seed(0)
    truth = LABELS ^ (torch.arange(60) % 10 == 0)
    signal = 3 * (torch.stack([truth, 1 - truth]) - 0.5)[..., None]
    varied = [scale * (torch.randn(2, 60, width) + signal + 3) for scale in (0.5, 1, 2)]
    return [*varied, torch.ones(2, 60, width)]


def assert_a_batch_equals_each_alone(device, width=6):
    batch = [
        Training(s.to(device).unbind(), LABELS.to(device), n) for n, s in enumerate(layers(width))
    ]
    for seed, (sides, fits) in enumerate(
        zip(layers(width), fit_layers(FITTERS, batch), strict=True)
    ):
        for one, together in zip(FITTERS, fits, strict=True):
            alone = {(c.seed, c.steps, c.penalty): c for c in one(sides.unbind(), LABELS, seed)}
            assert len(together) == len(alone)
            assert bool(alone) == (seed < 3)
            # A start that loses can end on such a kink too.
            only_best = isinstance(one, ErasedCCS)
            for candidate in together[:1] if only_best else together:
                own = candidate.seed, candidate.steps, candidate.penalty
                expected = alone[next(iter(alone)) if only_best else own].probe(*sides)
                actual = Probe.from_columns(candidate.probe.columns())(*sides)
                assert literal.relative_error(actual.numpy(), expected.numpy()) < 5e-3, one


def test_a_batch_of_layers_equals_each_layer_alone():
    assert_a_batch_equals_each_alone(torch.device("cpu"))


@pytest.mark.slow
def test_every_fitter_that_asks_for_a_gpu_keeps_its_tensors_there():
    assert all(one.gpu_work(100, 10) for one in FITTERS)
    with OtherDevice():
        assert_a_batch_equals_each_alone(DEVICE)


def test_the_check_of_a_device_passes_unless_its_products_are_wrong(monkeypatch):
    with OtherDevice():
        device_check.check_solvers(DEVICE)
        wrong = lambda left, right: left @ right * (1 if left.is_cpu else -1)  # noqa: E731
        monkeypatch.setattr("farm.probes.products.product", wrong)
        with pytest.raises(ArithmeticError, match="differs from the CPU's"):
            device_check.check_solvers(DEVICE)


@pytest.mark.parametrize(("rows", "width"), [(40, 300), (2000, 20)])
@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_newton_reaches_scikit_learns_minimum(rows, width, scale):
    torch.manual_seed(0)
    labels = (torch.rand(rows) < 0.2).long()
    x = (torch.randn(rows, width) + labels[:, None] / 2) * torch.arange(1, width + 1) ** -1.0
    x = scale * (x @ torch.randn(width, width) + 5)
    exact = x.double().numpy()
    signs, centred = 2 * labels.numpy() - 1, exact - exact.mean(0)

    def objective(scores, weights):
        return np.logaddexp(0, -signs * scores).mean() + 1e-3 * weights @ weights

    for ours, spread in [(Logistic(1e-3), 1), (StandardisedLogistic((1e-3,)), exact.std(0))]:
        theirs = LogisticRegression(C=500 / rows, solver="newton-cholesky", tol=1e-12)
        theirs.fit(centred / spread, labels)
        least = objective(theirs.decision_function(centred / spread), theirs.coef_[0])
        probe = ours([x], labels, 0)[0].probe
        reached = objective(probe(x).numpy(), probe.direction.double().numpy() * spread)
        assert reached == pytest.approx(least, rel=1e-4)
