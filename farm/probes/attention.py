"""Probes that learn which tokens to attend to: `attention` and `rolling-attention`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from farm.probes.probe import Direction, Features, Lengths, LogOdds, RowProbe, Vectors
from farm.probes.windows import by_row, for_each_token, windows
from farm.util.onednn import first_layer

Terms = Float[Tensor, "token seed 2 head"]
"""Each head's attention logit, and then its value."""


def head_terms(weights: Mapping[str, Tensor], standardised: Vectors) -> Terms:
    """Runs the two layers and the heads of several seeds, which come first in each weight."""
    first = weights["first"]
    hidden = first_layer(standardised, first.flatten(0, 1)).unflatten(1, first.shape[:2])
    hidden = (hidden + weights["first_bias"]).relu().transpose(0, 1)
    hidden = torch.baddbmm(weights["second_bias"][:, None], hidden, weights["second"].mT).relu()
    heads = torch.cat([weights["queries"], weights["values"]], dim=1)
    return torch.unflatten((hidden @ heads.mT).transpose(0, 1), 2, (2, -1))


def by_token(terms: Terms, lengths: Lengths, window: int | None) -> Float[Tensor, "token seed"]:
    """Gives each token's share of its row's sum over heads, or the sum in the window up to it."""
    logits, values = (terms[:, :, side].flatten(1) for side in (0, 1))
    if window:
        attention = windows(logits, lengths, window, -torch.inf).softmax(dim=0)
        mixed = (attention * windows(values, lengths, window, 0)).sum(dim=0)
    else:
        highest = for_each_token(by_row(logits.detach(), "max", lengths), lengths, len(terms))
        weights = (logits - highest).exp()
        totals = by_row(weights, "sum", lengths)
        mixed = weights * values / for_each_token(totals, lengths, len(terms))
    return torch.unflatten(mixed, 1, (terms.shape[1], -1)).sum(dim=2)


def pooled(terms: Terms, lengths: Lengths, window: int | None) -> Float[Tensor, "row seed"]:
    return by_row(by_token(terms, lengths, window), "max" if window else "sum", lengths)


@dataclass(frozen=True, eq=False)
class AttentionProbe(RowProbe):
    """It attends to all tokens, or with a window takes the highest score of any window."""

    mean: Direction
    gain: Direction
    first: Float[Tensor, "hidden width"]
    first_bias: Float[Tensor, " hidden"]
    second: Float[Tensor, "hidden hidden"]
    second_bias: Float[Tensor, " hidden"]
    queries: Float[Tensor, "head hidden"]
    values: Float[Tensor, "head hidden"]
    bias: float
    window_size: int | None = None

    def features(self, vectors: Vectors) -> Features:
        weights = {name: tensor[None] for name, tensor in self._tensors.items()}
        return head_terms(weights, (vectors.float() - self.mean) * self.gain).flatten(1).double()

    def pool(self, features: Features, lengths: Lengths) -> LogOdds:
        return pooled(_terms(features), lengths, self.window_size)[:, 0] + self.bias

    def token_scores(self, features: Features) -> Float[Tensor, " token"]:
        lengths = torch.full([1], len(features), device=features.device)
        scores = by_token(_terms(features), lengths, self.window_size)[:, 0]
        return scores + self.bias / (1 if self.window_size else len(scores))

    def columns(self) -> dict[str, Any]:
        tensors = [
            {"name": name, "shape": [*tensor.shape], "data": tensor.flatten().tolist()}
            for name, tensor in self._tensors.items()
        ]
        combine = "rolling-attention" if self.window_size else "attention"
        terms = {"bias": self.bias, "scale": 1.0, "window_size": self.window_size}
        return {"combine": combine, "tensors": tensors, **terms}

    @classmethod
    def from_columns(cls, columns: dict[str, Any]) -> Self:
        named = {t["name"]: torch.tensor(t["data"]).view(t["shape"]) for t in columns["tensors"]}
        return cls(**named, bias=columns["bias"], window_size=columns["window_size"])

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def _terms(features: Features) -> Terms:
    return features.view(len(features), 1, 2, -1)
