"""Plans, damage, neighbours and S3, on one Ray with two CPUs and two pretended GPUs."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import polars as pl
import pyarrow.parquet as pq
import pytest
import ray

import farm
from farm.cluster.connection import embedded
from farm.cluster.nodes import Nodes
from farm.cluster.placement import place
from farm.store.storage import Storage
from tests import s3, tiny
from tests.helpers import ROOT, brief_edits, labelled_rows, tables, write_csv, write_sweep

STUDY = {"methods": "mean-diff", "intervene": brief_edits([1, 2])}
QUIRKY = {
    "kind": "quirky",
    "dataset": "addition",
    "samples": 200,
    "methods": "lr",
    "finetune": {"steps": 2, "held_out": 4},
    "intervene": {"rows": 10},
}


@pytest.fixture(scope="module", autouse=True)
def _ray(bucket):
    with embedded(num_cpus=2, num_gpus=2):
        yield


@pytest.mark.slow
def test_a_planned_sweep_on_s3_with_a_model_on_two_gpus(tmp_path, model_folder, bucket):
    own = {
        "kind": "classify",
        "files": write_csv(tmp_path / "a.csv", labelled_rows("City")),
        "layers": 2,
    }
    model = {"name": model_folder, "gpus": 2, "dtype": "float32"}
    sweep = write_sweep(tmp_path / "s.yaml", [model], STUDY, QUIRKY, own, store=f"{bucket}/planned")
    plan = farm.plan(sweep).select(pl.selectors.integer()).sum().row(0, named=True)
    outcome = farm.run(sweep)
    counts = outcome.record.counts
    assert counts.tokens_computed == plan["tokens"] + plan["edited_tokens"]
    assert (counts.vectors_computed, counts.steps_trained) == (plan["vectors"], plan["steps"])
    assert counts.probes_fitted == plan["probes"]
    assert farm.plan(sweep).select("tokens", "steps").sum().row(0) == (0, 0)
    groups = ray.util.placement_group_table().values()
    assert {(group["bundles"][0]["GPU"], group["state"]) for group in groups} == {(2, "REMOVED")}

    assert len(outcome.store.sql("SELECT DISTINCT study FROM activations")) == 3
    storage = Storage(outcome.store.path)
    assert not [e for e in storage.walk() if s3.KEY.encode() in storage.read_bytes(e.name)]
    assert s3.KEY not in outcome.store.sql("FROM runs").write_json()


@pytest.mark.slow
def test_two_sweeps_share_a_store_and_a_damaged_shard_is_computed_again(tmp_path, model_folder):
    sweep = write_sweep(
        tmp_path / "s.yaml", [model_folder], {"methods": "mean-diff"}, store="store"
    )
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda name: farm.run(sweep, name=name).store, ["one", "other"])
    before = tables(first)
    assert [row[1:] for row in before["metrics"]] == [row[1:] for row in tables(second)["metrics"]]

    shard = next(first.path.glob("activations/*/*"))
    data = bytearray(shard.read_bytes())
    data[pq.read_metadata(shard).row_group(1).column(2).data_page_offset + 1000] ^= 1
    shard.write_bytes(data)
    next(first.path.glob("fits/*/*")).write_bytes(b"")
    repaired = farm.run(sweep, name="one")
    assert repaired.record.counts.vectors_computed > 0
    assert tables(repaired.store) == before
    assert repaired.store.verify().is_empty()


def test_another_store_at_the_same_path_is_not_taken_for_the_drivers(tmp_path):
    with pytest.raises(farm.FarmError, match="does not see the store"):
        replace(Storage.create(tmp_path), sentinel="runs/this-one/record").require_visible()


def test_nodes_that_an_autoscaler_can_add_count_as_present(monkeypatch, tmp_path):
    with pytest.raises(farm.FarmError, match="no node has more than 2"):
        place(Nodes(), "m", gpus=4, cpus=None, replicas=None)
    shutil.copy(ROOT / "cluster.yaml", tmp_path / "ray_bootstrap_config.yaml")
    monkeypatch.setenv("HOME", str(tmp_path))
    placement = place(Nodes(), "m", gpus=4, cpus=None, replicas=None)
    assert (placement.resources.gpus, placement.replicas, placement.most_replicas) == (4, 0, None)


@pytest.mark.parametrize(
    ("shape", "billions", "gpus"),
    [((40, 5120, 13824, 40, 40), 13.016, 1), ((80, 8192, 28672, 64, 8), 68.977, 2)],
    ids=["13b", "70b"],
)
def test_a_large_model_is_planned_from_its_configuration_alone(
    tmp_path, cli, shape, billions, gpus
):
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    )
    config = tiny.AutoConfig.for_model("llama", **dict(zip(names.split(), shape, strict=True)))
    config.save_pretrained(tmp_path / "llama")
    sweep = write_sweep(tmp_path / "s.yaml", ["./llama"], store="store")
    (row,) = farm.plan(sweep, gpu=True).to_dicts()
    assert 2e9 * billions < row["gpu_bytes"] < 2e9 * billions + 6e9
    assert (row["gpus_of_80gb"], row["vectors"]) == (gpus, 60 * 14 * shape[0])
    assert "tokens are a guess" in cli("plan", sweep).out
    assert not (tmp_path / "store").exists()
