"""A run's record and its tables. The record is committed last, which makes the tables visible."""

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Literal, Self

import polars as pl

from farm.errors import FarmError
from farm.store.manifest import LostError, RequiredFile, manifest_of, present_parts, required_parts
from farm.store.schema import StudySql
from farm.store.storage import Storage
from farm.store.tables import PartWriter

LIBRARIES = ["probe-farm", "torch", "transformers", "scikit-learn", "peft", "concept-erasure"]
LIBRARIES += ["numpy", "ray", "pyarrow", "polars", "duckdb"]
ID_TIME = "%Y%m%d-%H%M%S"
UNKNOWN_SWEEP = "?"
"""Stands for the sweep of a run whose record and tables are all unreadable."""


@dataclass(frozen=True)
class Counts:
    tokens_computed: int = 0
    vectors_computed: int = 0
    vectors_reused: int = 0
    probes_fitted: int = 0
    probes_reused: int = 0
    steps_trained: int = 0
    model_loads: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: n + getattr(other, name) for name, n in vars(self).items()})


@dataclass(frozen=True)
class Run:
    run: str
    sweep: str
    status: Literal["unfinished", "finished", "failed", "damaged"]
    """A damaged run is one whose record is lost. Its `error` says so."""
    started: datetime
    finished: datetime | None
    error: str | None
    settings: str
    versions: str
    counts: Counts
    files: str | None = field(default=None, repr=False)
    """The manifest of a finished run's files. The first release kept none."""
    study_sql: StudySql = field(default=(), repr=False)
    same_as: str | None = None
    """An earlier run that had the same results, and whose files this one uses."""

    @property
    def holder(self) -> str:
        """Names the run whose folder has its tables and its report."""
        return self.same_as or self.run

    @property
    def report(self) -> str:
        """Names its report in the store."""
        return f"runs/{self.holder}/report.html"

    @property
    def record(self) -> str:
        return _record_of(self.run)

    @property
    def remedy(self) -> str:
        """Says what to do if one of its files is lost."""
        if self.same_as:
            return f'Run the sweep "{self.sweep}" again.'
        if self.sweep in ("", UNKNOWN_SWEEP):
            return f"Delete runs/{self.run}, and run its sweep again."
        return f'Run the sweep "{self.sweep}" again, or delete runs/{self.run}.'

    def parts(self, storage: Storage) -> list[RequiredFile]:
        """Returns the files of its tables, whether or not they are there."""
        if self.status == "damaged":
            raise LostError(str(self.error))
        return required_parts(storage, self.holder, self.files, self.remedy)

    @classmethod
    def start(cls, storage: Storage, sweep: str, settings: str, study_sql: StudySql = ()) -> Self:
        now = datetime.now(UTC)
        run = f"{now:{ID_TIME}}-{secrets.token_hex(3)}"
        versions = json.dumps({library: version(library) for library in LIBRARIES})
        started = cls(run, sweep, "unfinished", now, None, None, settings, versions, Counts())
        return replace(started, study_sql=study_sql)._commit(storage)

    def end(
        self, storage: Storage, counts: Counts, error: str | None = None, like: "Run | None" = None
    ) -> Self:
        ended = replace(self, finished=datetime.now(UTC), error=error, counts=counts)
        ended = replace(ended, same_as=like.holder if like else None)
        files = (
            None if error else like.files if like else manifest_of(storage, self.run, self.remedy)
        )
        ended = replace(ended, status="failed" if error else "finished", files=files)
        return ended._commit(storage)

    def _commit(self, storage: Storage) -> Self:
        row = asdict(self)
        row |= row.pop("counts") | {"study_sql": list(self.study_sql)}
        PartWriter(storage, {"run": self.run}, "record").write({"runs": pl.DataFrame([row])})
        return self


def read_runs(storage: Storage) -> list[Run]:
    """Reads every run's record, oldest first."""
    runs = (_read_run(storage, name.removeprefix("runs/")) for name in storage.entries("runs"))
    return sorted(filter(None, runs), key=lambda run: run.started)


def _read_run(storage: Storage, run: str) -> Run | None:
    record = RequiredFile(storage, _record_of(run), "")
    if storage.exists(f"runs/{run}"):
        return None  # It is a file that someone has left there.
    # A record comes before its run's tables, so tables with no record have lost it.
    if not (storage.exists(record.name) or present_parts(storage, run)):
        return None
    try:
        with record.reading():
            rows = storage.read(record.name).to_pylist()
    except LostError:
        return _damaged_run(run, record)
    # A record may be from a release that had fewer columns, or more.
    row: dict[str, Any] = {"files": None, "same_as": None} | (rows[0] if len(rows) == 1 else {})
    row["study_sql"] = tuple(row.get("study_sql") or ())
    columns = [column.name for column in fields(Run) if column.name != "counts"]
    if not row.keys() >= set(columns) or row["run"] != run:
        return _damaged_run(run, record)
    counts = Counts(**{count: row[count] for count in vars(Counts()) if count in row})
    return Run(**{name: row[name] for name in columns}, counts=counts)


def _damaged_run(run: str, record: RequiredFile) -> Run | None:
    """Rebuilds a run from its id and tables, which decide whether a later run has replaced it."""
    try:
        second = datetime.strptime(run.rpartition("-")[0], ID_TIME).replace(tzinfo=UTC)
    except ValueError:
        return None
    # As late as it can have started, so that an older run never passes for a newer one.
    started = second.replace(microsecond=999_999)
    sweep = _sweep_of(record.storage, run)
    damaged = Run(run, sweep, "damaged", started, None, None, "{}", "{}", Counts())
    return replace(damaged, error=str(replace(record, remedy=damaged.remedy).error))


def _sweep_of(storage: Storage, run: str) -> str:
    """Reads the sweep from a run's tables. It is empty with none, as then no view changes."""
    names = present_parts(storage, run)
    for name in names:
        with suppress(FarmError, KeyError), storage.parquet(name) as file:
            return str(file.read_row_group(0, ["sweep"])["sweep"][0].as_py())
    return UNKNOWN_SWEEP if names else ""


def chapters_of(run: str) -> str:
    """Names the file that holds the drawn chapters of a run's outside studies."""
    return f"runs/{run}/runs/chapters.parquet"


def _record_of(run: str) -> str:
    return f"runs/{run}/runs/record.parquet"


def shown_runs(runs: Sequence[Run], named: Sequence[str]) -> list[Run]:
    """Returns the named runs, or else the latest finished run of each sweep.

    A damaged run may have finished, so it is shown, as an error, and never an older one for it.
    """
    finished = {r.run: r for r in runs if r.status in ("finished", "damaged") and r.sweep}
    for name in named:
        if name not in finished:
            raise FarmError(f'No finished run is called "{name}". The view `runs` lists them all.')
    if named:
        return [finished[name] for name in dict.fromkeys(named)]
    return list({run.sweep: run for run in finished.values()}.values())
