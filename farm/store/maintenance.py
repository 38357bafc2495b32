"""A store's size, and the freeing of activations."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from farm.errors import FarmError
from farm.store import leases
from farm.store.manifest import READS, LostError, present_parts, pruned_mark, table_of
from farm.store.runs import Run, read_runs, shown_runs
from farm.store.storage import Entry, Storage


def status(folder: Storage) -> pl.DataFrame:
    """A row for each kind of file, and for the activations of each sweep, which may be shared."""
    entries, runs = folder.walk(), read_runs(folder)
    parts: dict[str, list[Entry]] = {}
    for entry in entries:
        parts.setdefault("drafts" if entry.is_hidden else entry.name.split("/")[0], []).append(
            entry
        )
    parts["all"] = entries
    for run in shown_runs(runs, ()):
        used = shards_of(folder, run)
        parts[f"activations of {run.sweep}"] = [entry for entry in entries if entry.name in used]
    rows = [(part, len(each), sum(entry.size for entry in each)) for part, each in parts.items()]
    return pl.DataFrame(rows, ["part", "files", "bytes"], orient="row")


@dataclass(frozen=True)
class Pruning:
    files: Sequence[Entry]
    runs: Sequence[Run]
    """The finished runs that lose their activations, and keep all else."""

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)


def plan_pruning(folder: Storage, keep: Collection[str], drop: Collection[str]) -> Pruning:
    # Listed before the runs are, so that a shard of a run that starts meanwhile is not among them.
    entries, runs = folder.walk(), read_runs(folder)
    if unknown := set(drop).difference(run.sweep for run in runs):
        raise FarmError(f'No sweep is called "{min(unknown)}". The view `runs` lists them all.')
    kept = [run for run in shown_runs(runs, ()) if run.sweep not in drop]
    kept += shown_runs(runs, list(keep)) if keep else []
    used = {shard for run in kept for shard in shards_of(folder, run)}
    spared = {
        key for run in _open_runs(folder, runs, drop) for key in leases.claimed(folder, run.run)
    }
    pruned = (run for run in runs if folder.exists(pruned_mark(run.run)))
    left_by_a_kill = {name for run in pruned for name in _reads_of(folder, run)}
    files = [
        entry
        for entry in entries
        if entry.name in left_by_a_kill
        or (
            entry.name.endswith(".tmp") and entry.age > leases.SILENT_SECONDS_TO_DEATH
            if entry.is_hidden
            else entry.name.startswith("activations/")
            and entry.name.endswith(".parquet")
            and entry.name not in used
            and entry.name.split("/")[1] not in spared
        )
    ]
    freed = {entry.name for entry in files if entry.name.startswith("activations/")}
    finished = (run for run in runs if run.status == "finished")
    return Pruning(files, [run for run in finished if freed and _may_use(folder, run, freed)])


def prune(folder: Storage, keep: Collection[str], drop: Collection[str], told: Pruning) -> Pruning:
    """Frees what was `told`, less whatever has come into use since."""
    with leases.pruning(folder) as beat:
        now, agreed = plan_pruning(folder, keep, drop), {entry.name for entry in told.files}
        done = Pruning(
            [e for e in now.files if e.name in agreed], [r for r in now.runs if r in told.runs]
        )
        # The views let go of shards first, so a prune that is killed leaves no view broken.
        for run in done.runs:
            beat()
            folder.write_bytes(pruned_mark(run.run))
        reads = [name for run in done.runs for name in _reads_of(folder, run)]
        for name in [*reads, *(entry.name for entry in done.files)]:
            beat()
            folder.delete(name)
    return done


def shards_of(folder: Storage, run: Run) -> set[str]:
    """Raises LostError where a lost file leaves that unknown."""
    shards: set[str] = set()
    for part in run.parts(folder):
        if table_of(part.name) in READS:
            part.seal()
            with part.reading(), folder.parquet(part.name) as file:
                shards.update(file.read(["shard"], use_threads=False)["shard"].unique().to_pylist())
    return shards


def _may_use(folder: Storage, run: Run, shards: set[str]) -> bool:
    try:
        return bool(shards & shards_of(folder, run))
    except LostError:
        return True


def _reads_of(folder: Storage, run: Run) -> list[str]:
    return [name for name in present_parts(folder, run.run) if table_of(name) in READS]


def _open_runs(folder: Storage, runs: Sequence[Run], drop: Collection[str]) -> Iterator[Run]:
    """Those that are running, and those that the next run of their sweep will resume."""
    done = {run.sweep: run.started for run in shown_runs(runs, ())}
    for run in runs:
        is_resumable = run.sweep not in drop and run.started >= done.get(run.sweep, run.started)
        may_run = run.status in ("unfinished", "damaged")
        is_running = may_run and leases.is_alive(folder, f"runs/{run.run}")
        if run.status != "finished" and (is_resumable or is_running):
            yield run
