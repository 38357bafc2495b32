"""Fitters have one key if and only if they hold the same values and code."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from farm.pipeline.fit_keys import fit_key
from farm.pipeline.probing import LayerTask, probe_layer
from farm.probes.logistic import StandardisedLogistic
from farm.probes.probe import Candidate, Fitter, Probe
from farm.requests import Fit, ProbeLayer, Slice
from farm.store.index import Index
from farm.store.shards import write_shard
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from tests.helpers import ROOT, command


class HoldingFitter(Fitter):
    def __init__(self, held):
        self.held = held

    def __call__(self, sides, labels, seed):
        self.mean = sides[0].mean(dim=0)
        return [Candidate(Probe(self.mean, 0.0))]


@dataclass(frozen=True)
class ConstantRepr:
    value: int

    def __repr__(self):
        return "ConstantRepr"


def local_class(power):
    class Local:
        def __call__(self, x):
            return x**power

    return Local()


def spike(at):
    """Its repr leaves out the middle."""
    return np.eye(1, 5000, at)[0]


def values():
    return [
        *(spike(at) for at in (2000, 2001)),
        *(torch.tensor(spike(at)) for at in (2000, 2001)),
        *(np.array([x]) for x in (1.0, 1 + 1e-12)),
        *(np.zeros(shape, kind) for shape in [(2, 3), (3, 2)] for kind in ("f4", "i4")),
        *(torch.zeros((), dtype=kind) for kind in (torch.bfloat16, torch.float16)),
        *(torch.arange(4.0)[n::2] for n in (0, 1)),
        *(
            make(n)
            for make in (ConstantRepr, HoldingFitter, local_class, lambda n: lambda: n)
            for n in (1, 2)
        ),
        *(1, 1.0, True, "1", None, (1,), [1], {1}, {"a": 1}, {"a": 2}, set("abcdef")),
        *(np.mean, np.sum, torch.tanh, torch.relu, lambda x: x + 1, lambda x: x - 1),
        StandardisedLogistic((1.0,)),
    ]


def key(fitter, labels=(0, 1)):
    return fit_key(Fit(fitter, ("all",), labels))


def keys():
    return [key(HoldingFitter(value)) for value in values()]


def test_fitters_that_differ_in_anything_have_different_keys():
    all_keys = [*keys(), key(HoldingFitter(1), labels=(1, 0))]
    assert len(set(all_keys) - {None}) == len(all_keys)


def test_equal_fitters_have_one_key_however_they_were_built():
    assert keys() == keys()
    row = np.ones(3)
    assert key(HoldingFitter([row, row])) == key(HoldingFitter([row, np.ones(6)[::2]]))


@pytest.mark.slow
def test_keys_are_the_same_in_another_process():
    code = f"from {__name__} import keys; print(*keys())"
    printed = command("python", "-c", code, env={"PYTHONHASHSEED": "7"}, cwd=ROOT).stdout
    assert printed.split() == keys()


def test_a_fitter_is_fitted_once_unless_it_has_no_key(tmp_path):
    storage, vectors = Storage.create(tmp_path), np.eye(2, dtype=np.float32)
    write_shard(storage, "m", ["a", "b"], (1,), [vectors])

    def fitted(held):
        fitter = HoldingFitter(held)
        fits = {row: Fit(fitter, ("all",), (0,), (row,)) for row in (0, 1)}
        request = ProbeLayer(1, {"all": Slice(("a", "b"))}, lambda layer: ({}, layer.fits), fits)
        candidates, counts = probe_layer(
            PartWriter(storage, {"run": "r"}, "0"), LayerTask.plan(request, Index(storage, "m"))
        )
        assert [candidates[row][0].probe.direction.tolist() for row in fits] == vectors.tolist()
        return counts.probes_fitted

    assert [fitted(spike(at)) for at in (2000, 2000, 2001)] == [2, 0, 2]
    (loop := []).append(loop)
    assert [fitted(held) for held in (threading.Lock(), loop) for _ in range(2)] == [2] * 4
