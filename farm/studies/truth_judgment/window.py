"""Finds the layer whose direction the intervention uses: the earliest that is accurate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from farm.probes.probe import project
from farm.prompts import PAIR_SIDES
from farm.requests import Layer, ProbeLayer, Rounds, Slice, Tables, ask
from farm.stats.bootstrap import Mask
from farm.stats.rows import Rows
from farm.studies.truth_judgment.recipe import fitter
from farm.studies.truth_judgment.samples import AFFIRMED
from farm.studies.truth_judgment.scoring import recentred
from farm.studies.truth_judgment.settings import ACCURATE

SPLITS = ("train", "validation")


@dataclass(frozen=True, eq=False)
class ValidationAccuracy:
    """Measures mean-diff at a layer. It takes no time to fit, so a loaded model waits little."""

    train_labels: Mask
    validation_labels: Mask

    def __call__(self, layer: Layer) -> tuple[Tables, float]:
        train, validation = ([layer.slices[split, side] for side in PAIR_SIDES] for split in SPLITS)
        labels = torch.tensor(self.train_labels).long()
        if not (fit := fitter("mean-diff", scale_free=True)(train, labels, 0)):
            return {}, 0.5
        projections = (project(side, fit[0].probe.direction) for side in validation)
        right = (recentred(*projections).numpy() > 0) == self.validation_labels
        return {}, float(right.mean())


def earliest_accurate(
    layers: Sequence[int], sides: Mapping[str, Slice], rows: Rows
) -> Rounds[tuple[int | None, float]]:
    """Gives that layer with its accuracy, or None with the best accuracy of any."""
    indices = {split: rows.where(variant=AFFIRMED, split=split) for split in SPLITS}
    slices = {(s, side): sides[side].take(indices[s]) for s in SPLITS for side in PAIR_SIDES}
    scorer = ValidationAccuracy(*(rows.labels[indices[split]] for split in SPLITS))
    accuracies = yield from ask(*(ProbeLayer(n, slices, scorer, placeholder=1.0) for n in layers))
    accurate = (pair for pair in zip(layers, accuracies, strict=True) if pair[1] >= ACCURATE)
    return next(accurate, (None, max(accuracies)))
