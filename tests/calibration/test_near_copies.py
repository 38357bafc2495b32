"""Near-copies share a random label, which a probe can learn only by heart."""

import random

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import HashingVectorizer

from farm.data.groups import GroupMember, assign_splits
from farm.stats.bootstrap import Bootstrap, Estimate
from farm.studies.classify.recipe import fitter_of
from tests.calibration.rates import assert_found, assert_rare, repeats
from tests.data.copies import COPIES, passage


def auroc_on_test_rows(seed, copy, *, joined=True):
    rng = random.Random(seed)
    originals = [(passage(rng), rng.randrange(2)) for _ in range(200)]
    texts = [copy(rng, text) for text, _ in originals for _ in range(3)]
    labels = np.repeat([label for _, label in originals], 3)
    # A group for each text keeps near-copies apart.
    members = [GroupMember("", text, None if joined else text) for text in texts]
    groups, splits, *_ = map(np.array, zip(*assign_splits(members, []), strict=True))
    counts = HashingVectorizer(n_features=512, binary=True).transform(texts)
    vectors, train, test = (
        torch.tensor(counts.toarray()).float(),
        splits == "train",
        splits == "test",
    )
    (fit,) = fitter_of("lr", (0.1,))([vectors[train]], torch.tensor(labels[train]), seed)
    scores = fit.probe(vectors[test]).numpy()
    return Estimate.of(Bootstrap.over(list(groups[test])).auroc(scores, labels[test] == 1))


@repeats(8, 200)
@pytest.mark.parametrize("kind", COPIES)
def test_near_copies_with_random_labels_score_a_half(kind, repeats):
    aurocs = [auroc_on_test_rows(seed, COPIES[kind]) for seed in range(repeats)]
    values = [auroc.value for auroc in aurocs]
    print(kind, np.mean(values))
    assert np.mean(values) == pytest.approx(0.5, abs=0.3 / repeats**0.5)
    assert_rare([auroc.low > 0.5 for auroc in aurocs])


@pytest.mark.parametrize("kind", COPIES)
def test_the_same_rows_leak_when_kept_apart(kind):
    aurocs = [auroc_on_test_rows(seed, COPIES[kind], joined=False) for seed in range(3)]
    print(kind, np.mean([auroc.value for auroc in aurocs]))
    assert_found([auroc.low > 0.6 for auroc in aurocs])
