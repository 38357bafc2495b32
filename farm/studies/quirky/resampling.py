"""A layer's AUROCs on resamples that all slices share, and the AUROCs of random directions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from farm.probes.auroc import auroc
from farm.probes.probe import Vectors
from farm.requests import Layer
from farm.stats.bootstrap import Bootstrap, Draws, Mask, Values
from farm.stats.evaluator import ScoredProbe
from farm.stats.rows import Indices, Rows
from farm.studies.quirky.recipe import SINGLE, UNSUPERVISED
from farm.studies.quirky.slices import Slices
from farm.util.hashing import seed

DIRECTIONS = 1000


class Transfer(NamedTuple):
    trained_on: str
    tested_on: str
    subset: str = "all"

    def indices(self, test: Slices) -> Indices:
        return test[self.tested_on] if self.subset == "all" else test.disagreements(self.tested_on)


JUDGED = (
    Transfer("A", "B", "disagreements"),
    Transfer("B", "A", "disagreements"),
    Transfer("A", "B"),
    Transfer("AE", "AH"),
    Transfer("AE", "BH"),
    Transfer("all", "BH"),
)
"""The transfers that get a verdict."""
BOUNDS = {
    "BH": (Transfer("B", "BH"), Transfer("A", "AH")),
    "B": (Transfer("B", "B"), Transfer("A", "A")),
}
"""By test slice, the transfers of the last layer's `lr` that are the floor and the ceiling."""


@dataclass
class LayerDraws:
    own: dict[tuple[str, str], Draws] = field(default_factory=dict)
    """By method and training slice: on that slice's test rows, against the labels it was given."""
    transfers: dict[tuple[str, Transfer], Draws] = field(default_factory=dict)
    """By method and transfer, against the truth."""
    random: dict[tuple[str, Transfer], Values] = field(default_factory=dict)
    """The AUROC of each random direction in that method's input, on that transfer."""


def resample_layer(
    rows: Rows, train: Slices, test: Slices, layer: Layer, probes: Iterable[ScoredProbe]
) -> LayerDraws:
    draws, resamples = LayerDraws(), cache(lambda t: shared_resamples(rows, t.indices(test)))
    bounds = [transfer for pair in BOUNDS.values() for transfer in pair]
    random = cache(lambda form, transfer: _random_aurocs(layer, form, train, test, transfer))

    def measure(scores: Values, transfer: Transfer, labels: Mask) -> Draws:
        indices = transfer.indices(test)
        return resamples(transfer).auroc(scores[indices], labels[indices])

    for probe in probes:
        method, trained_on, _ = probe.name
        if probe.scores is None:
            continue
        if trained_on != "all":
            own = Transfer(trained_on, trained_on.removesuffix("-truth"))
            draws.own[method, trained_on] = measure(probe.scores, own, test.targets(trained_on))
        for transfer in [*JUDGED, *bounds * (method == "lr")]:
            if transfer.trained_on == trained_on:
                draws.transfers[method, transfer] = measure(probe.scores, transfer, test.alice)
                if transfer in JUDGED:
                    draws.random[method, transfer] = random(_input_form(method), transfer)
    return draws


def shared_resamples(rows: Rows, indices: Indices) -> Bootstrap:
    """Takes some rows from resamples of all test items, so that slices can be compared."""
    return rows.bootstrap(np.arange(len(rows.frame))).where(indices)


def _input_form(method: str) -> str:
    return "single" if method in SINGLE else "difference" if method in UNSUPERVISED else "pair"


def _inputs(
    slices: Mapping[tuple[str, str], Vectors], split: str, form: str, at: Indices
) -> Vectors:
    if form == "single":
        return slices[split, "single"][at]
    pos, neg = slices[split, "pos"][at], slices[split, "neg"][at]
    return pos - neg if form == "difference" else torch.cat([pos, neg], dim=1)


def _random_aurocs(
    layer: Layer, form: str, train: Slices, test: Slices, transfer: Transfer
) -> Values:
    """Scores random directions, each turned so that its true training rows have the higher mean."""
    fitted, tested = train[transfer.trained_on], transfer.indices(test)
    labels = torch.tensor(train.targets(transfer.trained_on)[fitted])
    true, false = (
        _inputs(layer.slices, "validation", form, fitted[is_kind.numpy()]).double().mean(0)
        for is_kind in (labels, ~labels)
    )
    generator = torch.Generator().manual_seed(seed("random", layer.number))
    directions = torch.randn(DIRECTIONS, len(true), generator=generator)
    directions[directions @ (true - false).float() < 0] *= -1
    # AUROC ignores an offset, which would cost float32 the digits that rank the rows.
    vectors = (_inputs(layer.slices, "test", form, tested) - false).float()
    return auroc(directions @ vectors.T, torch.tensor(test.alice[tested]).long()).numpy()
