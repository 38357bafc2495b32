"""Shards whose layers are too large for one row group."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import farm
from farm.store import shards
from farm.store.index import Index
from farm.store.runs import Counts, Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter


def test_any_rows_of_any_layer_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 3 * 4 * 5)
    storage, keys = Storage.create(tmp_path), list("abcdefgh")
    vectors = np.random.default_rng(0).standard_normal((2, 8, 5), np.float32)
    name = shards.write_shard(storage, "m", keys, (2, 7), vectors).name
    assert pq.read_metadata(tmp_path / name).num_row_groups == 6
    for rows in ([7, 0, 3, 3, 2], range(8), [4]):
        for layer, matrix in zip((2, 7), vectors, strict=True):
            places = Index(storage, "m").locate([keys[row] for row in rows], layer)
            assert np.array_equal(shards.read_vectors(storage, places), matrix[list(rows)])
    assert farm.Store(tmp_path).verify().is_empty()


@pytest.mark.slow
def test_a_dot_product_over_20000_by_4096_vectors_needs_under_256_mb(tmp_path):
    storage, keys = Storage.create(tmp_path), [str(n) for n in range(20_000)]
    vectors = np.random.default_rng(0).standard_normal((1, len(keys), 4096), np.float32)
    run, shard = (
        Run.start(storage, "s", "{}"),
        shards.write_shard(storage, "m", keys, (1,), vectors),
    )
    reads = pl.DataFrame({"key": keys, "shard": shard.name, "layers": [[1]] * len(keys)})
    probes = pl.DataFrame({"layer": [1], "direction": [[1.0] * 4096]})
    PartWriter(storage, {"run": run.run}, "0").write({"reads": reads, "probes": probes})
    run.end(storage, Counts())
    total = farm.Store(tmp_path).sql("""
        SET memory_limit = '256MB'; SET threads = 4;
        SET VARIABLE direction = (SELECT direction FROM probes);
        SELECT sum(dot(vector, getvariable('direction')))
        FROM probes JOIN activations USING (run, layer)""")
    assert total.item() == pytest.approx(vectors.sum(dtype=float))
