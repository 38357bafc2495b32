"""Fits that read the same rows, made in one pass over them."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from farm.probes.probe import Candidate, Fitter, Labels, Vectors


class JointFitter(Fitter):
    """Shares work with the other fitters that have the same `fit_jointly`."""

    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        return self.fit_jointly([self], sides, labels, seed)[0]

    @staticmethod
    @abstractmethod
    def fit_jointly(
        fitters: Sequence[Any], sides: Sequence[Vectors], labels: Labels, seed: int
    ) -> list[list[Candidate]]:
        """Gives each fitter the candidates that it would get alone, up to rounding."""


def fit_all(
    fitters: Sequence[Fitter], sides: Callable[[], Sequence[Vectors]], labels: Labels, seed: int
) -> list[list[Candidate]]:
    """Fits the same rows with each fitter. `sides` is called anew for each group that shares."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, fitter in enumerate(fitters):
        is_joint = isinstance(fitter, JointFitter) and type(fitter).__call__ is JointFitter.__call__
        groups[fitter.fit_jointly if is_joint else number].append(number)  # type: ignore[attr-defined]
    fitted: dict[int, list[Candidate]] = {}
    for joint, numbers in groups.items():
        if callable(joint):
            results = joint([fitters[n] for n in numbers], sides(), labels, seed)
            fitted.update(zip(numbers, results, strict=True))
        else:
            fitted[numbers[0]] = fitters[numbers[0]](sides(), labels.clone(), seed)
    return [fitted[number] for number in range(len(fitters))]
