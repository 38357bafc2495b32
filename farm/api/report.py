"""Gathers the studies' chapters into the report of a store.

The chapter of an outside study is drawn when its run ends, and stored as data. A later report then
shows it without importing anything that the store names.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import polars as pl
import pyarrow as pa

from farm.api.sweep import Sweep
from farm.errors import FarmError, first_line
from farm.report.document import Drawn, Report
from farm.report.figure_files import figure_files
from farm.report.parts import Chapter
from farm.settings import StudySettings
from farm.store import Store
from farm.store.queries import query_frame
from farm.store.runs import chapters_of
from farm.store.schema import table_schemas
from farm.store.storage import Storage
from farm.studies import KINDS
from farm.util.folders import new_folder, page_path

_TABLES = """
    SELECT table_name FROM duckdb_columns()
    WHERE schema_name = 'stored' AND column_name IN ('run', 'study', 'model')
    GROUP BY ALL HAVING count(*) = 3"""


def write_report(store: Store, path: str | Path, *, figures: str | Path | None = None) -> Path:
    """Writes the report of the runs that `store` shows to an .html file, and returns its path.

    `figures` names a new or empty folder. It gets each figure's rows as `NAME.csv`, and its
    Vega-Lite specification as `NAME.vl.json`.
    """
    path = page_path(path)
    folder = None if figures is None else new_folder(figures)
    with _report_of(store) as report:
        chapters = _chapters(store, report)
        page = report.render(chapters)
        files = {folder / n: t for n, t in figure_files(chapters, report.frames)} if folder else {}
    for file, text in (files | {path: page}).items():
        Storage(file.parent).write_bytes(file.name, text.encode())
    return path


def render_report(store: Store) -> str:
    with _report_of(store) as report:
        return report.render(_chapters(store, report))


def _chapters(store: Store, report: Report) -> list[Drawn]:
    chapters = [report.draw(chapter) for chapter in built_in_chapters()]
    storage, stored = Storage(store.path), []
    runs = sorted({run for run, _, _ in report.cells})
    for run in (run for run in runs if storage.exists(chapters_of(run))):
        for chapter in map(json.loads, storage.read(chapters_of(run))["chapter"].to_pylist()):
            chapter["title"] += f" ({chapter['sweep']}, run {run})" * (len(runs) > 1)
            stored.append(chapter)
    # The ids of runs that start in the same second have no meaningful order.
    return report.completed([*chapters, *sorted(stored, key=lambda chapter: chapter["sweep"])])


def store_outside_chapters(store: Store, run: str, sweep: Sweep) -> None:
    """Draws and stores the chapters of a run's outside studies. `store` shows that run alone."""
    drawn: list[str] = []
    for kind in dict.fromkeys(map(type, sweep.studies)):
        if (chapter := _chapter_of(kind)) and chapter not in built_in_chapters():
            names = [study.name for study in sweep.studies if type(study) is kind]
            with _report_of(store) as report:
                cells = [cell for cell in report.cells if cell[1] in names]
                prefix = f"{run}-{len(drawn)}-"
                content = report.draw(chapter, cells, prefix) | {"sweep": sweep.name}
                drawn.append(json.dumps(content, default=str))
    if drawn:
        Storage(store.path).write(chapters_of(run), pa.table({"chapter": drawn}))


def built_in_chapters() -> list[Chapter]:
    return list(filter(None, map(_chapter_of, KINDS.values())))


def _chapter_of(kind: type[StudySettings]) -> Chapter | None:
    chapter = kind.report_chapter
    return resolve_name(chapter) if isinstance(chapter, str) else chapter


@contextmanager
def _report_of(store: Store) -> Iterator[Report]:
    try:
        with store.connect() as connection:
            tables = {name for (name,) in connection.sql(_TABLES).fetchall()}
            own = sorted(tables - table_schemas().keys())
            if not (report := Report(partial(query_frame, connection), own)).cells:
                raise FarmError(f"The store {store.path} has no finished run. Run a sweep first.")
            yield report
    except FarmError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        raise FarmError(
            f"The report cannot be drawn ({first_line(error)}). Query the results with `farm sql`."
        ) from error
