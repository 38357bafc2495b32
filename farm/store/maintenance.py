"""Measures a store's size, and prunes what no run needs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from farm.errors import FarmError
from farm.store import leases
from farm.store.manifest import READS, LostError, present_parts, pruned_mark, table_of
from farm.store.runs import Run, read_runs, shown_runs
from farm.store.storage import Entry, Storage


def status(storage: Storage) -> pl.DataFrame:
    """Returns the size of each kind of file, and of each sweep's activations, which may overlap."""
    entries, runs = storage.walk(), read_runs(storage)
    parts: dict[str, list[Entry]] = {}
    for entry in entries:
        kind = "drafts" if entry.is_hidden else entry.name.split("/")[0]
        parts.setdefault(kind, []).append(entry)
    parts["all"] = entries
    for run in shown_runs(runs, ()):
        used = shards_of(storage, run)
        parts[f"activations of {run.sweep}"] = [entry for entry in entries if entry.name in used]
    rows = [(part, len(files), sum(file.size for file in files)) for part, files in parts.items()]
    return pl.DataFrame(rows, ["part", "files", "bytes"], orient="row")


@dataclass(frozen=True)
class Pruning:
    files: Sequence[Entry]
    runs: Sequence[Run]
    """The finished runs that lose their activations, and keep all else."""
    superseded: Sequence[Run] = ()
    """The runs that are deleted whole."""

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)


def plan_pruning(
    storage: Storage, keep: Collection[str], drop: Collection[str], superseded: bool = False
) -> Pruning:
    # Listed before the runs are, so that a shard of a run that starts meanwhile is not among them.
    entries, runs = storage.walk(), read_runs(storage)
    if unknown := set(drop).difference(run.sweep for run in runs):
        raise FarmError(f'No sweep is called "{min(unknown)}". The view `runs` lists them all.')
    kept = [run for run in shown_runs(runs, ()) if run.sweep not in drop]
    kept += shown_runs(runs, list(keep)) if keep else []
    used = {shard for run in kept for shard in shards_of(storage, run)}
    open_runs = [*_open_runs(storage, runs, drop)]
    leased = {key for run in open_runs for key in leases.leased_models(storage, run.run)}
    pruned = (run for run in runs if storage.exists(pruned_mark(run.run)))
    left_by_a_kill = {name for run in pruned for name in _reads_of(storage, run)}

    def is_unused(entry: Entry) -> bool:
        if entry.is_hidden:
            return entry.name.endswith(".tmp") and entry.age > leases.HEARTBEAT_TIMEOUT_SECONDS
        is_shard = entry.name.startswith("activations/") and entry.name.endswith(".parquet")
        return is_shard and entry.name not in used and entry.name.split("/")[1] not in leased

    gone = [*_superseded(storage, runs, [*kept, *open_runs])] if superseded else []
    holders = {run.same_as for run in runs if run not in gone}
    gone = [run for run in gone if run.run not in holders]
    # A run lists its fits only as it goes, so none is an orphan while one may run or resume.
    fits = _fits_of(storage, kept) if superseded and not open_runs else None
    folders = tuple(f"runs/{run.run}/" for run in gone)

    def is_old(entry: Entry) -> bool:
        is_fit = entry.name.startswith("fits/") and not entry.is_hidden
        is_orphan = is_fit and fits is not None and entry.name.split("/")[1] not in fits
        return is_orphan or entry.name.startswith(folders)

    files = [e for e in entries if e.name in left_by_a_kill or is_unused(e) or is_old(e)]
    freed = {entry.name for entry in files if entry.name.startswith("activations/")}
    finished = (run for run in runs if run.status == "finished" and run not in gone)
    return Pruning(files, [r for r in finished if freed and _may_use(storage, r, freed)], gone)


def prune(
    storage: Storage,
    keep: Collection[str],
    drop: Collection[str],
    plan: Pruning,
    superseded: bool = False,
) -> Pruning:
    """Frees what `plan` lists, less whatever has come into use since."""
    with leases.announce_pruning(storage) as beat:
        now, agreed = plan_pruning(storage, keep, drop, superseded), {e.name for e in plan.files}
        files = [entry for entry in now.files if entry.name in agreed]
        gone = [run for run in now.superseded if run in plan.superseded]
        done = Pruning(files, [run for run in now.runs if run in plan.runs], gone)
        # The newest first, as it may use an older one's files.
        for run in (run for run in reversed(gone) if run.status == "finished"):
            beat()
            run.end(storage, run.counts, error="It was being deleted by `farm store prune`.")
        # The views let go of shards first, so a prune that is killed leaves no view broken.
        for run in done.runs:
            beat()
            storage.write_bytes(pruned_mark(run.holder))
        reads = [name for run in done.runs for name in _reads_of(storage, run)]
        # Tables with no record would pass for a damaged run, so records go last.
        names = sorted((entry.name for entry in files), key={r.record for r in gone}.__contains__)
        for name in [*reads, *names]:
            beat()
            storage.delete(name)
    return done


def shards_of(storage: Storage, run: Run) -> set[str]:
    """Returns the shards that a run reads. Raises LostError if a lost file leaves that unknown."""
    return _values(storage, run, READS, "shard")


def _fits_of(storage: Storage, runs: Sequence[Run]) -> set[str]:
    return {key for run in runs for key in _values(storage, run, ["fit_inputs"], "input_key")}


def _values(storage: Storage, run: Run, tables: Collection[str], column: str) -> set[str]:
    values: set[str] = set()
    for part in run.parts(storage):
        if table_of(part.name) in tables:
            part.seal()
            with part.reading(), storage.parquet(part.name) as file:
                values.update(file.read([column], use_threads=False)[column].unique().to_pylist())
    return values


def _superseded(storage: Storage, runs: Sequence[Run], kept: Sequence[Run]) -> Iterator[Run]:
    """Yields the runs that a later one of their sweep has replaced, in every study and model."""
    latest = {run.sweep: run for run in runs if run.status == "finished"}

    def covers(later: Run, run: Run) -> bool:
        return all(
            _values(storage, run, [table], column) <= _values(storage, later, [table], column)
            for table, column in [("studies", "study"), ("models", "model")]
        )

    for run in runs:
        later = latest.get(run.sweep, run)
        if run.started < later.started and run not in kept:
            with suppress(LostError):  # What it held is then unknown, and it stays.
                if run.status in ("failed", "unfinished") or covers(later, run):
                    yield run


def _may_use(storage: Storage, run: Run, shards: set[str]) -> bool:
    try:
        return bool(shards & shards_of(storage, run))
    except LostError:
        return True


def _reads_of(storage: Storage, run: Run) -> list[str]:
    return [name for name in present_parts(storage, run.holder) if table_of(name) in READS]


def _open_runs(storage: Storage, runs: Sequence[Run], drop: Collection[str]) -> Iterator[Run]:
    """Yields the runs that are running, and those that the next run of their sweep will resume."""
    done = {run.sweep: run.started for run in shown_runs(runs, ())}
    for run in runs:
        is_resumable = run.sweep not in drop and run.started >= done.get(run.sweep, run.started)
        may_run = run.status in ("unfinished", "damaged")
        is_running = may_run and leases.is_alive(storage, f"runs/{run.run}")
        if run.status != "finished" and (is_resumable or is_running):
            yield run
