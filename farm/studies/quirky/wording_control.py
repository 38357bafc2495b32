"""The control for what an item's wording gives away: a classifier of its text, with no model."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import LogisticRegression

from farm.stats.bootstrap import Draws
from farm.stats.rows import Rows
from farm.studies.quirky.resampling import JUDGED, Transfer, shared_resamples
from farm.studies.quirky.slices import Slices

HASHED_FEATURES = 2**16
SHORT_FIELD = 24

Fields = Sequence[Mapping[str, str]]
"""What fills the template, for each row of a split."""


def wording_aurocs(
    rows: Rows, train: Slices, test: Slices, trained: Fields, tested: Fields
) -> dict[Transfer, Draws]:
    """Fits each transfer's training slice as a probe is fitted, and resamples its test AUROC."""
    hasher, aurocs = FeatureHasher(HASHED_FEATURES, input_type="string"), {}
    inputs, unseen = (hasher.transform(map(_features, fields)) for fields in (trained, tested))
    for transfer in JUDGED:
        fitted, indices = train[transfer.trained_on], transfer.indices(test)
        labels = train.targets(transfer.trained_on)[fitted]
        if len(np.unique(labels)) == 2 and len(indices):
            regression = LogisticRegression(solver="liblinear", random_state=0)
            scores = regression.fit(inputs[fitted], labels).decision_function(unseen[indices])
            aurocs[transfer] = shared_resamples(rows, indices).auroc(scores, test.alice[indices])
    return aurocs


def _features(fields: Mapping[str, str]) -> Iterator[str]:
    """Yields each field's words, and the characters of a number or a name by their place."""
    for name, text in fields.items():
        yield from (f"{name} {word}" for word in set(re.findall(r"\w+", text.lower())))
        if len(text) <= SHORT_FIELD:
            yield from (f"{name} {place} {character}" for place, character in enumerate(text))
