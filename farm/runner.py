"""Runs a sweep: checks all that can be checked, then computes what the store lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import polars as pl

from farm.casting import Cast
from farm.cluster.connection import connected, refuse_scratch
from farm.cluster.pipeline import run_studies
from farm.report import write_report
from farm.store import Store
from farm.store.folder import Folder, store_path
from farm.store.runs import Run
from farm.sweep import DEMO, Source, Sweep


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    record: Run
    store: Store
    """The store, with views that show this run alone."""
    report: Path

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
    if isinstance(sweep, Mapping):
        sweep = Sweep.of(sweep)
    elif not isinstance(sweep, Sweep):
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
