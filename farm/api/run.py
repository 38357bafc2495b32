"""Runs a sweep: checks all that can be checked, then computes what the store lacks."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import polars as pl

from farm.api.startup import started
from farm.api.sweep import Source, Sweep
from farm.api.sweep_names import name_in_store
from farm.cluster.preflight import refuse_scratch, refuse_unreachable
from farm.cluster.signals import sigterm_as_ctrl_c
from farm.errors import DamagedError, FarmError
from farm.store import Store
from farm.store.runs import Run
from farm.store.storage import Storage, store_path


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    record: Run
    store: Store
    """The store, with views that show this run alone."""
    report: Path | str | None
    """None if it could not be drawn."""

    def headlines(self) -> dict[str, pl.DataFrame]:
        """The main results of each kind of study, by title."""
        kinds = dict.fromkeys(type(study) for study in self.sweep.studies)
        return {kind.headline_title: self.store.sql(kind.headline) for kind in kinds}

    def __repr__(self) -> str:
        return f'<Outcome of "{self.sweep.name}": run {self.record.run}, report {self.report}>'

    def _repr_html_(self) -> str:
        with pl.Config(tbl_rows=60, fmt_str_lengths=100, tbl_hide_dataframe_shape=True):
            tables = [f"<p>{t}</p>{frame._repr_html_()}" for t, frame in self.headlines().items()]
        return "".join([*tables, f"<p>Report: {escape(str(self.report))}</p>"])


def run(
    sweep: Sweep | Mapping[str, Any] | str | Path | None = None,
    *,
    store: str | Path | None = None,
    name: str | None = None,
    address: str | None = None,
) -> Outcome:
    """Runs or resumes a sweep, given as its keys or its file; by default, the demo.

    `store` and `name` override the sweep's own. `address` names a Ray cluster to run on.
    """
    sweep = Sweep.given(sweep)
    root = store_path(store or sweep.store)
    refuse_scratch(root)
    name = name or name_in_store(sweep, root)
    sweep = sweep.model_copy(update={"name": name, "store": str(root)})
    with sigterm_as_ctrl_c(), started(sweep, root, address) as (pools, jobs):
        # Not at the top, where Ray would have to wait for torch to be imported.
        from farm.pipeline.driver import run_studies

        refuse_unreachable(root)
        folder, settings = Storage.create(root), sweep.model_dump_json()
        record = _retry_on_corruption(
            lambda: run_studies(pools, folder, sweep.name, settings, jobs)
        )
    shown = Store(root, runs=[record.run])
    return Outcome(sweep, record, shown, _try_report(folder, record, shown))


def probe(
    files: Source | Sequence[Source],
    model: Source | Sequence[Source],
    *,
    store: str | Path | None = None,
    name: str | None = None,
    address: str | None = None,
    **keys: Any,
) -> Outcome:
    """Probes labelled files. `keys` are those of a `classify` study, or of a model."""
    return run(Sweep.of_files(files, model, **keys), store=store, name=name, address=address)


def _try_report(folder: Storage, record: Run, shown: Store) -> Path | str | None:
    """The run has finished and may have taken hours, so no failure here is the run's."""
    try:
        from farm.report import render_report

        folder.write_bytes(record.report, render_report(shown).encode())
    except Exception as error:
        stands = f"Run {record.run} has finished and its results are stored, but it has no report."
        print(stands, error, file=sys.stderr)
        return None
    root = folder.root
    return root / record.report if isinstance(root, Path) else f"{root}/{record.report}"


def _retry_on_corruption(attempt: Callable[[], Run]) -> Run:
    """Starts again after each damaged file, to compute it. The same one twice is an error."""
    met = set()
    while True:
        try:
            return attempt()
        except DamagedError as error:
            if str(error) in met:
                raise FarmError(f"{error} So was its new copy. Check the storage.") from error
            met.add(str(error))
            print(f"{error} It is computed again.", file=sys.stderr)
