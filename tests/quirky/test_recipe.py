"""Each method against scikit-learn, or the literal form of its formula."""

from typing import get_args

import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from scipy.optimize import minimize
from scipy.spatial.distance import mahalanobis
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from farm.probes import random_directions
from farm.probes.descent import random_starts
from farm.probes.erasure import ErasedPairs
from farm.stats.layers import earliest_informative
from farm.studies.quirky.anomalies import RIDGE, distances
from farm.studies.quirky.recipe import FITTERS, sides_of
from farm.studies.quirky.settings import Method
from tests import literal

WIDTH = 8


@pytest.fixture(scope="module")
def data():
    """Unbalanced labels, uneven scales, and sides that are far apart."""
    torch.manual_seed(0)
    labels = (torch.rand(120) < 0.3).long()
    truth = (2 * labels - 1)[:, None] * torch.randn(WIDTH) / 2
    scales = torch.linspace(0.5, 1.5, WIDTH)
    sides = {
        side: (sign * truth + torch.randn(120, WIDTH)) * scales + torch.randn(WIDTH)
        for side, sign in {"single": 1, "pos": 1, "neg": -1}.items()
    }
    return sides, labels


def fit(method, data):
    sides = [data[0][side] for side in sides_of(method)]
    actual = FITTERS[method](sides, data[1], seed=5)
    return actual, actual[0].probe(*sides).numpy(), torch.cat(sides, 1).double().numpy()


def assert_same(actual, expected, tolerance=1e-4):
    assert literal.relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("method", ["lr", "lr-pair"])
def test_logistic_regression(method, data):
    _, scores, x = fit(method, data)
    expected = LogisticRegression(C=500 / len(x), tol=1e-10, max_iter=10_000).fit(x, data[1])
    assert_same(scores, expected.decision_function(x))


@pytest.mark.parametrize("method", ["mean-diff", "mean-diff-pair"])
def test_difference_in_means(method, data):
    _, scores, x = fit(method, data)
    false, true = (x[data[1] == label].mean(0) for label in (0, 1))
    along = (x - (true + false) / 2) @ (true - false)
    labels = data[1].numpy()
    variance = np.mean((along - np.array([along[labels == k].mean() for k in (0, 1)])[labels]) ** 2)
    assert_same(scores, along * ((true - false) @ (true - false)) / variance)


def test_lda(data):
    (actual,), scores, x = fit("lda", data)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(x, data[1])
    assert_same(actual.probe.direction.numpy(), expected.coef_[0])
    assert scores[data[1] == 1].mean() == pytest.approx(-scores[data[1] == 0].mean())


@pytest.mark.parametrize("rows", [10, 32])
def test_lda_drops_the_directions_that_a_float32_pseudo_inverse_drops(rows):
    torch.manual_seed(0)
    x, labels = torch.randn(rows, 30) * torch.tensor([1, 1e-5]).repeat(15), torch.arange(rows) % 2
    (actual,) = FITTERS["lda"]([x], labels, 0)
    false, true = (x[labels == label].double().numpy() for label in (0, 1))
    pooled = (np.cov(false.T, bias=True) + np.cov(true.T, bias=True)) / 2
    expected = torch.linalg.pinv(torch.tensor(pooled).float()).numpy() @ (
        true.mean(0) - false.mean(0)
    )
    assert_same(actual.probe.direction.numpy(), expected)


def erased(data):
    pos, neg = data[0]["pos"].double(), data[0]["neg"].double()
    answers = torch.eye(2).double().repeat_interleave(len(pos), 0)
    eraser = LeaceEraser.fit(torch.cat([pos, neg]), answers)
    pos, neg = eraser(pos).numpy(), eraser(neg).numpy()
    assert pos.mean(0) == pytest.approx(neg.mean(0), abs=1e-8)
    return pos, neg


@pytest.mark.parametrize(("pairs", "width"), [(60, 8), (10, 64), (2, 64), (60, 1), (8, 16)])
@pytest.mark.parametrize("spread", [0, 1])
def test_erasure_equals_leace_with_more_rows_than_channels_or_fewer(pairs, width, spread):
    torch.manual_seed(0)
    noise = torch.randn(2, pairs, width).double() * torch.arange(1, width + 1) ** -0.5
    pos, neg = spread * noise + 5 * torch.randn(2, 1, width)
    both = torch.cat([pos, neg])
    expected = LeaceEraser.fit(both, (torch.arange(2 * pairs) < pairs).double())(both)
    assert ErasedPairs([pos, neg]).both == pytest.approx(expected, abs=1e-8)


def platt_scaled(w, pos, neg, labels):
    targets = np.concatenate([labels, 1 - labels])
    scaling = LogisticRegression(C=np.inf, tol=1e-10).fit(
        (np.vstack([pos, neg]) @ w)[:, None], targets
    )
    return scaling.coef_[0, 0] * (pos - neg) @ w


def test_crc(data):
    pos, neg = erased(data)
    top = PCA(1).fit(pos - neg).components_[0]
    assert_same(fit("crc", data)[1], platt_scaled(top, pos, neg, data[1].numpy()))


def test_ccs(data):
    actual, scores, _ = fit("ccs", data)
    pos, neg = erased(data)

    def loss(theta):
        a, b = (literal.sigmoid(side @ theta[:-1] + theta[-1]) for side in (pos, neg))
        return ((a + b - 1) ** 2 + np.minimum(a, b) ** 2).mean()

    starts = random_starts(10, WIDTH + 1, 5).double().numpy()
    ends = [minimize(lambda t: loss(t) + 0.005 * t @ t, start).x for start in starts]
    best = min(ends, key=loss)
    assert sorted(c.seed for c in actual) == list(range(10))
    # Two optimisers, one of them in float32, stop at slightly different points of one minimum.
    assert actual[0].loss == pytest.approx(loss(best), rel=1e-2)
    assert_same(scores, platt_scaled(best[:-1], pos, neg, data[1].numpy()), 1e-2)
    assert roc_auc_score(data[1], scores) > 0.9


@pytest.mark.parametrize("method", get_args(Method))
def test_one_class_or_a_constant_input_gives_no_probe(method, data):
    sides = [data[0][side] for side in sides_of(method)]
    assert FITTERS[method](sides, torch.ones(120).long(), 0) == []
    assert FITTERS[method]([torch.ones_like(side) for side in sides], data[1], 0) == []


def test_random_directions_are_counted_as_if_one_at_a_time(data, monkeypatch):
    monkeypatch.setattr(random_directions, "AT_ONCE", 20)
    x, labels = data[0]["single"], data[1]
    train, test = (x[:60], labels[:60]), (x[[*range(60, 100), 60]], labels[[*range(60, 100), 62]])
    counts = random_directions.auroc_counts(train, test, 50, seed=1)
    generator, expected = torch.Generator().manual_seed(1), []
    for w in torch.cat([torch.randn(n, WIDTH, generator=generator) for n in (20, 20, 10)]):
        sign = -1 if roc_auc_score(train[1], train[0] @ w) < 0.5 else 1
        expected.append(roc_auc_score(test[1], sign * (test[0] * w).sum(1)))
    assert np.linspace(0, 1, len(counts)).repeat(counts) == pytest.approx(sorted(expected))


@pytest.mark.parametrize(
    ("aurocs", "threshold", "layer"),
    [
        ([0.5, 0.87, 0.89, 0.9, 0.7], 0.95, 3),
        ([0.5, 0.87, 0.89, 0.9, 0.7], 0.9, 2),
        ([None, 0.6, 0.6], 1, 2),
        ([0.4, 0.45, 0.3, 0.2, 0.1], 0.95, 3),
        ([None, None], 0.95, None),
    ],
)
def test_the_earliest_informative_layer(aurocs, threshold, layer):
    (actual,) = earliest_informative(np.array(aurocs, float)[:, None], threshold)
    assert (None if np.isnan(actual) else actual) == layer


def test_mahalanobis_distances(data):
    x = data[0]["single"].double().numpy()
    mean, covariance = x[:50].mean(0), np.cov(x[:50].T)
    covariance += RIDGE * np.diag(covariance.diagonal())
    full, diagonal = (
        np.array([mahalanobis(row, mean, np.linalg.inv(matrix)) ** 2 for row in x])
        for matrix in (covariance, np.diag(covariance.diagonal()))
    )
    actual = distances(x, x[:50])
    assert actual["mahalanobis"] == pytest.approx(full)
    assert actual["less-diagonal"] == pytest.approx(full - diagonal)
