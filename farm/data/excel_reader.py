"""Excel and OpenDocument workbooks, read as the text of their cells."""

from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from farm.data.table import HEADER_WITHIN_ROWS, Needs, Table, folded, no_header, unmet
from farm.errors import FarmError, first_line


def read_workbook(path: Path, source: str, needs: Needs, remedy: str, sheet: str | None) -> Table:
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
            grids = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                )
                for name in book.sheet_names
                if sheet is None or folded(name) == folded(sheet)
            }
    except (CalamineError, OSError) as error:
        raise FarmError(f"{source} does not read as a workbook ({first_line(error)}).") from error
    if not grids:
        raise FarmError(f'{source} has no sheet "{sheet}"; it has {", ".join(book.sheet_names)}.')
    texts = {name: [list(map(_text, row)) for row in grid] for name, grid in grids.items()}
    starts = {
        name: start
        for name, grid in texts.items()
        for start in reversed(range(min(len(grid), HEADER_WITHIN_ROWS)))
        if not unmet(grid[start], needs)
    }
    if not starts:
        tops = [row for grid in texts.values() for row in grid[:HEADER_WITHIN_ROWS]]
        raise no_header(source, tops, needs, remedy)
    if len(starts) > 1:
        raise FarmError(f"{source} has data in {', '.join(starts)}. Choose one with --sheet.")
    ((name, start),) = starts.items()
    rows = [(f"{source}, row {n}", row) for n, row in enumerate(texts[name], start=1)]
    return Table.under(source, rows[start][1], rows[start + 1 :])


def _text(cell: object) -> str:
    # A workbook has no integers.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
