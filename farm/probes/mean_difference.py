"""The difference between the classes' means: `mean-diff` and `mean-diff-pair`."""

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.batch import Steps
from farm.probes.centred_pairs import CentredPairFitter, CentredPairs, Directions
from farm.probes.hyperplane import Hyperplane, HyperplaneFitter, class_means, log_odds_slope
from farm.probes.probe import Labels, Vectors


class MeanDifference(HyperplaneFitter):
    may_point_backwards = True

    def hyperplane(self, vectors: Vectors, labels: Labels) -> Hyperplane:
        false, true = class_means(vectors, labels)
        direction = torch.nn.functional.normalize(true - false, dim=0)
        return direction, -float(direction @ (true + false)) / 2

    def scale(self, scores: Float[Tensor, " row"], labels: Labels) -> float:
        return abs(log_odds_slope(scores, labels))


class CentredPairMeanDifference(CentredPairFitter):
    def directions(self, pairs: CentredPairs) -> Steps[Directions]:
        yield from ()
        return [(pairs.towards_true, {})]
