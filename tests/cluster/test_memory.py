"""Probe tasks reserve memory, and those that fit on no node are refused."""

import time
from itertools import pairwise

import pytest

import farm
from farm.cluster.connection import embedded
from farm.pipeline.probe_costs import WORKER_BYTES
from farm.requests import ProbeLayer, Study, ask
from tests import tiny
from tests.cluster.studies import run_together
from tests.helpers import labelled_rows, prompts, write_csv


class Sleeper(Study):
    name, prompts = "sleeper", prompts("The city")

    def rounds(self, scope, model):
        def sleep(_layer):
            start = time.time()
            time.sleep(2)
            return {}, (start, time.time())

        self.spans = sorted((yield from ask(*(ProbeLayer(0, {}, sleep) for _ in range(4)))))
        return {}


@pytest.mark.slow
def test_tasks_take_turns_where_memory_holds_only_one(tmp_path, model_folder):
    with embedded(num_cpus=2, _memory=int(1.5 * WORKER_BYTES)):
        run_together([study := Sleeper()], model_folder, tmp_path / "store")
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(study.spans))


@pytest.fixture
def sweep(tmp_path, model_folder):
    path = write_csv(tmp_path / "rows.csv", labelled_rows("city"))
    study = {"kind": "classify", "files": str(path), "positions": "all", "controls": False}
    return {"models": [str(model_folder)], "studies": [study]}


def test_a_plan_tells_memory_and_time_and_refuses_what_fits_nowhere(sweep):
    (row,) = farm.plan(sweep).to_dicts()
    vectors = 4 * tiny.WIDTH * row["vectors"] / tiny.DEPTH
    assert row["probe_ram_bytes"] > WORKER_BYTES + 2 * vectors
    assert min(row["model_seconds"], row["probe_core_seconds"]) > 0
    assert len(farm.plan(sweep, node_gb=2 * vectors / 1e9)) == 1
    with pytest.raises(farm.FarmError, match=r"takes at least .* largest node offers"):
        farm.plan(sweep, node_gb=vectors / 1e9)


@pytest.mark.slow
def test_a_run_refuses_it_before_any_compute(sweep, tmp_path):
    with embedded(num_cpus=1, _memory=50_000), pytest.raises(farm.FarmError, match="at least"):
        farm.run(sweep, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()
