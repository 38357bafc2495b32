"""A run's parts are joined before it finishes."""

import polars as pl
import pytest

import farm
from farm.store import merge
from farm.store.runs import Counts, Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter


def write_parts(storage, count):
    run = Run.start(storage, "sweep", "{}")
    for n in range(count):
        scores = pl.DataFrame({"probe_id": str(n), "score": [n + 0.0, n + 0.5]})
        PartWriter(storage, {"run": run.run}, f"{n:06}").write({"scores": scores})
    return run


@pytest.mark.parametrize(("limit", "files"), [("ROW_GROUP_BYTES", 1), ("MERGED_BYTES", 10)])
def test_every_row_is_kept_once_in_few_files(root, monkeypatch, limit, files):
    run = write_parts(storage := Storage.create(root), 30)
    size = max(entry.size for entry in storage.walk(f"runs/{run.run}/scores"))
    monkeypatch.setattr(merge, limit, 3 * size if files > 1 else 500)
    merge.merge_parts(storage, run.run)
    run.end(storage, Counts())
    assert len(storage.walk(f"runs/{run.run}/scores")) == files
    store = farm.Store(root)
    assert store.sql("FROM scores ORDER BY score")["score"].to_list() == [n / 2 for n in range(60)]
    assert store.verify().is_empty()


def test_a_damaged_part_is_not_sealed_into_a_whole_file(tmp_path):
    run = write_parts(storage := Storage.create(tmp_path), 3)
    part = tmp_path / "runs" / run.run / "scores/000001.parquet"
    part.write_bytes(part.read_bytes().replace(b"PAR1", b"PAR0", 1))
    with pytest.raises(farm.FarmError, match="checksums"):
        merge.merge_parts(storage, run.run)


def test_a_sweep_leaves_one_file_of_each_table(farmed):
    folder = farmed.path / "runs" / farmed.runs[-1]["run"]
    counts = {len([*table.glob("*.parquet")]) for table in folder.iterdir() if table.is_dir()}
    assert counts == {0, 1}
