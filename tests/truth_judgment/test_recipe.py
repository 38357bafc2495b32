"""Each probe against the literal form of its formula."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

from farm.probes.batch import Training, fit_layers
from farm.probes.ccr import Reflection
from farm.probes.ccs import CentredCCS, Consistency
from farm.probes.descent import Objective, random_starts
from farm.studies.truth_judgment.recipe import FITTERS, fitter
from tests import literal

METHODS = ["lr", "mean-diff", "ccs", "ccr"]
WIDTH = 12


@pytest.fixture(scope="module")
def pairs():
    """Unbalanced labels, a truth direction, and a large offset that differs between the sides."""
    torch.manual_seed(0)
    labels = (torch.rand(80) < 0.3).long()
    truth = (2 * labels - 1)[:, None] * torch.randn(WIDTH) / 3
    shared = torch.randn(80, WIDTH)
    pos, neg = (
        shared + sign * truth + torch.randn(80, WIDTH) / 2 + 30 * torch.randn(WIDTH)
        for sign in (1, -1)
    )
    return (pos, neg), labels


def centred(sides):
    return [side - side.mean(0) for side in sides]


def mass_mean(sides, labels):
    pos, neg = centred(sides)
    true = torch.stack([p if y else n for p, n, y in zip(pos, neg, labels, strict=True)])
    false = torch.stack([n if y else p for p, n, y in zip(pos, neg, labels, strict=True)])
    return true.mean(0) - false.mean(0)


def assert_points_along(probe, theta, pairs, tolerance=1e-4):
    theta = torch.as_tensor(theta).float()
    signed = theta * torch.sign(theta @ mass_mean(*pairs))
    assert (probe.direction - signed / signed.norm()).norm() < tolerance


def test_mean_diff(pairs):
    (result,) = FITTERS["mean-diff"](*pairs, seed=0)
    assert_points_along(result.probe, mass_mean(*pairs), pairs)


def test_lr_equals_scikit_learn_and_minimises_the_published_objective(pairs):
    (result,) = FITTERS["lr"](*pairs, seed=0)
    pos, neg = centred(pairs[0])
    x, y = (pos - neg).double().numpy(), pairs[1].numpy()
    fitted = LogisticRegression(fit_intercept=False, class_weight="balanced").fit(x, y)
    assert_points_along(result.probe, fitted.coef_[0], pairs)

    def objective(theta):
        weights = len(y) / (2 * np.bincount(y)[y])
        return theta @ theta / 2 + weights @ np.logaddexp(0, -(2 * y - 1) * (x @ theta))

    # scikit-learn stops at a gradient of 1e-4, a little short of the minimum.
    assert_points_along(result.probe, minimize(objective, np.zeros(WIDTH)).x, pairs, 1e-2)


def test_lr_finds_a_direction_in_tiny_vectors(pairs):
    sides, labels = [1e-5 * side for side in centred(pairs[0])], pairs[1]
    (result,) = FITTERS["lr"](sides, labels, seed=0)
    gaps = sides[0] - sides[1]
    # Where the penalty dominates, the minimum lies along the first gradient.
    assert_points_along(result.probe, gaps[labels == 1].mean(0) - gaps[labels == 0].mean(0), pairs)


@pytest.mark.parametrize(
    ("method", "loss", "starts"), [("ccs", literal.ccs_loss, 10), ("ccr", literal.ccr_loss, 1)]
)
def test_restarts_together_equal_one_at_a_time(pairs, method, loss, starts):
    result = FITTERS[method](*pairs, seed=3)
    sides = centred(pairs[0])
    thetas = [literal.adamw(loss, start, *sides, 1000) for start in random_starts(starts, WIDTH, 3)]
    losses = [float(loss(theta, *sides)) for theta in thetas]
    assert sorted(candidate.seed for candidate in result) == list(range(starts))
    assert result[0].loss == min(candidate.loss for candidate in result)
    for candidate in result:
        assert candidate.loss == pytest.approx(losses[candidate.seed], rel=1e-4)
        assert_points_along(candidate.probe, thetas[candidate.seed], pairs)


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(
    ("ours", "plain"), [(Consistency, literal.ccs_loss), (Reflection, literal.ccr_loss)]
)
def test_written_gradients_equal_autograd_even_where_sides_tie(
    pairs, ours, plain, onednn, monkeypatch
):
    if not onednn:
        monkeypatch.setattr("farm.util.onednn.IS_AVAILABLE", False)
    pos, neg = centred(pairs[0])
    neg[:5] = pos[:5]
    pos[5] = neg[5] = 0
    starts = random_starts(3, WIDTH, 0)
    expected = torch.stack([torch.func.grad(plain)(start, pos, neg) for start in starts])
    objective = Objective([torch.cat([pos, neg])], [(ours, 3)])
    (gradient,) = objective.gradient(objective.products.padded(starts[None]))
    assert gradient[:, :WIDTH] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("scale_free", [True, False])
def test_fits_that_share_a_pass_equal_those_made_alone(pairs, scale_free, monkeypatch):
    sides, labels = pairs
    fitters = [fitter(method, scale_free=scale_free) for method in METHODS]
    fitters += [fitter(m, scale_free=scale_free, starts=3, steps=(5, 20)) for m in ("ccr", "ccs")]
    alone = [one(sides, labels, 0) for one in fitters]
    steps, gradient = [], Objective.gradient
    monkeypatch.setattr(
        Objective, "gradient", lambda o, w: steps.append(len(w[0])) or gradient(o, w)
    )
    (together,) = fit_layers(fitters, [Training(sides, labels, 0)])
    for ours, theirs in zip(together, alone, strict=True):
        ours, theirs = ({(c.seed, c.steps): c for c in fit} for fit in (ours, theirs))
        assert ours.keys() == theirs.keys()
        for key, candidate in ours.items():
            assert candidate.probe(*sides) == pytest.approx(theirs[key].probe(*sides), abs=1e-4)
    assert steps == [10 + 1 + 3 + 3] * 1000


def test_a_fitter_with_a_call_of_its_own_gets_its_own_vectors(pairs):
    class Careless(CentredCCS):
        def __call__(self, sides, labels, seed):
            sides[0].zero_()
            return []

    sides, labels = pairs
    fitters = [Careless(), FITTERS["mean-diff"]]
    ((none, (fit,)),) = fit_layers(fitters, [Training(sides, labels, 0)])
    assert none == []
    assert torch.equal(fit.probe.direction, fitters[1](sides, labels, 0)[0].probe.direction)


def test_starts_fill_the_published_range():
    starts = random_starts(100, 400, seed=0)
    assert (float(starts.min()), float(starts.max())) == pytest.approx((-0.05, 0.05), rel=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_a_frozen_probe_carries_its_training_means(pairs, method):
    probe = FITTERS[method](*pairs, seed=0)[0].probe
    pos, neg = pairs[0]
    expected = literal.pair_log_odds(*(x.double().numpy() for x in (probe.direction, pos, neg)))
    assert probe(pos, neg).numpy() == pytest.approx(expected, abs=1e-5)
    assert float(probe(pos[5:6], neg[5:6])) == pytest.approx(expected[5], abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_constant_input_gives_no_direction(method):
    sides = torch.full((8, WIDTH), 0.1), torch.full((8, WIDTH), 0.7)
    assert FITTERS[method](sides, torch.arange(8) % 2, 0) == []
