"""Excel and OpenDocument workbooks."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from layerscope.data.cells import scalar_text
from layerscope.data.sources import file_type, open_binary
from layerscope.defaults import Location
from layerscope.models.errors import InputError, excerpt

from .header import LINES_ABOVE_HEADER, MissingColumn, Record, find_header

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def workbook_records(path: Location, required: Sequence[str]) -> Iterator[Record]:
    """The rows of the one sheet that has the required columns."""
    fitting, missing = {}, []
    for name, rows in _sheets(path).items():
        readings = [(number, "", cells) for number, cells in enumerate(rows[:LINES_ABOVE_HEADER])]
        try:
            n_above, _, header = find_header(path, readings, required)
            fitting[name] = rows, n_above, header
        except MissingColumn as error:
            missing.append(error)
    if not fitting:
        raise missing[0] if missing else InputError(f"{path} is empty.")
    if len(fitting) > 1:
        raise InputError(
            f"{path} has these columns on several sheets: {', '.join(map(excerpt, fitting))}. Save "
            "the one that you mean as a file of its own."
        )
    ((rows, n_above, header),) = fitting.values()
    for number, cells in enumerate(rows[n_above + 1 :], n_above + 2):
        yield number, dict(zip(header, cells, strict=False))


def _sheets(path: Location) -> dict[str, list[list[str]]]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    tells_merges = file_type(path) != ".ods"
    with open_binary(path) as file:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        for each in workbook.sheets_metadata:
            if each.visible != SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(each.name, load_merged_cells=tells_merges)
            rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
            # A label that is merged down over several rows belongs to each of them.
            for (top, left), (bottom, _) in (tells_merges and sheet.merged_cell_ranges) or ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            sheets[each.name] = rows
    return {name: rows for name, rows in sheets.items() if rows}


def _text(cell: Any) -> str:
    """A workbook holds every number as a float, and shows a whole one without its point."""
    return scalar_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
