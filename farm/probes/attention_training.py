"""Trains attention probes by AdamW on small batches of rows, with all seeds in one product."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from farm.probes.attention import AttentionProbe, head_terms, pooled
from farm.probes.descent import adamw
from farm.probes.probe import Candidate, Direction, Labels, RowProbe
from farm.probes.sequences import Numbers, SequenceFitter, Sequences
from farm.probes.standardise import gain_of

HIDDEN, HEADS = 100, 10
WEIGHT_DECAY = 3e-3
MOST_STEPS = 4000


@dataclass(frozen=True)
class Attention(SequenceFitter):
    """Gives a candidate for each seed. Each is what it would be alone, up to rounding."""

    window_size: int | None = None
    seeds: tuple[int, ...] = (0, 1, 2)
    steps: int = 500
    """The fewest. Large data gets enough for `epochs`."""
    epochs: int = 3
    batch: int = 16
    lr: float = 3e-4
    """It falls to 0 in a straight line."""

    def fit_rows(self, rows: Sequences, labels: Labels, seed: int) -> list[Candidate[RowProbe]]:
        mean, gain = _standardising(rows)
        if len(labels.unique()) < 2 or not gain.any():
            return []
        starts = [_random_weights(rows.width, seed + number) for number in self.seeds]
        weights = {name: torch.stack([s[name] for s in starts]).to(mean) for name in starts[0]}
        with torch.enable_grad():
            self._train(weights, rows, labels.to(mean), (mean, gain), seed)
        candidates: list[Candidate[RowProbe]] = []
        for place, number in enumerate(self.seeds):
            own: Any = {name: weight[place].detach().clone() for name, weight in weights.items()}
            own |= {"bias": float(own["bias"]), "window_size": self.window_size}
            candidates.append(Candidate(AttentionProbe(mean, gain, **own), seed=number))
        return candidates

    def gpu_work(self, rows: int, width: int) -> float:
        """`rows` counts tokens. A product with so many columns costs several reads."""
        return self.epochs * len(self.seeds) * HIDDEN * rows * width / 5

    def _train(
        self,
        weights: dict[str, Tensor],
        rows: Sequences,
        targets: Tensor,
        standardising: tuple[Direction, Direction],
        seed: int,
    ) -> None:
        steps = max(self.steps, min(MOST_STEPS, self.epochs * len(rows) // self.batch))
        batches = [rows.pieces(batch) for batch in islice(self._batches(len(rows), seed), steps)]
        tensors, (mean, gain) = [w.requires_grad_() for w in weights.values()], standardising
        moments = [[torch.zeros_like(tensor) for tensor in tensors] for _ in range(2)]
        counter, stream = mean.new_zeros(()), rows.stream(chain(*batches))
        for step, pieces in enumerate(batches):
            for piece, (vectors, lengths) in zip(pieces, stream, strict=False):
                terms = head_terms(weights, vectors.sub_(mean).mul_(gain))
                scores = pooled(terms, lengths, self.window_size) + weights["bias"]
                wanted = targets[torch.from_numpy(piece), None].expand_as(scores)
                loss = binary_cross_entropy_with_logits(scores, wanted, reduction="sum")
                (loss / sum(map(len, pieces))).backward()
            update = partial(adamw, lr=self.lr * (1 - step / steps), weight_decay=WEIGHT_DECAY)
            with torch.no_grad():
                counters = [counter.add_(1)] * len(tensors)
                update(tensors, [tensor.grad for tensor in tensors], *moments, [], counters)
            for tensor in tensors:
                tensor.grad = None

    def _batches(self, rows: int, seed: int) -> Iterator[Numbers]:
        generator = np.random.default_rng(seed)
        for _ in count():
            yield from np.array_split(generator.permutation(rows), max(1, rows // self.batch))


def _standardising(rows: Sequences) -> tuple[Direction, Direction]:
    """Gives the mean of all tokens, and what gives each channel unit variance."""
    sums = torch.zeros(2, rows.width, dtype=torch.float64, device=rows.device)
    for vectors, _ in rows.stream():
        exact = vectors.double()
        sums += torch.stack([exact.sum(dim=0), exact.square_().sum(dim=0)])
    mean, square = sums / int(rows.lengths.sum())
    return mean.float(), gain_of((square - mean**2).clamp_min(0).sqrt(), mean).float()


def _random_weights(width: int, seed: int) -> dict[str, Tensor]:
    """Draws each layer's weights uniformly on ±1/√inputs. They are the same for any device."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"first": (HIDDEN, width), "second": (HIDDEN, HIDDEN)}
    shapes |= dict.fromkeys(["queries", "values"], (HEADS, HIDDEN))
    drawn = {
        n: (2 * torch.rand(s, generator=generator) - 1) / s[1] ** 0.5 for n, s in shapes.items()
    }
    biases = {name: torch.zeros(HIDDEN) for name in ("first_bias", "second_bias")}
    return drawn | biases | {"bias": torch.zeros(())}
