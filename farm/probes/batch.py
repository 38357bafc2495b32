"""Fits many methods on many layers together, on whichever device holds their vectors.

A `BatchFitter` prepares one layer, and yields the problems that need an iterative solver. Problems
on the same rows share each pass over them, and those of several layers are solved as one batch.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from typing import Any, Self, TypeVar

from farm.probes.probe import Candidate, Fitter, Labels, Vectors

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Training:
    """One layer's training rows."""

    sides: Sequence[Vectors]
    labels: Labels
    seed: int
    _prepared: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, prepare: Callable[[Self], Result]) -> Result:
        """Gives `prepare(self)`, which is computed once for all the fitters that ask for it."""
        if prepare not in self._prepared:
            self._prepared[prepare] = prepare(self)
        prepared: Result = self._prepared[prepare]
        return prepared


@dataclass(frozen=True, eq=False)
class Problem(ABC):
    vectors: Vectors
    """Problems of one kind that hold this very tensor share their matrix products."""

    @property
    @abstractmethod
    def settings(self) -> Hashable:
        """Gives all that must be equal in each layer of a batch."""

    @classmethod
    @abstractmethod
    def solve(cls, layers: Sequence[Sequence[Self]]) -> Sequence[Sequence[Any]]:
        """Gives each problem the solution that it would get alone, up to rounding."""


Steps = Generator[Sequence[Problem], list[Any], Result]
"""Yields problems, is sent their solutions, and returns a result."""


class BatchFitter(Fitter):
    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        return solved(self.fit(Training(sides, labels, seed)))

    @abstractmethod
    def fit(self, training: Training) -> Steps[list[Candidate]]:
        """Fits one layer. It must not write to the training rows."""


def solved(steps: Steps[Result]) -> Result:
    return _run([steps])[0]


def steps_of(fitter: Fitter, training: Training) -> Steps[list[Candidate]]:
    """Fits with any fitter. One that has a `__call__` of its own gets its own copy of the rows."""
    if isinstance(fitter, BatchFitter) and type(fitter).__call__ is BatchFitter.__call__:
        return (yield from fitter.fit(training))
    return fitter([side.clone() for side in training.sides], training.labels.clone(), training.seed)


def fit_layers(
    fitters: Sequence[Fitter], layers: Sequence[Training]
) -> list[list[list[Candidate]]]:
    """Gives the candidates of each layer and fitter."""
    fits = iter(_run([steps_of(fitter, layer) for layer, fitter in product(layers, fitters)]))
    return [[next(fits) for _ in fitters] for _ in layers]


def _run(fits: Sequence[Steps[Result]]) -> list[Result]:
    results: dict[int, Result] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(fits)))
    while answers:
        asked = {}
        for number, solutions in answers.items():
            try:
                asked[number] = fits[number].send(solutions)
            except StopIteration as end:
                results[number] = end.value
        solved = _solve([*chain(*asked.values())])
        answers = {number: [solved[p] for p in problems] for number, problems in asked.items()}
    return [results[number] for number in range(len(fits))]


def _solve(problems: Sequence[Problem]) -> dict[Problem, Any]:
    by_vectors, batches, solved = defaultdict(list), defaultdict(list), dict[Problem, Any]()
    for problem in problems:
        by_vectors[type(problem), id(problem.vectors)].append(problem)
    for (kind, _), layer in by_vectors.items():
        vectors = layer[0].vectors
        batches[kind, vectors.shape, vectors.dtype, *(p.settings for p in layer)].append(layer)
    for layers in batches.values():
        solved.update(zip(chain(*layers), chain(*layers[0][0].solve(layers)), strict=True))
    return solved
