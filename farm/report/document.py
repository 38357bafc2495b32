"""Runs a report's queries and fills in its page."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from textwrap import dedent
from typing import Any

import jinja2
import polars as pl
import vl_convert

from farm.errors import FarmError, first_line
from farm.report import classify, quirky, truth_judgment
from farm.report.charts import lay_out
from farm.report.labels import Labels
from farm.report.parts import CELL, Chapter, Query, Table
from farm.store import Store
from farm.store.queries import query_frame
from farm.store.storage import Storage

CHAPTERS = (truth_judgment.CHAPTER, quirky.CHAPTER, classify.CHAPTER)

_SOURCES = """
    SELECT sweep, run, study, model, samples, notes, commit, dtype, layers
    FROM (SELECT run, study, model FROM probes UNION SELECT run, study, model FROM stored.reads)
    JOIN studies USING (run, study) JOIN models USING (sweep, run, model)
    ORDER BY study, model, run"""


def write_report(store: Store, path: str | Path) -> Path:
    """Writes the report of the runs that `store` shows, replacing any file at `path`."""
    path = Path(path).expanduser().resolve()
    if path.suffix.lower() not in (".html", ".htm"):
        raise FarmError(f"{path} is not named as a web page. Give a name that ends in .html.")
    Storage(path.parent).write_bytes(path.name, render_report(store).encode())
    return path


def render_report(store: Store) -> str:
    try:
        return _render(store)
    except FarmError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        raise FarmError(
            f"The report cannot be drawn ({first_line(error)}). Query the results with `farm sql`."
        ) from error


def _render(store: Store) -> str:
    with store.connect() as connection:

        def query(sql: str) -> pl.DataFrame:
            return query_frame(connection, sql)

        sources = query(_SOURCES).to_dicts()
        if not sources:
            raise FarmError(f"The store {store.path} has no finished run. Run a sweep first.")
        labels = Labels({(s["run"], s["study"], s["model"]): s["sweep"] for s in sources})
        chapters = [_fill(chapter, query, labels) for chapter in CHAPTERS]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("farm.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"sql": lambda text: dedent(text).strip(), "shown": _shown}
    return environment.get_template("report.html").render(
        sweeps=sorted({source["sweep"] for source in sources}),
        sources=sources,
        chapters=[chapter for chapter in chapters if chapter["findings"]],
        vega=_vega(),
    )


@cache
def _vega() -> str:
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")


def _fill(chapter: Chapter, query: Query, labels: Labels) -> dict[str, Any]:
    frames = [(figure, query(figure.sql)) for figure in chapter.figures]
    return {
        "title": chapter.title,
        "introduction": chapter.introduction,
        "findings": [
            (labels.title(cell), found) for cell, found in chapter.findings(query).items()
        ],
        "tables": [(table, list(_blocks(table, query, labels))) for table in chapter.tables],
        "figures": [
            (figure, lay_out(figure, labels.apply(frame)))
            for figure, frame in frames
            if not frame.is_empty()
        ],
    }


def _blocks(table: Table, query: Query, labels: Labels) -> Iterator[tuple[str, list[Any]]]:
    for cell, rows in query(table.sql).group_by(CELL, maintain_order=True):
        yield labels.title(cell), rows.to_dicts()


def _shown(value: object) -> object:
    return "–" if value is None else f"{value:.2f}" if isinstance(value, float) else value
