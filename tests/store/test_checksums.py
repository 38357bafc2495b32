"""A seal covers every byte, and other readers never see it."""

import shutil

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from farm.errors import FarmError
from farm.store import checksums
from farm.store.checksums import Seal
from farm.store.parquet_reader import UNREADABLE, UnsealedChecks
from farm.store.storage import Storage
from tests.store.damage import FORMAT_1, flip

TABLE = pa.table({"n": np.arange(50), "x": np.random.default_rng(0).normal(size=50)})


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Returns the bytes of a file of many blocks, whose tail is longer than one."""
    monkeypatch.setattr(checksums, "BLOCK", 64)
    Storage(tmp_path).write("t.parquet", TABLE)
    return (tmp_path / "t.parquet").read_bytes()


def test_a_sealed_file_is_plain_parquet(root, tmp_path):
    Storage(root).write("t.parquet", TABLE)
    (path := tmp_path / "fetched.parquet").write_bytes(Storage(root).read_bytes("t.parquet"))
    assert Seal.of(pa.OSFile(str(path)))
    assert Storage(root).read("t.parquet") == pq.read_table(path) == TABLE
    assert pl.read_parquet(path).rows() == pl.DataFrame(TABLE).rows()
    assert duckdb.read_parquet(str(path)).fetchall() == pl.DataFrame(TABLE).rows()


def test_any_range_is_read_exactly(data):
    seal = Seal.of(file := pa.BufferReader(data))
    edges = [0, 1, 63, 64, 65, 128, seal.length - 1, seal.length, seal.length + 1, len(data)]
    for start in edges:
        for stop in (stop for stop in edges if stop >= start):
            assert seal.read(file, start, stop) == data[start:stop]


def test_no_changed_byte_passes_as_sealed_or_changes_a_value(data, tmp_path):
    read = 0
    for at in range(len(data)):
        changed = bytes([*data[:at], data[at] ^ 1 << at % 8, *data[at + 1 :]])
        (tmp_path / "t.parquet").write_bytes(changed)
        if Storage(tmp_path).is_damaged("t.parquet"):
            with pytest.raises(FarmError, match=r"t\.parquet"):
                Storage(tmp_path).read("t.parquet")
        else:
            assert Seal.of(pa.BufferReader(changed)) is None
            assert Storage(tmp_path).read("t.parquet") == TABLE
            read += 1
    assert read == len(checksums.MAGIC)


def passes_unsealed_checks(table, change=lambda data: data):
    pq.write_table(table, sink := pa.BufferOutputStream(), write_page_checksum=True)
    file = pa.BufferReader(change(sink.getvalue().to_pybytes()))
    try:
        UnsealedChecks(file)
    except UNREADABLE:
        return False
    return True


@pytest.mark.parametrize(
    "values",
    [
        [float("nan"), 1.0, None],
        [float("nan")] * 2,
        [0.0, -0.0],
        [float("inf"), -float("inf")],
        pa.array([0.1, None], pa.float32()),
        pa.array([None, None], pa.float64()),
        ["a" * 5000, "b", "é" * 3000],
        ["a" * 100, "", "😀" * 100],
        [True, None],
        [[1.0], [], None],
        pa.array([], pa.int32()),
    ],
    ids=range(11),
)
def test_a_whole_file_with_no_seal_passes(values):
    assert passes_unsealed_checks(pa.table({"x": values}))


def test_a_file_with_no_seal_is_held_to_its_footers_names_and_statistics():
    table = pa.table({"auroc": ["aaaa", "mmmm", "zzzz"]})
    assert not passes_unsealed_checks(table, lambda data: data.replace(b"auroc", b"aurod", 1))
    assert not passes_unsealed_checks(table, lambda data: b"yzzz".join(data.rsplit(b"zzzz", 1)))


def test_no_flipped_bit_in_an_unsealed_footer_ends_the_process(tmp_path):
    """pyarrow aborts on some of these, unless it is asked in the right order."""
    (kept,) = FORMAT_1.glob("store/runs/*/controls/*.parquet")
    footer = range(-8 - pq.read_metadata(kept).serialized_size, 0)
    damaged = 0
    for at in footer:
        flip(shutil.copy(kept, tmp_path / "t.parquet"), at, 1 << at % 8)
        damaged += Storage(tmp_path).is_damaged("t.parquet")
    assert damaged > len(footer) / 2
