"""Small stores with every kind of table, and ways to damage them."""

import shutil

import pyarrow.parquet as pq

from farm.store.checksums import add_seal
from farm.store.runs import read_runs
from farm.store.storage import Storage
from tests.helpers import ROOT

FORMAT_1 = ROOT / "tests/formats/1"


def unsealed_store(path):
    return shutil.copytree(FORMAT_1 / "store", path)


def sealed_store(path):
    """Copies the format 1 store, and adds seals and a manifest, as a run would today."""
    for file in unsealed_store(path).rglob("*.parquet"):
        add_seal(file)
    (run,) = read_runs(storage := Storage(path))
    run.end(storage, run.counts)
    return path


def flip(path, at, bits=1):
    data = bytearray(path.read_bytes())
    data[at] ^= bits
    path.write_bytes(data)


def flip_values(path, column, row_group=0):
    """Flips a bit in the last page of a column."""
    group = pq.read_metadata(path).row_group(row_group)
    chunks = map(group.column, range(group.num_columns))
    chunk = next(chunk for chunk in chunks if chunk.path_in_schema.startswith(column))
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    flip(path, start + chunk.total_compressed_size - 2)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])
