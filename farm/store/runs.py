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
from farm.store.manifest import Expected, LostError, expected_parts, list_parts, present_parts
from farm.store.schema import StudySql
from farm.store.storage import Storage
from farm.store.tables import PartWriter

LIBRARIES = [
    "probe-farm",
    "torch",
    "transformers",
    "scikit-learn",
    "peft",
    "concept-erasure",
    "numpy",
    "ray",
    "pyarrow",
    "polars",
    "duckdb",
]
ID_TIME = "%Y%m%d-%H%M%S"
UNKNOWN_SWEEP = "?"
"""Of a run that has tables, none of which reads, and no record that does."""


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
    """The list of a finished run's files. The first release kept none."""
    study_sql: StudySql = field(default=(), repr=False)

    @property
    def report(self) -> str:
        """Where in the store its report is."""
        return f"runs/{self.run}/report.html"

    @property
    def record(self) -> str:
        return _record_of(self.run)

    @property
    def remedy(self) -> str:
        """For the loss of one of its files."""
        if self.sweep in ("", UNKNOWN_SWEEP):
            return f"Delete runs/{self.run}, and run its sweep again."
        return f'Run the sweep "{self.sweep}" again, or delete runs/{self.run}.'

    def parts(self, folder: Storage) -> list[Expected]:
        """The files of its tables, whether or not they are there."""
        if self.status == "damaged":
            raise LostError(str(self.error))
        return expected_parts(folder, self.run, self.files, self.remedy)

    @classmethod
    def start(cls, folder: Storage, sweep: str, settings: str, study_sql: StudySql = ()) -> Self:
        now = datetime.now(UTC)
        run = f"{now:{ID_TIME}}-{secrets.token_hex(3)}"
        versions = json.dumps({library: version(library) for library in LIBRARIES})
        started = cls(run, sweep, "unfinished", now, None, None, settings, versions, Counts())
        return replace(started, study_sql=study_sql)._commit(folder)

    def end(self, folder: Storage, counts: Counts, error: str | None = None) -> Self:
        return replace(
            self,
            status="failed" if error else "finished",
            finished=datetime.now(UTC),
            error=error,
            counts=counts,
            files=None if error else list_parts(folder, self.run, self.remedy),
        )._commit(folder)

    def _commit(self, folder: Storage) -> Self:
        row = asdict(self)
        row |= row.pop("counts") | {"study_sql": list(self.study_sql)}
        PartWriter(folder, {"run": self.run}, "record").write({"runs": pl.DataFrame([row])})
        return self


def read_runs(folder: Storage) -> list[Run]:
    """Every run, oldest first."""
    runs = (_read_run(folder, name.removeprefix("runs/")) for name in folder.entries("runs"))
    return sorted(filter(None, runs), key=lambda run: run.started)


def _read_run(folder: Storage, run: str) -> Run | None:
    record = Expected(folder, _record_of(run), "")
    # A record comes before its run's tables, so tables with no record have lost it.
    if not (folder.exists(record.name) or present_parts(folder, run)):
        return None
    try:
        with record.reading():
            rows = folder.read(record.name).to_pylist()
    except LostError:
        return _damaged_run(run, record)
    # A record may be from a release that had fewer columns, or more.
    row: dict[str, Any] = {"files": None} | (rows[0] if len(rows) == 1 else {})
    row["study_sql"] = tuple(row.get("study_sql") or ())
    known = [each.name for each in fields(Run) if each.name != "counts"]
    if not row.keys() >= set(known) or row["run"] != run:
        return _damaged_run(run, record)
    counts = Counts(**{count: row[count] for count in vars(Counts()) if count in row})
    return Run(**{name: row[name] for name in known}, counts=counts)


def _damaged_run(run: str, record: Expected) -> Run | None:
    """What its id and tables tell of it, which decides whether a later run has taken its place."""
    try:
        second = datetime.strptime(run.rpartition("-")[0], ID_TIME).replace(tzinfo=UTC)
    except ValueError:
        return None
    # As late as it can have started, so that an older run never passes for a newer one.
    started = second.replace(microsecond=999_999)
    sweep = _sweep_of(record.folder, run)
    found = Run(run, sweep, "damaged", started, None, None, "{}", "{}", Counts())
    return replace(found, error=str(replace(record, remedy=found.remedy).error))


def _sweep_of(folder: Storage, run: str) -> str:
    """Empty for a run with no tables, whose loss changes no view."""
    names = present_parts(folder, run)
    for name in names:
        with suppress(FarmError, KeyError), folder.parquet(name) as file:
            return str(file.read_row_group(0, ["sweep"])["sweep"][0].as_py())
    return UNKNOWN_SWEEP if names else ""


def chapters_of(run: str) -> str:
    """Names the file that holds the drawn chapters of a run's outside studies."""
    return f"runs/{run}/runs/chapters.parquet"


def _record_of(run: str) -> str:
    return f"runs/{run}/runs/record.parquet"


def shown_runs(runs: Sequence[Run], named: Sequence[str]) -> list[Run]:
    """The named runs, or else the latest finished run of each sweep.

    A damaged run may have finished, so it is shown, as an error, and never an older one for it.
    """
    finished = {r.run: r for r in runs if r.status in ("finished", "damaged") and r.sweep}
    for name in named:
        if name not in finished:
            raise FarmError(f'No finished run is called "{name}". The view `runs` lists them all.')
    if named:
        return [finished[name] for name in dict.fromkeys(named)]
    return list({run.sweep: run for run in finished.values()}.values())
