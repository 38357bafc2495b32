"""Small stores with every kind of table, and ways to harm them."""

import shutil

import pyarrow.parquet as pq

from farm.store.checksums import add_seal
from farm.store.runs import read_runs
from farm.store.storage import Storage
from tests.helpers import ROOT

KEPT = ROOT / "tests/formats/1"


def unsealed_store(path):
    return shutil.copytree(KEPT / "store", path)


def sealed_store(path):
    """The kept store with seals and a list of files, as a run would write it today."""
    for file in unsealed_store(path).rglob("*.parquet"):
        add_seal(file)
    (run,) = read_runs(folder := Storage(path))
    run.end(folder, run.counts)
    return path


def flip(path, at, bits=1):
    data = bytearray(path.read_bytes())
    data[at] ^= bits
    path.write_bytes(data)


def flip_values(path, column, row_group=0):
    """Flips a bit in the last page of a column."""
    group = pq.read_metadata(path).row_group(row_group)
    chunks = map(group.column, range(group.num_columns))
    chunk = next(each for each in chunks if each.path_in_schema.startswith(column))
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    flip(path, start + chunk.total_compressed_size - 2)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])
