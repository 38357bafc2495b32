"""Scheduling on GPUs that Ray is told of, so that it runs on any machine."""

import os
import time

import numpy as np
import pytest

import farm
from farm.cluster.connection import embedded
from farm.cluster.nodes import Nodes
from farm.cluster.placement import place
from farm.models.edits import Edit
from farm.pipeline import fit_batches
from farm.pipeline.resources import Placement, Resources
from farm.prompts import LAST
from farm.requests import Extract, ProbeLayer, Study, ask
from tests import tiny
from tests.cluster.studies import run_together
from tests.helpers import brief_edits, prompts, write_sweep


@pytest.mark.slow
def test_extractors_and_interveners_share_one_gpu_and_one_load_of_each_model(
    tmp_path, model_folder
):
    other = tiny.save(tmp_path / "other", tiny.network("gpt2"))
    twin = {"name": model_folder, "label": "same weights", "cpus": 2}
    study = {"methods": "mean-diff", "intervene": brief_edits(1)}
    more = study | {"name": "more", "samples": 80}
    sweep = write_sweep(tmp_path / "sweep.yaml", [model_folder, twin, other], study, more)
    with embedded(num_cpus=2, num_gpus=1):
        assert place(Nodes(), "m", gpus=None, cpus=None, replicas=None) == Placement(
            Resources(1, 0), 0, 0, 1, None
        )
        store = farm.run(sweep, store=tmp_path / "store").store
    models = store.sql("SELECT dtype, count(*) FROM models JOIN probes USING (model) GROUP BY ALL")
    assert models.rows() == [("tf32", 6 * 2 * (tiny.DEPTH + 1))]
    assert store.sql("SELECT model_loads FROM runs").item() == 2
    assert len(store.sql("SELECT DISTINCT study, model FROM interventions")) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "intervene", [False, pytest.param(brief_edits(1), marks=pytest.mark.slowest)]
)
def test_a_gpu_fits_batches_of_layers_with_the_pools_results(
    intervene, tmp_path, model_folder, monkeypatch
):
    study = {"methods": ["lr", "ccr"], "stability": False, "intervene": intervene}
    sweep = write_sweep(tmp_path / "sweep.yaml", [model_folder], study)
    with embedded(num_cpus=2, num_gpus=1):
        on_cpus = farm.run(sweep, store=tmp_path / "cpus")
        monkeypatch.setattr(fit_batches, "LEAST_WORK", 1)
        batched = farm.run(sweep, store=tmp_path / "gpu")
    assert batched.record.counts == on_cpus.record.counts
    # A layer's own task and its batch each write a file.
    files = [len([*(tmp_path / name).glob("fits/*/*")]) for name in ("cpus", "gpu")]
    assert files[1] >= 2 * 2 * tiny.DEPTH > files[0]
    query = "SELECT score FROM scores JOIN probes USING (probe_id)"
    query += " ORDER BY method, trained_on, layer, example_id, variant"
    ours, expected = (outcome.store.sql(query).to_numpy() for outcome in (batched, on_cpus))
    assert ours == pytest.approx(expected, abs=1e-2)


class CpuContention(Study):
    """Its other job's probe tasks hold every CPU until this one has fitted and edited."""

    def __init__(self, name, folder):
        self.name, self.folder, self.prompts = name, folder, prompts("The city")

    def rounds(self, scope, model):
        folder = self.folder

        def wait_for_the_edit(_layer):
            (folder / f"running-{os.getpid()}").touch()
            for _ in range(1200):
                if (folder / "edited").exists():
                    return {}, True
                time.sleep(0.1)
            return {}, False

        if self.name == "crowd":
            self.saw_the_edit = yield from ask(
                *(ProbeLayer(0, {}, wait_for_the_edit) for _ in range(6))
            )
            return {}
        while len(list(folder.glob("running-*"))) < 2:
            time.sleep(0.1)
        (clean,) = yield from ask(Extract(self.prompts, [LAST], [1]))
        yield from ask(ProbeLayer(1, dict(clean.vectors), lambda _: ({}, None)))
        edit = Edit("up", "add", (1,), np.ones(tiny.WIDTH, np.float32))
        yield from ask(Extract(self.prompts, [LAST], [1], edits=[edit]))
        (folder / "edited").touch()
        return {}


@pytest.mark.slow
def test_no_gpu_waits_for_a_cpu_behind_probe_tasks(tmp_path, model_folder):
    studies = [CpuContention(name, tmp_path) for name in ("crowd", "on the GPU")]
    with embedded(num_cpus=2, num_gpus=1):
        record = run_together(studies, model_folder, tmp_path / "store")
    assert (studies[0].saw_the_edit, record.counts.model_loads) == ([True] * 6, 1)
