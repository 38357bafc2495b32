"""The fitters against plain ones, on one thread, with 500 pairs of width 4,096."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.timing import Options, Times, heading, row
from farm.probes.contrast import consistency_loss, descend, random_starts, reflection_loss
from farm.probes.erased import ErasedPairs
from farm.studies.quirky.recipe import CCS_PENALTY, LR_PENALTY, QuirkyFitter
from farm.studies.truth_judgment.recipe import PairFitter, centre

PAIRS, WIDTH = 500, 4096

Loss = Callable[[Tensor], Tensor]


def layer() -> tuple[Tensor, Tensor, Tensor]:
    """Pairs with a falling spectrum, a direction for the answer and a weaker one for the truth."""
    torch.manual_seed(0)
    labels = torch.arange(PAIRS) % 2
    shared, pos, neg = torch.randn(3, PAIRS, WIDTH) * torch.arange(1, WIDTH + 1) ** -0.5
    answer, truth = torch.randn(2, WIDTH) / WIDTH**0.5
    signal = 2 * answer + (labels[:, None] - 0.5) * truth
    return shared + pos / 2 + signal, shared + neg / 2 - signal, labels


def plain_ccs(pos: Tensor, neg: Tensor) -> Loss:
    def loss(theta: Tensor) -> Tensor:
        a, b = torch.sigmoid(pos @ theta), torch.sigmoid(neg @ theta)
        return ((a + b - 1) ** 2 + torch.minimum(a, b) ** 2).mean()

    return loss


def plain_ccr(pos: Tensor, neg: Tensor, *, literal: bool) -> Loss:
    def loss(theta: Tensor) -> Tensor:
        unit = theta / theta.norm()
        if literal:
            mirrored = neg @ (torch.eye(WIDTH) - 2 * torch.outer(unit, unit))
        else:
            mirrored = neg - 2 * torch.outer(neg @ unit, unit)
        distances: Tensor = (pos - mirrored).norm(dim=1)
        return distances.mean()

    return loss


def adamw(loss: Loss, starts: Tensor, steps: int) -> Tensor:
    found = []
    for start in starts:
        theta = start.clone().requires_grad_()
        optimiser = torch.optim.AdamW([theta], lr=1e-3, weight_decay=0.01)
        for _ in range(steps):
            optimiser.zero_grad()
            loss(theta).backward()
            optimiser.step()
        found.append(theta.detach())
    return torch.stack(found)


def lbfgs(loss: Loss, start: Tensor) -> Tensor:
    theta = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([theta], max_iter=1000, line_search_fn="strong_wolfe")

    def penalised() -> Tensor:
        optimiser.zero_grad()
        (total := loss(theta) + CCS_PENALTY * theta.square().sum()).backward()
        return total.detach()

    optimiser.step(penalised)
    return theta.detach()


def plain_methods(pos: Tensor, neg: Tensor, labels: Tensor) -> Iterator[Tensor]:
    """The directions of both studies' methods, in the order of `our_methods`."""
    a, b, signs = centre(pos), centre(neg), 2 * labels[:, None] - 1
    regression = LogisticRegression(fit_intercept=False, class_weight="balanced")
    yield torch.tensor(regression.fit(a - b, labels).coef_[0])
    yield (signs * (a - b)).mean(dim=0)
    yield min(adamw(plain_ccs(a, b), random_starts(10, WIDTH, 0), 1000), key=plain_ccs(a, b))
    yield adamw(plain_ccr(a, b, literal=False), random_starts(1, WIDTH, 0), 1000)[0]
    for inputs in (pos, torch.cat([pos, neg], dim=1)):
        regression = LogisticRegression(C=1 / (2 * LR_PENALTY * PAIRS), tol=1e-6, max_iter=10_000)
        yield torch.tensor(regression.fit(inputs, labels).coef_[0, :WIDTH])
        yield (signs * inputs).mean(dim=0)[:WIDTH]
    pooled = (pos[labels == 0].T.cov() + pos[labels == 1].T.cov()) / 2
    yield torch.linalg.pinv(pooled, hermitian=True) @ (signs * pos).mean(dim=0)
    eraser = LeaceEraser.fit(torch.cat([pos, neg]), (torch.arange(2 * PAIRS) < PAIRS).float())
    pairs = ErasedPairs(eraser(pos), eraser(neg), eraser)
    loss = plain_ccs(*(torch.nn.functional.pad(x, (0, 1), value=1) for x in (pairs.pos, pairs.neg)))
    outcomes = [lbfgs(loss, start) for start in random_starts(10, WIDTH + 1, 0)]
    yield pairs.fold(min(outcomes, key=lambda theta: float(loss(theta)))[:-1])
    yield pairs.fold(torch.linalg.svd(centre(pairs.pos - pairs.neg), full_matrices=False).Vh[0])


def our_methods(pos: Tensor, neg: Tensor, labels: Tensor) -> Iterator[Tensor]:
    for objective in ("lr", "mean-diff", "ccs", "ccr"):
        yield PairFitter.published(objective)([pos, neg], labels, 0)[0].probe.direction
    for method in ("lr", "mean-diff", "lr-pair", "mean-diff-pair", "lda", "ccs", "crc"):
        sides = [pos] if method in ("lr", "mean-diff", "lda") else [pos, neg]
        yield QuirkyFitter(method)(sides, labels, 0)[0].probe.direction


def main(options: Options) -> None:
    pos, neg, labels = layer()
    a, b = centre(pos), centre(neg)
    one, ten = random_starts(1, WIDTH, 0), random_starts(10, WIDTH, 0)
    cases: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "CCR, 10 steps, against the d by d reflection": (
            lambda: next(descend(reflection_loss(a, b), one, [10]))[1],
            partial(adamw, plain_ccr(a, b, literal=True), one, 10),
        ),
        "CCS, 10 restarts of 200 steps, against one at a time": (
            lambda: next(descend(consistency_loss(a, b), ten, [200]))[1],
            partial(adamw, plain_ccs(a, b), ten, 200),
        ),
        "All 11 methods on a layer, against a plain loop": (
            lambda: torch.stack([*our_methods(pos, neg, labels)]),
            lambda: torch.stack([each.float() for each in plain_methods(pos, neg, labels)]),
        ),
    }
    heading("Fitting", "Work", "The farm, seconds", "Plain, seconds", "Ratio", "Least cosine")
    with threadpool_limits(1):
        next(descend(consistency_loss(a, b), one, [1]))
        for name, ways in cases.items():
            found: list[Tensor] = []
            ours, plain = (Times.of(lambda: found.append(way()), options.repeats) for way in ways)  # noqa: B023
            cosine = torch.cosine_similarity(found[0], found[-1], dim=1).abs().min()
            row(name, ours, plain, plain.median / ours.median, f"{cosine:.5f}")
