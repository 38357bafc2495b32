"""The fitters against plain ones, on one thread, with 500 pairs of width 4,096."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq
import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.timing import Options, Times, heading, row
from farm.pipeline.probing import LayerTask, probe_layer
from farm.probes.ccr import Reflection
from farm.probes.ccs import Consistency
from farm.probes.centred_pairs import centre
from farm.probes.descent import Descent, random_starts
from farm.probes.descent import Loss as PairLoss
from farm.requests import Fit, Layer, ProbeLayer, Slice, Tables
from farm.store.index import Index
from farm.store.shards import write_shard
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from farm.studies.quirky import recipe as quirky
from farm.studies.quirky.settings import Method
from farm.studies.truth_judgment.recipe import FITTERS
from farm.util import hashing

PAIRS, WIDTH = 500, 4096
KEYS = tuple(map(str, range(2 * PAIRS)))
LABELS = torch.arange(PAIRS) % 2
LR_PENALTY, CCS_PENALTY = 0.001, 0.005
METHODS: tuple[Method, ...] = ("lr", "mean-diff", "lr-pair", "mean-diff-pair", "lda", "ccs", "crc")

Loss = Callable[[Tensor], Tensor]
Implementation = Callable[[int], Tensor]


def synthetic_pairs(seed: int) -> Tensor:
    """Draws pairs with a falling spectrum, an answer direction and a weaker truth direction."""
    torch.manual_seed(seed)
    shared, pos, neg = torch.randn(3, PAIRS, WIDTH) * torch.arange(1, WIDTH + 1) ** -0.5
    answer, truth = torch.randn(2, WIDTH) / WIDTH**0.5
    signal = 2 * answer + (LABELS[:, None] - 0.5) * truth
    return torch.stack([shared + pos / 2 + signal, shared + neg / 2 - signal]).bfloat16().float()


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
    solutions = []
    for start in starts:
        theta = start.clone().requires_grad_()
        optimiser = torch.optim.AdamW([theta], lr=1e-3, weight_decay=0.01)
        for _ in range(steps):
            optimiser.zero_grad()
            loss(theta).backward()
            optimiser.step()
        solutions.append(theta.detach())
    return torch.stack(solutions)


def descend(loss: type[PairLoss], pos: Tensor, neg: Tensor, starts: Tensor, steps: int) -> Tensor:
    ((outcomes,),) = Descent.solve([[Descent(torch.cat([pos, neg]), loss, starts, (steps,))]])
    return torch.stack([o.direction for o in sorted(outcomes, key=lambda o: o.seed)])


def lbfgs(loss: Loss, start: Tensor) -> Tensor:
    theta = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([theta], max_iter=1000, line_search_fn="strong_wolfe")

    def penalised() -> Tensor:
        optimiser.zero_grad()
        (total := loss(theta) + CCS_PENALTY * theta.square().sum()).backward()
        return total.detach()

    optimiser.step(penalised)
    return theta.detach()


def plain_methods(pos: Tensor, neg: Tensor, labels: Tensor, seed: int) -> Iterator[Tensor]:
    """Yields the directions of both studies' methods, in the order of `FITTERS` and `METHODS`."""
    a, b, signs = centre(pos), centre(neg), 2 * labels[:, None] - 1
    regression = LogisticRegression(fit_intercept=False, class_weight="balanced")
    yield torch.tensor(regression.fit(a - b, labels).coef_[0])
    yield (signs * (a - b)).mean(dim=0)
    yield min(adamw(plain_ccs(a, b), random_starts(10, WIDTH, seed), 1000), key=plain_ccs(a, b))
    yield adamw(plain_ccr(a, b, literal=False), random_starts(1, WIDTH, seed), 1000)[0]
    for inputs in (pos, torch.cat([pos, neg], dim=1)):
        regression = LogisticRegression(C=1 / (2 * LR_PENALTY * PAIRS), tol=1e-6, max_iter=10_000)
        yield torch.tensor(regression.fit(inputs, labels).coef_[0, :WIDTH])
        yield (signs * inputs).mean(dim=0)[:WIDTH]
    pooled = (pos[labels == 0].T.cov() + pos[labels == 1].T.cov()) / 2
    yield torch.linalg.pinv(pooled, hermitian=True) @ (signs * pos).mean(dim=0)
    eraser = LeaceEraser.fit(torch.cat([pos, neg]), (torch.arange(2 * PAIRS) < PAIRS).float())
    pos, neg = eraser(pos), eraser(neg)
    loss = plain_ccs(*(torch.nn.functional.pad(x, (0, 1), value=1) for x in (pos, neg)))
    outcomes = [lbfgs(loss, start) for start in random_starts(10, WIDTH + 1, seed)]
    ccs = min(outcomes, key=lambda theta: float(loss(theta)))[:-1]
    for direction in (ccs, torch.linalg.svd(centre(pos - neg), full_matrices=False).Vh[0]):
        yield direction - direction @ eraser.proj_left @ eraser.proj_right


def task_of(storage: Storage, number: int) -> LayerTask[Tensor]:
    labels, pair = tuple(LABELS.tolist()), ("pos", "neg")
    fits = [Fit(fitter, pair, labels) for fitter in FITTERS.values()]
    fits += [
        Fit(quirky.FITTERS[m], pair[:1] if m in quirky.SINGLE else pair, labels) for m in METHODS
    ]
    slices = {"pos": Slice(KEYS[:PAIRS]), "neg": Slice(KEYS[PAIRS:])}

    def directions(layer: Layer) -> tuple[Tables, Tensor]:
        return {}, torch.stack(
            [fitted[0].probe.direction for _, fitted in sorted(layer.fits.items())]
        )

    request = ProbeLayer(number, slices, directions, dict(enumerate(fits)))
    return LayerTask.plan(request, Index(storage, "7b"))


def plain_loop(shard: Path, number: int, seed: int) -> Tensor:
    column = pq.read_table(shard, columns=["vector"], filters=[("layer", "=", number)])["vector"]
    pos, neg = torch.tensor(column.combine_chunks().values.to_numpy()).view(2, PAIRS, WIDTH)
    return torch.stack([direction.float() for direction in plain_methods(pos, neg, LABELS, seed)])


def compare(name: str, ours: Implementation, plain: Implementation, cases: Sequence[int]) -> None:
    directions: dict[Implementation, list[Tensor]] = {ours: [], plain: []}

    def keep(implementation: Implementation, case: int) -> None:
        directions[implementation].append(implementation(case))

    fast, slow = Times.interleaved(
        [partial(keep, implementation) for implementation in directions], cases
    )
    cosine = (
        torch.cosine_similarity(torch.cat(directions[ours]), torch.cat(directions[plain]))
        .abs()
        .min()
    )
    if not cosine > 0.999:
        raise SystemExit(f"{name}: the directions differ, with a cosine of {cosine:.5f}.")
    row(name, fast, slow, slow.median / fast.median, f"{cosine:.5f}")


def main(options: Options) -> None:
    pos, neg = map(centre, synthetic_pairs(0))
    one_start, ten_starts = (partial(random_starts, count, WIDTH) for count in (1, 10))
    seeds, layers = range(options.repeats), tuple(range(1, options.layers + 1))
    heading("Fitting", "Work", "The farm, seconds", "Plain, seconds", "Ratio", "Least cosine")
    with threadpool_limits(1), TemporaryDirectory() as scratch:
        adamw(plain_ccs(pos, neg), one_start(0), 1)  # The optimiser's imports are not timed.
        compare(
            "CCR, 20 steps, against the d by d reflection",
            lambda seed: descend(Reflection, pos, neg, one_start(seed), 20),
            lambda seed: adamw(plain_ccr(pos, neg, literal=True), one_start(seed), 20),
            seeds,
        )
        compare(
            "CCS, 10 restarts of 200 steps, against one at a time",
            lambda seed: descend(Consistency, pos, neg, ten_starts(seed), 200),
            lambda seed: adamw(plain_ccs(pos, neg), ten_starts(seed), 200),
            seeds,
        )
        storage = Storage.create(Path(scratch, "store"))
        vectors = torch.stack([synthetic_pairs(number).flatten(0, 1) for number in layers]).numpy()
        shard = write_shard(storage, "7b", KEYS, layers, vectors)
        tasks = {number: task_of(storage, number) for number in layers}
        # Random starts follow from the key of a task's pairs, which is its first.
        starts = {number: hashing.seed(next(iter(task.fits))) for number, task in tasks.items()}
        compare(
            f"All 11 methods, on each of {len(layers)} stored layers, against a plain loop",
            lambda n: probe_layer(PartWriter(storage, {"run": "r"}, "0"), tasks[n])[0],
            lambda n: plain_loop(Path(scratch, "store", shard.name), n, starts[n]),
            layers,
        )
