"""`farm store`, and SQL, on a folder and on S3."""

import asyncio
import shutil
import threading

import numpy as np
import polars as pl
import pytest

import farm
from farm.store import leases
from farm.store.duckdb_filesystem import PREFIX
from farm.store.index import Index
from farm.store.runs import Counts, Run, read_runs
from farm.store.shards import write_shard
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from tests.helpers import tables
from tests.store.test_merge import write_parts


@pytest.fixture
def storage(farmed, root):
    """Copies the store's second sweep, and every shard."""
    source, copy = Storage(farmed.path), Storage(root)
    for entry in source.walk():
        if entry.name.startswith(("farm.json", "activations/", f"runs/{farmed.runs[1]['run']}")):
            copy.write_bytes(entry.name, source.read_bytes(entry.name))
    return copy


def used_shards(storage):
    query = "SELECT shard FROM stored.reads UNION SELECT shard FROM stored.edited_reads"
    return set(farm.Store(storage.root).sql(query)["shard"])


def shards(storage):
    return {entry.name for entry in storage.walk("activations")}


def test_pruning_asks_first_and_leaves_what_a_kept_run_uses(storage, farmed, cli):
    before, used = shards(storage), used_shards(storage)
    assert "Nothing was deleted" in cli("store", "prune", "--store", storage.root).out
    assert shards(storage) == before > used
    assert (
        f"in {len(before - used)} files"
        in cli("store", "prune", "--store", storage.root, "--yes").out
    )
    assert shards(storage) == used
    store = farm.Store(storage.root)
    assert tables(store) == tables(farm.Store(farmed.path, runs=[farmed.runs[1]["run"]]))
    sizes = dict(store.status().select("part", "bytes").rows())
    assert sizes["activations"] == sizes["activations of second"] < sizes["all"]

    assert (
        "loses its activations"
        in cli("store", "prune", "--store", storage.root, "--drop", "second", "--yes").out
    )
    assert not shards(storage)
    assert store.sql("FROM activations").is_empty()
    assert not store.sql("FROM metrics").is_empty()
    assert store.verify().is_empty()


def test_pruning_spares_a_running_or_resumable_sweep(storage, monkeypatch):
    store = farm.Store(storage.root)
    name = write_shard(storage, "new", ["key"], (1,), np.ones((1, 1, 4), np.float32)).name

    def start_meanwhile(plan):
        assert name in [entry.name for entry in plan.files]
        asyncio.run(leases.acquire(storage, Run.start(storage, "third", "{}").run, "new", print))
        return True

    store.prune(start_meanwhile)
    store.prune(bool, drop=["third"])
    monkeypatch.setattr(leases, "is_alive", lambda *_: False)
    store.prune(bool)
    assert storage.exists(name)
    Run.start(storage, "third", "{}").end(storage, Counts())
    store.prune(bool)
    assert not storage.exists(name)


def test_a_run_waits_for_a_prune(tmp_path):
    storage, is_waiting = Storage.create(tmp_path), threading.Event()
    leasing = leases.acquire(storage, "run", "model", lambda _: is_waiting.set())
    run = threading.Thread(target=asyncio.run, args=[leasing])
    with leases.announce_pruning(storage):
        run.start()
        assert is_waiting.wait(10)
        assert run.is_alive()
    run.join(10)
    assert not run.is_alive()


def test_verify_finds_a_flipped_bit_and_a_lost_shard(storage, cli):
    assert cli("store", "verify", "--store", storage.root).status == 0
    flipped, lost = sorted(used_shards(storage))[:2]
    data = bytearray(storage.read_bytes(flipped))
    data[len(data) // 2] ^= 1
    storage.write_bytes(flipped, data)
    storage.delete(lost)
    store = farm.Store(storage.root)
    assert store.verify().select("file", "fault").rows() == [
        (flipped, "damaged"),
        (lost, "missing"),
    ]
    assert "2 file(s)" in cli("store", "verify", "--store", storage.root, "--repair").status
    assert set(store.verify()["remedy"]) == {"run again: second"}


def test_a_shard_that_is_not_what_its_name_says_is_damaged(tmp_path):
    storage, vectors = Storage.create(tmp_path), np.ones((2, 1, 4), np.float32)
    right, wrong = (write_shard(storage, "m", ["k"], (1, n), vectors).name for n in (2, 3))
    (tmp_path / wrong).replace(tmp_path / right)
    assert farm.Store(tmp_path).verify()["file"].to_list() == [right]
    assert Index(storage, "m").missing(["k"], [1, 3])[0] == [(1, 3)]


def test_many_threads_read_large_shards_from_s3_exactly(bucket):
    storage = Storage.create(f"{bucket}/large")
    vectors = np.random.default_rng(0).integers(100, size=(16, 256, 1024)).astype(np.float32)
    shard = write_shard(storage, "m", list(map(str, range(256))), tuple(range(16)), vectors)
    url = PREFIX + shard.name
    for _ in range(5):
        with farm.Store(storage.root).connect() as connection:
            connection.execute("SET threads = 8")
            query = f"SELECT layer, sum(dot(vector, vector)) FROM '{url}' GROUP BY 1 ORDER BY 1"
            sums = [total for _, total in connection.sql(query).fetchall()]
        assert sums == np.square(vectors, dtype=float).sum(axis=(1, 2)).tolist()


def test_older_runs_and_unused_fits_go_only_under_their_own_flag(farmed, tmp_path, cli):
    path = shutil.copytree(farmed.path, tmp_path / "store")
    store, storage = farm.Store(path), Storage(path)
    # Two later runs share the first one's files, so it stays when the older of them goes.
    first, second, again = read_runs(storage)
    newest = Run.start(storage, again.sweep, again.settings).end(storage, Counts(), like=again)
    old, latest = again.run, [first.run, second.run, newest.run]
    before, fits = tables(store), set(path.glob("fits/*/*"))
    orphan = shutil.copytree(min(fits).parent, path / "fits/unused")
    cli("store", "prune", "--store", path, "--yes")
    cli("store", "prune", "--store", path, "--superseded", "--keep", old, "--yes")
    assert len(store.sql("FROM runs")) == 4
    assert set(path.glob("fits/*/*")) == fits
    shutil.copytree(min(fits).parent, orphan, dirs_exist_ok=True)
    cli("store", "prune", "--store", path, "--yes")
    assert any(orphan.iterdir())

    assert f"Run {old} " in cli("store", "prune", "--store", path, "--superseded").out
    assert len(store.sql("FROM runs")) == 4
    cli("store", "prune", "--store", path, "--superseded", "--yes")
    assert store.sql("FROM runs ORDER BY started")["run"].to_list() == latest
    assert set(path.glob("fits/*/*")) == fits
    assert tables(store) == before
    assert store.verify().is_empty()


@pytest.mark.parametrize("deletions", range(5))
def test_a_prune_that_is_killed_leaves_no_run_half_there(tmp_path, monkeypatch, deletions):
    storage, delete, left = Storage.create(tmp_path), Storage.delete, iter(range(deletions))
    for _ in range(2):
        write_parts(storage, 4).end(storage, Counts())
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Storage, "delete", lambda s, n: ("pruning" in n or next(left), delete(s, n)))
        farm.Store(tmp_path).prune(bool, superseded=True)
    store = farm.Store(tmp_path)
    assert store.sql("FROM runs ORDER BY started")["status"].to_list() == ["failed", "finished"]
    assert store.verify().is_empty()
    store.prune(bool, superseded=True)
    assert len(store.sql("FROM runs")) == 1


def test_fits_stay_while_a_run_may_resume(tmp_path):
    storage = Storage.create(tmp_path)
    storage.write_bytes("fits/input/fit.parquet")
    Run.start(storage, "sweep", "{}").end(storage, Counts(), "Stopped.")
    assert farm.Store(tmp_path).prune(bool, superseded=True).files == []


def test_another_experiment_under_the_same_name_is_not_superseded(tmp_path):
    storage, runs = Storage.create(tmp_path), []
    for study in ("first", "second", "second"):
        run = Run.start(storage, "sweep", "{}")
        rows = pl.DataFrame({"samples": [1]})
        PartWriter(storage, {"run": run.run, "study": study}, "0").write({"studies": rows})
        runs.append(run.end(storage, Counts()).run)
    pruned = farm.Store(tmp_path).prune(bool, superseded=True)
    assert [run.run for run in pruned.superseded] == [runs[1]]
