"""Reads Excel and OpenDocument workbooks as the text of their cells."""

from functools import partial
from io import BytesIO

from python_calamine import CalamineError, CalamineWorkbook

from farm.data.input_file import InputFile
from farm.data.table import TOP_ROWS, Columns, Table, fold_case, missing_columns, no_header_error
from farm.data.text_file import refuse_unparsable
from farm.errors import FarmError, first_line


def read_workbook(
    path: InputFile, source: str, required: Columns, remedy: str, sheet: str | None, lenient: bool
) -> Table:
    refuse_unparsable(path.stamp()[0], source)
    try:
        with path.open() as file:
            book = CalamineWorkbook.from_filelike(BytesIO(file.read()))
            load = partial(book.get_sheet_by_name, load_merged_cells=False)
            grids = {
                name: load(name).to_python(skip_empty_area=False)
                for name in book.sheet_names
                if sheet is None or fold_case(name) == fold_case(sheet)
            }
    except (CalamineError, OSError) as error:
        raise FarmError(f"{source} does not read as a workbook ({first_line(error)}).") from error
    if not grids:
        raise FarmError(f'{source} has no sheet "{sheet}"; it has {", ".join(book.sheet_names)}.')
    texts = {name: [list(map(_text, row)) for row in grid] for name, grid in grids.items()}
    starts = {
        name: start
        for name, grid in texts.items()
        for start in reversed(range(min(len(grid), TOP_ROWS)))
        if not missing_columns(grid[start], required)
    }
    if not starts:
        tops = [row for grid in texts.values() for row in grid[:TOP_ROWS]]
        raise no_header_error(source, tops, required, remedy)
    if len(starts) > 1:
        raise FarmError(f"{source} has data in {', '.join(starts)}. Choose one with --sheet.")
    ((name, start),) = starts.items()
    rows = [(f"{source}, row {n}", row, None) for n, row in enumerate(texts[name], start=1)]
    return Table.from_rows(source, rows[start][1], lambda: rows[start + 1 :], lenient)


def _text(cell: object) -> str:
    # A workbook has no integers.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
