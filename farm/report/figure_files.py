"""A report's figures as files: for each, its rows as CSV and its Vega-Lite specification."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count

import polars as pl
import polars.selectors as cs

from farm.report.document import Drawn


def figure_files(
    chapters: Iterable[Drawn], frames: Mapping[str, pl.DataFrame]
) -> Iterator[tuple[str, str]]:
    """Gives each file's name and text. A figure that is not in `frames` gives the rows it draws."""
    taken: set[str] = set()
    for figure, spec in chain.from_iterable(chapter["figures"] for chapter in chapters):
        # A stored chapter names its own figures, and a name must not lead out of the folder.
        stem = re.sub(r"[^\w-]+", "-", figure["name"].lower())[:100]
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        taken.add(name := next(name for name in names if name not in taken))
        if (frame := frames.get(figure["name"])) is None:
            rows = [row for section in spec["vconcat"] for row in section["data"]["values"]]
            frame = pl.DataFrame(rows, infer_schema_length=None)
        yield f"{name}.csv", _csv(frame)
        described = spec | {"description": f"{figure['title']}. {figure['caption']}"}
        yield f"{name}.vl.json", json.dumps(described, ensure_ascii=False, default=str) + "\n"


def _csv(frame: pl.DataFrame) -> str:
    nested = frame.select(cs.nested()).to_dict(as_series=False)
    texts = (
        pl.Series(name, [json.dumps(cell, default=str) for cell in cells])
        for name, cells in nested.items()
    )
    return frame.with_columns(texts).write_csv()
