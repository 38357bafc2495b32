"""The control for what wording alone gives away: a classifier of the text, with no model.

A network with random weights can tell that a hypothesis repeats its premise, or has a word that
goes with one label. A probe shows something about a model only if it does better than that.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np
from scipy.sparse import hstack
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize

from farm.stats.bootstrap import Values
from farm.studies.truth_judgment.samples import AFFIRMED, NO_PREMISE, Sample

HASHED_FEATURES = 2**16


def wording_scores(samples: Sequence[Sample]) -> dict[str, Values]:
    """Scores each sample from its text, with and without its premises. Fits training samples."""
    return {
        AFFIRMED: _fit(samples, [" ".join(sample.premises) for sample in samples]),
        NO_PREMISE: _fit(samples, [""] * len(samples)),
    }


def _fit(samples: Sequence[Sample], premises: Sequence[str]) -> Values:
    cases = [(sample.hypothesis, text) for sample, text in zip(samples, premises, strict=True)]
    train = np.array([sample.split == "train" for sample in samples])
    overlaps = np.array(
        [
            [*_overlaps(hypothesis, premise), *_overlaps(hypothesis, sample.opening)]
            for sample, (hypothesis, premise) in zip(samples, cases, strict=True)
        ]
    )
    hasher = FeatureHasher(HASHED_FEATURES, input_type="string")
    features = hstack(
        [
            StandardScaler().fit(overlaps[train]).transform(overlaps),
            normalize(hasher.transform(_words(hypothesis) for hypothesis, _ in cases)),
            normalize(hasher.transform(_pairings(*case) for case in cases)),
        ],
        format="csr",
    )
    labels = np.array([sample.label for sample in samples])
    regression = LogisticRegression(solver="liblinear", random_state=0)
    scores: Values = regression.fit(features[train], labels[train]).decision_function(features)
    return scores


def _overlaps(hypothesis: str, context: str) -> Iterator[float]:
    """Measures how many of the hypothesis's words, word pairs and trigrams the context has."""
    for pieces in (_words, _word_pairs, _trigrams):
        own, others = pieces(hypothesis), set(pieces(context))
        shared = sum(piece in others for piece in own)
        yield from (shared / max(1, len(own)), len(own) - shared, len(others))


def _pairings(hypothesis: str, premise: str) -> Iterator[str]:
    """Pairs spellings with the hypothesis's words, such as "tan" of Pakistan with "asia"."""
    return map("|".join, product(_trigrams(f"{premise} {hypothesis}"), _words(hypothesis)))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _word_pairs(text: str) -> list[str]:
    return list(map(" ".join, pairwise(_words(text))))


def _trigrams(text: str) -> list[str]:
    return re.findall(r"(?=(...))", text.lower())
