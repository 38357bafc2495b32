"""The interface of a probe, the linear probe, and the interface of whatever fits one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, Literal, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor
from typing_extensions import TypeVar

Vectors = Float[Tensor, "row width"]
Labels = Int[Tensor, " row"]
Direction = Float[Tensor, " width"]
Lengths = Int[Tensor, " row"]
"""Of rows whose tokens lie end to end."""
Features = Float[Tensor, "token channel"]
LogOdds = Float[Tensor, " row"]

PROBABILITY_FLOOR = 1e-6
VALUES_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class RowProbe(ABC):
    """Gives a score to each row of tokens. Its fields are numbers, words and named tensors."""

    @abstractmethod
    def features(self, vectors: Vectors) -> Features:
        """Reduces each token's vector to the few numbers that `pool` needs."""

    @abstractmethod
    def pool(self, features: Features, lengths: Lengths) -> LogOdds: ...

    def token_scores(self, features: Features) -> Float[Tensor, " token"]:
        """Says what each token of one row does for its score."""
        return features[:, 0]

    def score(self, vectors: Vectors, lengths: Lengths) -> LogOdds:
        return self.pool(self.features(vectors), lengths)

    def calibrated(self, scores: LogOdds, labels: Labels) -> tuple[Self, float, float]:
        """Fits what is left to validation rows. Also gives the slope and shift of its scores."""
        return self, 1.0, 0.0

    def to(self, device: torch.device) -> Self:
        moved: Any = {n: v.to(device) for n, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved)

    def columns(self) -> dict[str, Any]:
        """Gives its fields as the columns of the table `probes`."""
        return {name: v.tolist() if isinstance(v, Tensor) else v for name, v in vars(self).items()}

    @classmethod
    def from_columns(cls, columns: dict[str, Any]) -> Self:
        own = {field.name: columns[field.name] for field in fields(cls) if field.name in columns}
        return cls(**{n: torch.tensor(v) if isinstance(v, list) else v for n, v in own.items()})


@dataclass(frozen=True, eq=False)
class Probe(RowProbe):
    """A direction and a bias for a vector, or for each side of a pair, and a scale on the result.

    With a and b the sides' linear scores, `combine` names how they make log-odds: `single` is a,
    `sum` is a + b, and `mean-probability` is logit((σ(a) + 1 − σ(b)) / 2).
    """

    direction: Direction
    bias: float
    neg_direction: Direction | None = None
    neg_bias: float = 0.0
    combine: Literal["single", "sum", "mean-probability"] = "single"
    scale: float = 1.0

    def __call__(self, *sides: Vectors) -> Float[Tensor, " row"]:
        """Gives the log-odds of vectors, or of the pos and neg sides of pairs."""
        a = project(sides[0], self.direction) + self.bias
        if self.neg_direction is None:
            return self.scale * a
        b = project(sides[1], self.neg_direction) + self.neg_bias
        return self.scale * (a + b if self.combine == "sum" else mean_probability(a, b))

    def features(self, vectors: Vectors) -> Features:
        return self(vectors)[:, None]

    def pool(self, features: Features, lengths: Lengths) -> LogOdds:
        return torch.segment_reduce(features[:, 0], "mean", lengths=lengths, unsafe=True)

    @classmethod
    def centred(cls, direction: Direction, means: Sequence[Direction]) -> Self:
        """Makes the probe that takes the float64 means of a pair's two sides as their origins."""
        bias, neg_bias = (-float(mean @ direction.double()) for mean in means)
        return cls(direction, bias, direction, neg_bias, "mean-probability")

    @classmethod
    def joined(cls, direction: Direction, bias: float, sides: int, scale: float = 1.0) -> Self:
        """Makes the probe of a direction over one side, or over a pair's two laid end to end."""
        if sides == 1:
            return cls(direction, bias, scale=scale)
        pos, neg = direction.chunk(2)
        return cls(pos, bias, neg, combine="sum", scale=scale)


AnyProbe = TypeVar("AnyProbe", bound=RowProbe, default=Probe, covariant=True)


@dataclass(frozen=True, eq=False)
class Candidate(Generic[AnyProbe]):
    """One outcome of a fit. Methods with random starts give one for each start."""

    probe: AnyProbe
    seed: int | None = None
    steps: int | None = None
    loss: float | None = None
    penalty: float | None = None
    """Among candidates that have one, the study chooses on validation rows."""


class Fitter(ABC):
    """A probing method. A fit must depend only on its input and this object's values and code."""

    @abstractmethod
    def __call__(self, sides: Sequence[Vectors], labels: Labels, seed: int) -> list[Candidate]:
        """Fits training vectors, which are one tensor or the pos and neg sides of contrast pairs.

        Returns the candidates, best first, or none if the input gives no direction.
        """

    def gpu_work(self, rows: int, width: int) -> float:
        """Estimates how many values a fit of so many rows reads, with their sides laid end to end.

        A fitter that gives more than 0 may be called with tensors on a GPU.
        """
        return 0


def project(vectors: Vectors, directions: Float[Tensor, "width ..."]) -> Float[Tensor, "row ..."]:
    """Projects onto a direction, or onto each column of a matrix."""
    # float64, as the biases cancel offsets that can be thousands of times the result.
    exact, rows = directions.double().t().contiguous(), max(1, VALUES_AT_ONCE // len(directions))
    return torch.cat([(exact @ part.double().T).t() for part in vectors.split(rows)])


def mean_probability(pos: Tensor, neg: Tensor) -> Tensor:
    """Gives the log-odds of the mean of what the linear scores of a pair's two sides say."""
    return torch.logit((pos.sigmoid() + 1 - neg.sigmoid()) / 2, eps=PROBABILITY_FLOOR)


def can_fit(sides: Sequence[Vectors], labels: Labels) -> bool:
    """Tells whether both labels occur and the vectors vary."""
    return len(labels.unique()) == 2 and not all(map(is_constant, sides))


def is_constant(vectors: Vectors) -> bool:
    """Tells whether the rows differ by no more than float32 rounding."""
    # Most vectors are told from their first rows alone.
    parts = vectors[:2], *vectors.split(256)
    return all(torch.allclose(rows, vectors[:1], rtol=1e-6, atol=0) for rows in parts)
