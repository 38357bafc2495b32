"""`farm store`, and SQL, on a folder and on S3."""

import asyncio
import threading

import numpy as np
import pytest

import farm
from farm.store import leases
from farm.store.duckdb_filesystem import PREFIX
from farm.store.runs import Counts, Run
from farm.store.shards import Index, write_shard
from farm.store.storage import Storage
from tests.helpers import tables


@pytest.fixture
def folder(farmed, root):
    """A copy of the store's second sweep, and of every shard."""
    source, copy = Storage(farmed.path), Storage(root)
    for entry in source.walk():
        if entry.name.startswith(("farm.json", "activations/", f"runs/{farmed.runs[1]['run']}")):
            copy.write_bytes(entry.name, source.read_bytes(entry.name))
    return copy


def used_shards(folder):
    query = "SELECT shard FROM stored.reads UNION SELECT shard FROM stored.edited_reads"
    return set(farm.Store(folder.root).sql(query)["shard"])


def shards(folder):
    return {entry.name for entry in folder.walk("activations")}


def test_pruning_tells_first_and_leaves_what_a_kept_run_uses(folder, farmed, cli):
    before, used = shards(folder), used_shards(folder)
    assert "Nothing was deleted" in cli("store", "prune", "--store", folder.root).out
    assert shards(folder) == before > used
    assert (
        f"in {len(before - used)} files"
        in cli("store", "prune", "--store", folder.root, "--yes").out
    )
    assert shards(folder) == used
    store = farm.Store(folder.root)
    assert tables(store) == tables(farm.Store(farmed.path, runs=[farmed.runs[1]["run"]]))
    sizes = dict(store.status().select("part", "bytes").rows())
    assert sizes["activations"] == sizes["activations of second"] < sizes["all"]

    assert (
        "loses its activations"
        in cli("store", "prune", "--store", folder.root, "--drop", "second", "--yes").out
    )
    assert not shards(folder)
    assert store.sql("FROM activations").is_empty()
    assert not store.sql("FROM metrics").is_empty()
    assert store.verify().is_empty()


def test_pruning_spares_a_running_or_resumable_sweep(folder, monkeypatch):
    store = farm.Store(folder.root)
    name = write_shard(folder, "new", ["key"], (1,), np.ones((1, 1, 4), np.float32)).name

    def start_meanwhile(told):
        assert name in [entry.name for entry in told.files]
        asyncio.run(leases.claim(folder, Run.start(folder, "third", "{}").run, "new", print))
        return True

    store.prune(start_meanwhile)
    store.prune(bool, drop=["third"])
    monkeypatch.setattr(leases, "is_alive", lambda *_: False)
    store.prune(bool)
    assert folder.exists(name)
    Run.start(folder, "third", "{}").end(folder, Counts())
    store.prune(bool)
    assert not folder.exists(name)


def test_a_run_waits_for_a_prune(tmp_path):
    folder, told = Storage.create(tmp_path), threading.Event()
    claiming = leases.claim(folder, "run", "model", lambda _: told.set())
    run = threading.Thread(target=asyncio.run, args=[claiming])
    with leases.pruning(folder):
        run.start()
        assert told.wait(10)
        assert run.is_alive()
    run.join(10)
    assert not run.is_alive()


def test_verify_finds_a_flipped_bit_and_a_lost_shard(folder, cli):
    assert cli("store", "verify", "--store", folder.root).status == 0
    flipped, lost = sorted(used_shards(folder))[:2]
    data = bytearray(folder.read_bytes(flipped))
    data[len(data) // 2] ^= 1
    folder.write_bytes(flipped, data)
    folder.delete(lost)
    store = farm.Store(folder.root)
    assert store.verify().select("file", "fault").rows() == [
        (flipped, "damaged"),
        (lost, "missing"),
    ]
    assert "2 file(s)" in cli("store", "verify", "--store", folder.root, "--repair").status
    assert set(store.verify()["remedy"]) == {"run again: second"}


def test_a_shard_that_is_not_what_its_name_says_is_damaged(tmp_path):
    folder, vectors = Storage.create(tmp_path), np.ones((2, 1, 4), np.float32)
    right, wrong = (write_shard(folder, "m", ["k"], (1, n), vectors).name for n in (2, 3))
    (tmp_path / wrong).replace(tmp_path / right)
    assert farm.Store(tmp_path).verify()["file"].to_list() == [right]
    assert Index(folder, "m").missing("k", [1, 3]) == (1, 3)


def test_many_threads_read_large_shards_from_s3_exactly(bucket):
    folder = Storage.create(f"{bucket}/large")
    vectors = np.random.default_rng(0).integers(100, size=(16, 256, 1024)).astype(np.float32)
    shard = write_shard(folder, "m", list(map(str, range(256))), tuple(range(16)), vectors)
    url = PREFIX + shard.name
    for _ in range(5):
        with farm.Store(folder.root).connect() as connection:
            connection.execute("SET threads = 8")
            query = f"SELECT layer, sum(dot(vector, vector)) FROM '{url}' GROUP BY 1 ORDER BY 1"
            sums = [total for _, total in connection.sql(query).fetchall()]
        assert sums == np.square(vectors, dtype=float).sum(axis=(1, 2)).tolist()
