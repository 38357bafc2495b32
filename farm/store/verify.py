"""Reads a whole store, and reports each file that is damaged or missing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import polars as pl

from farm.store.maintenance import shards_of
from farm.store.manifest import LostError
from farm.store.runs import Run, read_runs, shown_runs
from farm.store.shards import is_mislabelled
from farm.store.storage import Storage
from farm.store.weights import are_damaged

RECOMPUTABLE = ("activations/", "answers/", "fits/", "finetunes/")


def verify(storage: Storage, *, repair: bool = False) -> pl.DataFrame:
    """Returns a row for each fault. `repair` deletes damaged files that a run can compute again."""
    # Runs are read first, so that all the files of a finished one are among those that are found.
    runs = read_runs(storage)
    names = [e.name for e in storage.walk() if e.name.endswith(".parquet") and not e.is_hidden]
    with ThreadPoolExecutor(4) as threads:
        verdicts = zip(names, threads.map(partial(_is_faulty, storage), names), strict=True)
        faults = {name: "damaged" for name, is_faulty in verdicts if is_faulty}
    sweeps = _sweeps_by_shard(storage, runs)
    faults |= dict.fromkeys(sorted(sweeps.keys() - set(names)), "missing")
    faults |= {name: fault for run in runs for name, fault in _faults_of(storage, run)}
    rows = []
    for name, fault in faults.items():
        remedy = f"run again: {', '.join(sweeps[name])}" if name in sweeps else "none is needed"
        if fault == "unlisted":
            remedy = "delete it if it was added, or else run its sweep again"
        elif not name.startswith(RECOMPUTABLE):
            remedy = f"delete {'/'.join(name.split('/')[:2])}, and run its sweep again"
        elif fault == "damaged" and repair:
            storage.delete(name)
            fault = "damaged, and now deleted"
        elif fault == "damaged":
            remedy = "verify with --repair"
        rows.append((name, fault, remedy))
    for history in (n for n in names if n.startswith("finetunes/") and n.count("/") == 2):
        if are_damaged(storage, weights := history.removesuffix(".parquet")):
            remedy = f"delete {weights.rpartition('/')[0]}, and run its sweep again"
            rows.append((weights, "damaged", remedy))
    return pl.DataFrame(rows, dict.fromkeys(["file", "fault", "remedy"], pl.String), orient="row")


def _is_faulty(storage: Storage, name: str) -> bool:
    is_shard = name.startswith("activations/")
    return storage.is_damaged(name) or (is_shard and is_mislabelled(storage, name))


def _sweeps_by_shard(storage: Storage, runs: Sequence[Run]) -> dict[str, list[str]]:
    """Maps each shard to the sweeps whose latest runs read it."""
    sweeps_of = defaultdict(list)
    for run in shown_runs(runs, ()):
        with suppress(LostError):  # It is reported with the run's other faults.
            for shard in shards_of(storage, run):
                sweeps_of[shard].append(run.sweep)
    return sweeps_of


def _faults_of(storage: Storage, run: Run) -> Iterator[tuple[str, str]]:
    """Yields the name and fault of each file that is not as the run's record lists it."""

    def fault(name: str) -> str:
        return "damaged" if storage.exists(name) else "missing"

    if run.status == "damaged":
        yield run.record, fault(run.record)
    for part in run.parts(storage) if run.status == "finished" else ():
        try:
            part.seal()
        except LostError:
            yield part.name, "unlisted" if part.is_unlisted else fault(part.name)
