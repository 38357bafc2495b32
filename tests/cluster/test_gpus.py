"""Scheduling on GPUs that Ray is told of, so that it runs on any machine."""

import pytest

import farm
from farm.cluster.connection import embedded
from farm.cluster.placement import Placement, Room, place
from tests import tiny
from tests.helpers import write_sweep


@pytest.mark.slow
def test_extractors_and_interveners_share_one_gpu_and_one_load_of_each_model(
    tmp_path, model_folder
):
    other = tiny.save(tmp_path / "other", tiny.network("gpt2"))
    twin = {"name": model_folder, "label": "same weights", "cpus": 2}
    study = {"methods": "mean-diff", "intervene": {"strengths": 1, "samples": 10}}
    more = study | {"name": "more", "samples": 80}
    sweep = write_sweep(tmp_path / "sweep.yaml", [model_folder, twin, other], study, more)
    with embedded(num_cpus=2, num_gpus=1):
        assert place("m", gpus=None, cpus=None, replicas=None) == Placement(
            Room(1, 0), 0, 0, 1, None
        )
        store = farm.run(sweep, store=tmp_path / "store").store
    models = store.sql("SELECT dtype, count(*) FROM models JOIN probes USING (model) GROUP BY ALL")
    assert models.rows() == [("tf32", 6 * 2 * (tiny.DEPTH + 1))]
    assert store.sql("SELECT model_loads FROM runs").item() == 2
    assert len(store.sql("SELECT DISTINCT study, model FROM interventions")) == 6
