"""A damaged or missing file gives an error that names it, and never a number."""

import shutil
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import farm
from farm.store import leases
from farm.store.runs import Counts, Run, read_runs
from farm.store.shards import write_shard
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from tests.helpers import contents
from tests.store.damage import cut_short, flip, flip_values, sealed_store, unsealed_store

RUN_AGAIN = 'is missing or damaged. Run the sweep "kept" again'
SUM = "SELECT sum(dot(vector, vector)) FROM activations"


@pytest.fixture
def store(tmp_path):
    return farm.Store(sealed_store(tmp_path / "store"))


@pytest.fixture(params=[sealed_store, unsealed_store], ids=["sealed", "unsealed"])
def any_store(request, tmp_path):
    return farm.Store(request.param(tmp_path / "store"))


def in_run(store, name):
    (path,) = store.path.glob(f"runs/20270101-035549-*/{name}")
    return path


def faults(store):
    return [(store.path / file, fault) for file, fault, _ in store.verify().rows()]


def classify_shard(store):
    query = "SELECT shard FROM stored.reads WHERE study = 'classify-cities' AND layers[-1] = 2"
    return store.path / store.sql(query)["shard"][0]


def add_run(store, sweep, layers=(1,), rows=2):
    """Adds a finished run with a metric, and with vectors that are whole numbers."""
    run = Run.start(storage := Storage(store.path), sweep, "{}")
    keys = [f"{run.run}-{n}" for n in range(rows)]
    vectors = np.random.default_rng(0).integers(999, size=(len(layers), rows, 512))
    shard = write_shard(storage, "m", keys, layers, vectors.astype(np.float32))
    reads = pl.DataFrame({"key": keys, "shard": shard.name, "layers": [list(layers)] * rows})
    tables = {"reads": reads, "metrics": pl.DataFrame({"value": [0.25]})}
    PartWriter(storage, {"sweep": sweep, "run": run.run}, "0").write(tables)
    return run.end(storage, Counts()), store.path / shard.name, vectors


@pytest.mark.parametrize("part", ["000003", "000016"], ids=["first", "last"])
def test_a_flipped_bit_in_a_table_stops_sql_report_and_export(any_store, part, cli, tmp_path):
    flip_values(path := in_run(any_store, f"metrics/{part}.parquet"), "value")
    for command in (
        ["sql", "SELECT avg(value) FROM metrics"],
        ["report", "--out", tmp_path / "report.html"],
        ["export", "--out", tmp_path / "probe"],
    ):
        status = cli(*command, "--store", any_store.path).status
        assert status == f"{path} {RUN_AGAIN}, or delete runs/{path.parts[-3]}."
    assert list(tmp_path.iterdir()) == [any_store.path]
    assert len(any_store.sql("FROM probes")) > 0
    assert faults(any_store) == [(path, "damaged")]


def overwrite_with_sibling(path):
    shutil.copy(next(other for other in path.parent.iterdir() if other != path), path)


def flip_last_layer(path):
    flip_values(path, "vector", pl.read_parquet(path)["layer"].n_unique() - 1)


@pytest.mark.parametrize("damage", [flip_last_layer, Path.unlink, overwrite_with_sibling])
def test_a_lost_shard_fails_every_way_of_reading_vectors(any_store, damage):
    shard, open_before = classify_shard(any_store), any_store.connect()
    assert any_store.sql(SUM).item() > 0  # No verdict of this query may outlast the damage.
    damage(shard)
    with pytest.raises(farm.FarmError, match=f"^{shard} {RUN_AGAIN}"):
        any_store.activations(layer=2, study="classify-cities")
    with pytest.raises(farm.FarmError, match=f"^{shard} {RUN_AGAIN}"):
        any_store.sql(SUM)
    with open_before, pytest.raises(duckdb.Error, match=f"{shard} {RUN_AGAIN}"):
        open_before.sql(SUM).fetchall()
    assert [path for path, _ in faults(any_store)] == [shard]


@pytest.mark.parametrize("view", ["activations", "edited_activations"])
def test_vectors_are_not_counted_as_none_when_every_shard_is_gone(any_store, view):
    shutil.rmtree(any_store.path / "activations")
    for where in ("true", "layer = 2"):
        with pytest.raises(farm.FarmError, match=RUN_AGAIN):
            any_store.sql(f"SELECT count(*) FROM {view} WHERE {where}")


def test_a_query_reads_only_the_shards_and_layers_that_it_needs(store, monkeypatch):
    run, shard, vectors = add_run(store, "wide", layers=(1, 2, 3, 4), rows=512)
    flip(shard, shard.stat().st_size // 8)
    alone = farm.Store(store.path, runs=[run.run])
    for layer in (2, 3, 4):
        assert alone.sql(f"{SUM} WHERE layer = {layer}").item() == (vectors[layer - 1] ** 2).sum()
    with pytest.raises(farm.FarmError, match=shard.name):
        alone.sql(f"{SUM} WHERE layer = 1")

    opened, open_file = [], Storage.open_file
    monkeypatch.setattr(Storage, "open_file", lambda f, n: opened.append(n) or open_file(f, n))
    assert len(store.sql("FROM results")) > 0
    assert {name.split("/")[0] for name in opened} == {"runs"}


@pytest.mark.parametrize(
    ("name", "view"),
    [
        ("controls", "results"),
        ("reads", "activations"),
        ("edited_reads", "edited_activations"),
        ("metrics/000003.parquet", "metrics"),
        ("metrics/000012.parquet", "metrics"),
    ],
)
def test_a_missing_file_of_a_runs_manifest_is_an_error(store, name, view):
    path = in_run(store, name)
    lost = sorted(path.glob("*")) or [path]
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(farm.FarmError, match=f"^{lost[0]} {RUN_AGAIN}"):
        store.sql(f"FROM {view}")
    assert faults(store) == [(file, "missing") for file in lost]
    assert len(store.sql("FROM probes")) > 0


def test_a_copied_or_swapped_table_file_is_noticed(store):
    first, second = (in_run(store, f"metrics/00000{n}.parquet") for n in (3, 4))
    copy = shutil.copy(first, first.with_name("000003 (copy).parquet"))
    with pytest.raises(farm.FarmError, match=r"\(copy\).parquet is not among the files"):
        store.sql("FROM metrics")
    assert faults(store) == [(copy, "unlisted")]
    copy.replace(second)
    with pytest.raises(farm.FarmError, match=f"^{second} {RUN_AGAIN}"):
        store.sql("FROM metrics")
    assert faults(store) == [(second, "damaged")]


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
def test_a_replaced_runs_lost_record_leaves_the_others_readable(any_store, damage, monkeypatch):
    damage(record := in_run(any_store, "runs/record.parquet"))
    old, (new, *_) = record.parts[-3], add_run(any_store, "kept")
    assert any_store.sql("SELECT run, value FROM metrics").rows() == [(new.run, 0.25)]
    assert any_store.sql("SELECT run, sweep, status FROM runs ORDER BY run").rows() == [
        (old, "kept", "damaged"),
        (new.run, "kept", "finished"),
    ]
    with pytest.raises(farm.FarmError, match=f"^{record} {RUN_AGAIN}"):
        farm.Store(any_store.path, runs=[old]).sql("FROM metrics")
    assert [path for path, _ in faults(any_store)] == [record]
    monkeypatch.setattr(leases, "is_alive", lambda *_: False)
    assert any_store.prune(bool).size > 0
    assert any_store.sql("SELECT count(*) FROM activations").item() == 2


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
def test_an_older_run_never_stands_in_for_one_whose_record_is_lost(store, damage):
    (latest, *_), (other, *_) = add_run(store, "kept"), add_run(store, "other")
    damage(record := store.path / latest.record)
    for view in ("metrics", "activations", "runs"):
        with pytest.raises(farm.FarmError, match=f"^{record} {RUN_AGAIN}"):
            store.sql(f"SELECT count(*) FROM {view}")
    assert store.sql("SELECT count(*) FROM runs WHERE status = 'finished'").item() == 2
    assert store.sql("SELECT run FROM stored.metrics WHERE sweep = 'other'").item() == other.run
    assert len(farm.Store(store.path, runs=[other.run]).sql("FROM activations")) == 2


def test_the_lost_record_of_a_run_with_no_tables_changes_no_view(store):
    before = len(store.sql("FROM metrics"))
    cut_short(store.path / Run.start(Storage(store.path), "kept", "{}").record)
    assert len(store.sql("FROM metrics")) == before
    assert sorted(store.sql("FROM runs")["status"]) == ["damaged", "finished"]


@pytest.mark.parametrize("name", ["reads/000011.parquet", "runs/record.parquet"])
@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
def test_pruning_frees_nothing_while_a_kept_runs_shards_are_unknown(store, name, damage):
    damage(path := in_run(store, name))
    before = contents(store.path)
    with pytest.raises(farm.FarmError, match=f"^{path} {RUN_AGAIN}"):
        store.prune(bool)
    assert contents(store.path) == before


@pytest.mark.parametrize("deletions", [0, 1, 5])
def test_a_killed_prune_leaves_a_whole_store_and_the_next_ends_its_work(
    any_store, deletions, monkeypatch
):
    delete, left = Storage.delete, iter(range(deletions))

    def delete_until_killed(storage, name):
        if not name.startswith("pruning/") and next(left, None) is None:
            raise KeyboardInterrupt
        delete(storage, name)

    metrics = len(any_store.sql("FROM metrics"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Storage, "delete", delete_until_killed)
        any_store.prune(bool, drop=["kept"])
    assert any_store.sql("FROM activations").is_empty()
    assert (faults(any_store), len(any_store.sql("FROM metrics"))) == ([], metrics)
    any_store.prune(bool)
    assert [*any_store.path.glob("activations/*/*"), *any_store.path.glob("runs/*/*reads/*")] == []
    assert faults(any_store) == []


def test_verify_finds_a_changed_fine_tune(root, tmp_path):
    kept, storage = unsealed_store(tmp_path / "kept"), Storage.create(root)
    for entry in Storage(kept).walk("finetunes"):
        storage.write_bytes(entry.name, (kept / entry.name).read_bytes())
    assert farm.Store(root).verify().is_empty()
    (weights,) = kept.glob("finetunes/*/*/*.safetensors")
    flip(weights, -1)
    storage.write_bytes(str(weights.relative_to(kept)), weights.read_bytes())
    assert farm.Store(root).verify()["file"].to_list() == [str(weights.parent.relative_to(kept))]


def test_a_run_does_not_finish_with_a_damaged_table(store):
    (run,) = read_runs(storage := Storage(store.path))
    cut_short(path := in_run(store, "scores/000003.parquet"))
    with pytest.raises(farm.FarmError, match=f"^{path} {RUN_AGAIN}"):
        run.end(storage, Counts())


def test_a_file_that_is_left_among_the_runs_changes_nothing(tmp_path):
    storage = Storage.create(tmp_path)
    Run.start(storage, "s", "{}").end(storage, Counts())
    (tmp_path / "runs/notes.txt").write_text("mine")
    store = farm.Store(tmp_path)
    assert store.sql("SELECT status FROM runs").rows() == [("finished",)]
    assert store.verify().is_empty()
