"""Excel and OpenDocument workbooks."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from ....models.errors import InputError, excerpt
from ...results.workspace import Location
from ..cells import scalar_text
from ..sources import open_binary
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

    with open_binary(path) as file:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        sheets = {
            each.name: workbook.get_sheet_by_name(each.name).to_python(skip_empty_area=False)
            for each in workbook.sheets_metadata
            if each.visible == SheetVisibleEnum.Visible
        }
    return {name: [list(map(_text, row)) for row in rows] for name, rows in sheets.items() if rows}


def _text(cell: Any) -> str:
    """A workbook holds every number as a float, and shows a whole one without its point."""
    return scalar_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
