"""A run's record and its tables. The record is committed last, which makes the tables visible."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal, Self

import polars as pl

from farm.errors import FarmError
from farm.store.folder import Folder
from farm.store.schema import table_schemas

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
    status: Literal["unfinished", "finished", "failed"]
    started: datetime
    finished: datetime | None
    error: str | None
    settings: str
    versions: str
    counts: Counts

    @property
    def report(self) -> str:
        """Where in the store its report is."""
        return f"runs/{self.run}/report.html"

    @property
    def record(self) -> str:
        return _record_of(f"runs/{self.run}")

    @classmethod
    def start(cls, folder: Folder, sweep: str, settings: str) -> Self:
        now = datetime.now(UTC)
        run = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        versions = json.dumps({library: version(library) for library in LIBRARIES})
        started = cls(run, sweep, "unfinished", now, None, None, settings, versions, Counts())
        return started._commit(folder)

    def end(self, folder: Folder, counts: Counts, error: str | None = None) -> Self:
        return replace(
            self,
            status="failed" if error else "finished",
            finished=datetime.now(UTC),
            error=error,
            counts=counts,
        )._commit(folder)

    def _commit(self, folder: Folder) -> Self:
        row = asdict(self)
        row |= row.pop("counts")
        write_tables(folder, {"run": self.run}, "record", {"runs": pl.DataFrame([row])})
        return self


def write_tables(
    folder: Folder, stamps: Mapping[str, str], part: str, tables: Mapping[str, pl.DataFrame]
) -> None:
    """Commits one part of each table of the run `stamps["run"]`, replacing a part of that name.

    Each stamp fills the column of its name, in the tables that have one. Absent columns are null.
    """
    for name, frame in tables.items():
        if frame.is_empty():
            continue
        schema = table_schemas()[name]
        stamped = frame.with_columns(
            pl.lit(value).alias(column)
            for column, value in stamps.items()
            if column in schema.names
        )
        if odd := set(stamped.columns).difference(schema.names):
            raise ValueError(f"The table {name} has no columns {sorted(odd)}.")
        columns = (each if each in stamped else pl.lit(None).alias(each) for each in schema.names)
        table = stamped.with_columns(columns).select(schema.names).to_arrow().cast(schema)
        folder.write(f"runs/{stamps['run']}/{name}/{part}.parquet", table)


def read_runs(folder: Folder) -> list[Run]:
    """Every run, oldest first."""
    runs = []
    for name in filter(folder.exists, map(_record_of, folder.entries("runs"))):
        (row,) = folder.read(name).to_pylist()
        # A record may be from a release that had fewer columns, or more.
        counts = Counts(**{count: row[count] for count in vars(Counts()) if count in row})
        known = (each.name for each in fields(Run) if each.name != "counts")
        runs.append(Run(**{name: row[name] for name in known}, counts=counts))
    return sorted(runs, key=lambda run: run.started)


def _record_of(run_folder: str) -> str:
    return f"{run_folder}/runs/record.parquet"


def shown_runs(runs: Sequence[Run], named: Sequence[str]) -> list[Run]:
    """The named runs, or else the latest finished run of each sweep."""
    finished = {run.run: run for run in runs if run.status == "finished"}
    for name in named:
        if name not in finished:
            raise FarmError(f'No finished run is called "{name}". The view `runs` lists them all.')
    if named:
        return [finished[name] for name in dict.fromkeys(named)]
    return list({run.sweep: run for run in finished.values()}.values())
