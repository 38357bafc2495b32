"""Runs a sweep: checks all that can be checked, then computes what the store lacks."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, Literal, Unpack

import polars as pl

from farm.api.startup import start_run
from farm.api.sweep import ModelKeys, Source, Sweep
from farm.api.sweep_names import name_in_store
from farm.cluster.preflight import refuse_scratch, refuse_unreachable
from farm.cluster.signals import sigterm_as_ctrl_c
from farm.errors import DamagedError, FarmError
from farm.store import Store
from farm.store.runs import Run
from farm.store.storage import Storage, store_path


@dataclass(frozen=True)
class Outcome:
    """What a finished run gives back."""

    sweep: Sweep
    record: Run
    store: Store
    """The store, with views that show this run alone."""
    report: Path | str | None
    """None if it could not be drawn."""

    def headlines(self) -> dict[str, pl.DataFrame]:
        """Returns the main results of each kind of study, by title."""
        by_title: dict[str, list[pl.DataFrame]] = {}
        for kind in dict.fromkeys(type(study) for study in self.sweep.studies):
            names = [study.name for study in self.sweep.studies if type(study) is kind]
            rows = self.store.sql(kind.headline).filter(pl.col("study").is_in(names))
            by_title.setdefault(kind.headline_title, []).append(rows)
        return {title: pl.concat(rows, how="diagonal_relaxed") for title, rows in by_title.items()}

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
    """Runs or resumes a sweep, and returns its record, its results and the path of its report.

    Args:
        sweep: The sweep, its keys or its file. By default, the demo.
        store: A folder or an s3:// address. By default the sweep's, $FARM_STORE or ~/farm-store.
        name: A name to use in place of the sweep's own.
        address: A Ray cluster to run on. By default $RAY_ADDRESS, or else an embedded Ray.
    """
    sweep = Sweep.given(sweep)
    root = store_path(store or sweep.store)
    refuse_scratch(root)
    study_sql = sweep.study_sql()
    name = name or name_in_store(sweep, root)
    sweep = sweep.model_copy(update={"name": name, "store": str(root)})
    with sigterm_as_ctrl_c(), start_run(sweep, root, address) as (pools, jobs):
        # Not at the top, where Ray would have to wait for torch to be imported.
        from farm.api.probe_memory import refuse_oversized_probes
        from farm.cluster.jobs import run_studies

        refuse_unreachable(root, pools.nodes)
        refuse_oversized_probes(jobs, pools.nodes.most_memory())
        storage, settings = Storage.create(root), sweep.model_dump_json()
        attempt = partial(run_studies, pools, storage, sweep.name, settings, jobs, study_sql)
        # An outside study's code can change its views and its report with no change of version.
        record = _retry_on_corruption(partial(attempt, may_share=sweep.is_built_in))
    shown = Store(root, runs=[record.run])
    return Outcome(sweep, record, shown, _try_report(storage, record, shown, sweep))


def probe(
    files: Source | Sequence[Source],
    model: Source | Sequence[Source],
    *,
    test_files: Source | Sequence[Source] | None = None,
    on_model: Source | Sequence[Source] | None = None,
    text: str | None = None,
    template: str | None = None,
    messages: str | None = None,
    label: str | None = None,
    positive: str | int | None = None,
    group: str | None = None,
    split: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    methods: str | Sequence[str] = "lr",
    positions: str | Sequence[str] | None = None,
    layers: Literal["all"] | int | Sequence[int] | None = None,
    penalties: float | Sequence[float] | None = None,
    answer_template: str | None = None,
    answers: tuple[str, str] | None = None,
    controls: bool = True,
    cross_validate: bool = True,
    by: str | Sequence[str] | None = None,
    store: str | Path | None = None,
    name: str | None = None,
    address: str | None = None,
    **model_keys: Unpack[ModelKeys],
) -> Outcome:
    """Fits probes on labelled `files`, at the layers of `model`, and returns what `run` does.

    `store`, `name` and `address` are as for `run`. The other keywords are the keys of a `classify`
    study, and `model_keys` those of a model, such as `dtype`. The manual describes each.
    """
    keys: dict[str, Any] = {k: v for k, v in (locals() | model_keys).items() if v is not None}
    for key in ("store", "name", "address", "model_keys"):
        keys.pop(key, None)
    return run(Sweep.of_files(**keys), store=store, name=name, address=address)


def _try_report(storage: Storage, record: Run, shown: Store, sweep: Sweep) -> Path | str | None:
    """Writes the report. The run may have taken hours, so no failure here is the run's."""
    try:
        from farm.api.report import render_report, store_outside_chapters

        try:
            store_outside_chapters(shown, record.run, sweep)
        except FarmError as error:
            print("A study gets the default chapter, as its own failed.", error, file=sys.stderr)
        if not (record.same_as and storage.exists(record.report)):
            storage.write_bytes(record.report, render_report(shown).encode())
    except Exception as error:
        stands = f"Run {record.run} has finished and its results are stored, but it has no report."
        print(stands, error, file=sys.stderr)
        return None
    root = storage.root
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
