"""Contrast-consistent search: `ccs`."""

from dataclasses import dataclass

from farm.probes.batch import BatchFitter, Steps, Training
from farm.probes.centred_pairs import DescentFitter
from farm.probes.descent import Loss, PairScores, random_starts
from farm.probes.erasure import ErasedPairs
from farm.probes.hyperplane import gram_work
from farm.probes.lbfgs import QuasiNewton
from farm.probes.probe import Candidate, can_fit
from farm.probes.products import Numbers, Weights

TYPICAL_PASSES = 500


class Consistency(Loss):
    """The two sides' probabilities should sum to 1, and one of them should be near 0."""

    def __call__(self, scores: PairScores, weights: Weights) -> Numbers:
        p = scores.sigmoid()
        return ((p.sum(dim=2) - 1).square() + p.amin(dim=2).square()).mean(dim=2)

    def slopes(self, scores: PairScores, weights: Weights) -> tuple[PairScores, None]:
        p = scores.sigmoid()
        other = p.flip(2)
        # The lower side takes 2p more, and in a tie each takes half of that.
        by_p = other.sub(1).mul_(2).addcmul_(p, other.sub_(p).sign_().add_(3))
        return by_p.mul_(p.addcmul(p, p, value=-1)).div_(scores.shape[3]), None


class CentredCCS(DescentFitter):
    loss_class = Consistency


@dataclass(frozen=True)
class ErasedCCS(BatchFitter):
    """Fits a direction and a bias to erased pairs by L-BFGS. The lowest unpenalised loss wins."""

    penalty: float = 0.005
    starts: int = 10

    def fit(self, training: Training) -> Steps[list[Candidate]]:
        if not can_fit(training.sides, training.labels):
            return []
        pairs = training.shared(ErasedPairs.of)
        starts = random_starts(self.starts, pairs.both.shape[1] + 1, training.seed)
        problem = QuasiNewton(pairs.both.float(), Consistency, starts, self.penalty)
        ((weights, losses),) = yield [problem]
        probes = yield from pairs.probes(weights[:, :-1].double(), training.labels)
        candidates = [Candidate(probes[n], n, loss=loss) for n, loss in enumerate(losses)]
        candidates.sort(key=lambda candidate: candidate.loss or 0)
        return candidates if candidates[0].probe.direction.any() else []

    def gpu_work(self, rows: int, width: int) -> float:
        return TYPICAL_PASSES * rows * width + gram_work(rows, width)
