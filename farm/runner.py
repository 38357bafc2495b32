"""Runs a sweep: checks all that can be checked, then computes what the store lacks."""

from dataclasses import dataclass
from pathlib import Path

from farm.casting import Cast
from farm.cluster.connection import connected, refuse_scratch
from farm.cluster.pipeline import run_studies
from farm.report import write_report
from farm.store import Store
from farm.store.folder import Folder, store_path
from farm.store.runs import Run
from farm.sweep import DEMO, Sweep


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    record: Run
    store: Store
    """The store, with views that show this run alone."""
    report: Path


def run(
    sweep: Sweep | str | Path | None = None,
    *,
    store: str | Path | None = None,
    name: str | None = None,
    address: str | None = None,
) -> Outcome:
    """Runs or resumes a sweep, or the file that holds one; by default, the demo.

    `store` and `name` override the sweep's own. `address` names a Ray cluster to run on.
    """
    if not isinstance(sweep, Sweep):
        sweep = Sweep.load(DEMO if sweep is None else sweep)
    root = store_path(store or sweep.store)
    refuse_scratch(root)
    sweep = sweep.model_copy(update={"name": name or sweep.name, "store": str(root)})
    cast = Cast(sweep)
    with connected(address):
        work = cast.assign()
        record = run_studies(Folder.create(root), sweep.name, sweep.model_dump_json(), work)
    shown = Store(root, runs=[record.run])
    return Outcome(sweep, record, shown, write_report(shown, root / record.report))
