"""Lets a run whose tables repeat an earlier run's keep no copy of its own."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import polars as pl

from farm.store.manifest import READS, LostError, RequiredFile, present_parts, pruned_mark, table_of
from farm.store.runs import Counts, Run, read_runs
from farm.store.storage import Storage
from farm.util.hashing import run_tag

IDS = ("prompt_id", "probe_id", "edit_id")


def finish(run: Run, storage: Storage, counts: Counts) -> Run:
    """Records a run as finished, with the tables of its sweep's last run if they are the same."""
    if counts.vectors_computed or not (earlier := _repeated(storage, run)):
        return run.end(storage, counts)
    for name in present_parts(storage, run.run):
        storage.delete(name)
    return run.end(storage, counts, like=earlier)


def _repeated(storage: Storage, run: Run) -> Run | None:
    finished = [r for r in read_runs(storage) if r.sweep == run.sweep and r.status == "finished"]
    for last in finished[-1:]:
        is_alike = (last.settings, last.versions) == (run.settings, run.versions)
        is_whole = last.files and any(other.run == last.holder for other in finished)
        if is_alike and is_whole and not storage.exists(pruned_mark(last.holder)):
            with suppress(LostError):
                if _contents(last.parts(storage), last) == _contents(run.parts(storage), run):
                    return last
    return None


def _contents(parts: Sequence[RequiredFile], run: Run) -> Counter[tuple[str, ...]]:
    """Sums the hashes of each table's rows, apart from what names the run. Order is ignored."""
    sums: Counter[tuple[str, ...]] = Counter()
    for part in parts:
        part.seal()
        with part.reading(), part.storage.parquet(part.name) as file:
            for group in range(file.num_row_groups):
                rows = pl.DataFrame(file.read_row_group(group, use_threads=False)).drop("run")
                ids = pl.col(name for name in IDS if name in rows.columns)
                rows = rows.with_columns(ids.str.strip_suffix(run_tag(run.holder)))
                columns = rows.columns
                if table_of(part.name) in READS:
                    # How a vector's layers are cut into rows depends on what else the store holds.
                    rest = rows.drop("layers").hash_rows().alias("rest")
                    rows = rows.select("layers", rest).explode("layers")
                sums[table_of(part.name), *columns] += int(rows.hash_rows().cast(pl.Int128).sum())
    return sums
