"""Runs the queries of a report's chapters, and fills in its page."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from textwrap import dedent
from typing import Any

import polars as pl

from farm.report.charts import lay_out
from farm.report.default import default_chapter
from farm.report.labels import Labels
from farm.report.parts import CELL, POOLED, Cell, Chapter, Figure, Query, Table
from farm.report.templates import render

Drawn = dict[str, Any]
"""A chapter with its queries run, as plain data. Its `cells` are those that it reports on."""

_SOURCES = """
    SELECT sweep, run, study, model, samples, notes, commit, dtype, layers
    FROM ({cells})
    JOIN studies USING (run, study) JOIN models USING (sweep, run, model)
    ORDER BY study, model, run"""


class Report:
    def __init__(self, query: Query, own_tables: Iterable[str]) -> None:
        """`own_tables` are those of outside studies, which may have no probe and no vector."""
        # A model that only reads a study's test rows has its results under the probes' model.
        tables = ("probes", "reads ANTI JOIN stored.probes USING (run, study)", *own_tables)
        cells = " UNION ".join(f"SELECT run, study, model FROM stored.{name}" for name in tables)
        self._query, sources = query, query(_SOURCES.format(cells=cells))
        self._sources = sources.to_dicts()
        self.cells: list[Cell] = sources.select(CELL).rows()
        self.frames: dict[str, pl.DataFrame] = {}
        """The unrounded rows of the figures that have been drawn, by their names."""
        self._labels = Labels(dict(zip(self.cells, sources["sweep"], strict=True)))

    def draw(self, chapter: Chapter, cells: Collection[Cell] = (), prefix: str = "") -> Drawn:
        """Runs a chapter's queries. It reports on `cells`, and on those that it has findings for.

        `prefix` keeps the ids of its tables and figures apart from those of other chapters.
        """
        findings = chapter.findings(self._query)
        drawn: Drawn = {"title": chapter.title, "introduction": chapter.introduction}
        drawn |= {"cells": [*cells, *findings], "tables": [], "figures": []}
        drawn["findings"] = [(self._labels.title(c), [*map(asdict, findings[c])]) for c in findings]
        drawn["collapses"] = POOLED in findings and len(findings) > 5
        parts: list[Table | Figure] = [*chapter.tables, *chapter.figures]
        for part in parts if drawn["cells"] else ():
            text = {"name": prefix + part.name, "title": part.title, "caption": part.caption}
            text["sql"] = dedent(part.sql).strip()
            if isinstance(part, Table):
                if blocks := [*self._blocks(part)]:
                    drawn["tables"].append(({**text, "headings": part.headings}, blocks))
            elif not (frame := self._query(part.sql)).is_empty():
                self.frames[text["name"]] = frame
                drawn["figures"].append((text, lay_out(part, self._labels.apply(frame))))
        return drawn

    def completed(self, chapters: Iterable[Drawn]) -> list[Drawn]:
        """Drops empty chapters. Studies that no chapter reports on get the default one."""
        chapters = [chapter for chapter in chapters if chapter["cells"]]
        reported = {tuple(cell) for chapter in chapters for cell in chapter["cells"]}
        if others := [cell for cell in self.cells if cell not in reported]:
            chapters.append(self.draw(default_chapter(others), others))
        return chapters

    def render(self, chapters: Iterable[Drawn]) -> str:
        """Makes the page."""
        sweeps = sorted({source["sweep"] for source in self._sources})
        values = {"sweeps": sweeps, "sources": self._sources, "chapters": self.completed(chapters)}
        return render("report.html", vega=_vega(), **values)

    def _blocks(self, table: Table) -> Iterator[tuple[str, Sequence[Any]]]:
        for cell, rows in self._query(table.sql).group_by(CELL, maintain_order=True):
            yield self._labels.title(cell), rows.to_dicts()


@cache
def _vega() -> str:
    return (Path(__file__).parent / "page" / "vega.js").read_bytes().decode()
