import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from farm.probes.ccr import PlattScaledCCR
from farm.probes.lda import LDA
from farm.probes.logistic import StandardisedLogistic
from farm.probes.random_directions import BestRandomDirection
from farm.studies.classify.recipe import fitter_of


@pytest.fixture(params=[(200, 12), (40, 90)], ids=["tall", "wide"])
def offset(request):
    """Features offset by 100 with uneven scales, one of them constant."""
    torch.manual_seed(0)
    rows, width = request.param
    labels = torch.arange(rows) % 2
    vectors = 100 + (torch.randn(rows, width) + 0.4 * labels[:, None]) * torch.logspace(
        -1, 2, width
    )
    vectors[:, 0] = 100
    return vectors, labels


def test_lr_is_scikit_learns_on_standardised_inputs(offset):
    vectors, labels = offset
    for candidate in StandardisedLogistic((0.001, 0.1))([vectors], labels, 0):
        regression = LogisticRegression(
            C=1 / (2 * candidate.penalty * len(labels)), tol=1e-10, max_iter=9999
        )
        plain = make_pipeline(StandardScaler(), regression).fit(vectors.double(), labels)
        expected = plain.decision_function(vectors.double())
        assert candidate.probe(vectors).numpy() == pytest.approx(expected, abs=1e-2)


def test_lda_solves_with_scikit_learns_ledoit_wolf_covariance(offset):
    vectors, labels = offset
    vectors[:, 1:] += torch.randn(len(labels), 1) * vectors[:, 1:].std(dim=0)
    varying, y = vectors[:, 1:].double().numpy(), labels.numpy()
    means = np.stack([varying[y == label].mean(axis=0) for label in (0, 1)])
    spread = (varying - means[y]).std(axis=0)
    shrunk = LedoitWolf(assume_centered=True).fit((varying - means[y]) / spread)
    assert 0.01 < shrunk.shrinkage_ < 0.9
    plain = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrunk.shrinkage_)
    expected = plain.fit(varying / spread, y).decision_function(varying / spread)
    (fit,) = fitter_of("lda", ())([vectors], labels, 0)
    assert fit.probe(vectors).numpy() == pytest.approx(expected, abs=1e-4)


def test_lda_generalises_from_as_many_rows_as_channels():
    torch.manual_seed(0)
    labels = torch.arange(1200) % 2
    vectors = torch.randn(1200, 200) + 0.25 * labels[:, None]
    shrunk, plain = (
        roc_auc_score(labels[200:], fit([vectors[:200]], labels[:200], 0)[0].probe(vectors[200:]))
        for fit in (fitter_of("lda", ()), LDA())
    )
    assert plain < 0.8 < 0.95 < shrunk


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("rows", [2, 4, 40])
def test_lda_parts_labels_that_barely_vary(rows, noise):
    torch.manual_seed(0)
    labels = torch.arange(rows) % 2
    vectors = labels[:, None] + noise * torch.randn(rows, 8)
    assert ((fitter_of("lda", ())([vectors], labels, 0)[0].probe(vectors) > 0) == labels).all()


def test_the_random_control_is_turned_and_centred_on_its_training_rows(offset):
    vectors, labels = offset
    scores = BestRandomDirection()([vectors], labels, 1)[0].probe(vectors)
    assert roc_auc_score(labels, scores) > 0.6
    assert float(scores[labels == 0].mean() + scores[labels == 1].mean()) == pytest.approx(
        0, abs=1e-3
    )


def test_ccr_finds_the_mirror_between_true_and_false():
    torch.manual_seed(0)
    labels = torch.arange(200) % 2
    shared, truth = torch.randn(200, 8), torch.eye(8)[0] * 3 * (2 * labels[:, None] - 1)
    shared[:, 0] = 0
    pos, neg = shared + truth + 50, shared - truth - 20
    probe = PlattScaledCCR()([pos, neg], labels, 0)[0].probe
    assert probe.direction[0] / probe.direction.norm() > 0.99
    assert ((probe(pos, neg) > 0) == labels).all()
