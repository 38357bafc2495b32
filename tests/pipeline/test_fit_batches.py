"""The plan of a GPU's fits, and a batch's way through the cache to its layers' tasks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from farm.pipeline import batch_fitting, fit_batches
from farm.pipeline.fit_batches import plan_batches
from farm.pipeline.probing import LayerTask, probe_layer
from farm.probes.logistic import StandardisedLogistic
from farm.probes.mean_difference import MeanDifference
from farm.requests import Fit, ProbeLayer, Slice
from farm.store.index import Index
from farm.store.shards import write_shard
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from farm.studies.truth_judgment.recipe import FITTERS, fitter

CCS = fitter("ccs", scale_free=True, steps=(30,))


def first_directions(layer):
    return {}, {name: fit[0].probe.direction for name, fit in layer.fits.items()}


def requests(layers, fitters, pairs=500):
    sides = {side: Slice([f"{side}{n}" for n in range(2 * pairs)]) for side in ("pos", "neg")}
    labels, rows = (0, 1) * (pairs // 2), tuple(range(1, 2 * pairs, 2))
    fits = {n: Fit(one, ("pos", "neg"), labels, rows) for n, one in enumerate(fitters)}
    return [ProbeLayer(layer, sides, first_directions, fits) for layer in layers]


def test_batches_are_even_and_hold_only_what_is_faster_on_a_gpu():
    stable = fitter("ccs", scale_free=False, starts=30)
    asked = [*requests(range(1, 40), FITTERS.values()), *requests([40], [FITTERS["ccs"], stable])]
    batches = list(plan_batches(asked, 5120))
    assert [(len(b.layers), len(b.fits)) for b in batches] == [(20, 2), (19, 2), (1, 2)]
    assert [n for batch in batches for n in batch.layers.values()] == list(range(1, 41))
    assert {fit.fitter for fit in batches[0].fits.values()} == {FITTERS["ccs"], FITTERS["ccr"]}
    assert not list(plan_batches(asked, 32))
    assert not list(plan_batches(asked, 10**6))


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.setattr(fit_batches, "LEAST_WORK", 1)
    keys = [f"{side}{n}" for side in ("pos", "neg") for n in range(40)]
    vectors = np.random.default_rng(0).standard_normal((3, 80, 8), np.float32)
    stores = [Storage.create(tmp_path / name) for name in ("batched", "plain")]
    for storage in stores:
        write_shard(storage, "m", keys, (1, 2, 3), vectors)
    return stores


def probed(storage, request):
    task = LayerTask.plan(request, Index(storage, "m"))
    return probe_layer(PartWriter(storage, {"run": "r"}, "0"), task)


def run_batch(storage, asked, lines):
    (batch,) = plan_batches(asked, 8)
    task = batch.task(storage, Index(storage, "m"))
    fitting = batch_fitting.BatchFitting(torch.device("cpu"), ThreadPoolExecutor(1))
    return task and fitting.run(storage, task, 2, lines.append)


def test_a_layers_task_finds_the_batchs_fits_and_makes_the_rest(stores):
    asked = requests([1, 2, 3], [CCS, StandardisedLogistic((0.1,)), MeanDifference()], pairs=20)
    before, _ = probed(stores[0], asked[0])
    assert run_batch(stores[0], asked, lines := []) == 4
    assert run_batch(stores[0], asked, lines) is None
    for request in asked:
        (ours, counts), (expected, _) = (probed(storage, request) for storage in stores)
        assert counts.probes_fitted == (request.layer > 1)
        assert all(ours[n] == pytest.approx(expected[n], abs=1e-4) for n in range(3))
    assert torch.equal(before[0], probed(stores[0], asked[0])[0][0])
    assert lines == []


@pytest.mark.parametrize("broken", ["check_solvers", "fit_layers"])
def test_a_device_that_fails_leaves_its_fits_to_the_cpu(stores, broken, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(batch_fitting, broken, fail)
    asked = requests([1, 2], [CCS], pairs=20)
    assert run_batch(stores[0], asked, lines := []) == 0
    assert lines == ["Some probes are fitted on CPUs, as the GPU failed (CUDA out of memory)."]
    assert probed(stores[0], asked[0])[1].probes_fitted == 1
