"""The difference between the classes' means: `mean-diff` and `mean-diff-pair`."""

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.centred_pairs import CentredPairFitter, Directions, pair_mean_difference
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
    def directions(self, pos: Vectors, neg: Vectors, labels: Labels, seed: int) -> Directions:
        return [(pair_mean_difference(pos, neg, labels), {})]
