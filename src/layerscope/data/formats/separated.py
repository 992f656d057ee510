"""CSV, TSV and their like."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any

from layerscope.data.sources import MAX_LINE_CHARACTERS, NOT_UTF8, file_type, open_text
from layerscope.defaults import Location
from layerscope.models.errors import InputError

from .header import LINES_ABOVE_HEADER, Record, find_header

_SEPARATORS = ",\t;|"
_HEADER_CHARACTERS = 1_000_000


def separated_records(path: Location, required: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    n_above, separator, header = _layout(path, required)

    def rows(quoted: bool) -> Iterator[tuple[int, list[str]]]:
        with open_text(path, newline="") as file:
            above = list(islice(file, n_above + 1))
            # A space after a separator is part of a cell, unless the header has one too.
            is_padded = any(f"{separator} " in line for line in above[-1:]) and header[0] != "1"
            quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
            number = n_above + 1
            try:
                reader = csv.reader(
                    file,
                    delimiter=separator,
                    quoting=quoting,
                    strict=True,
                    skipinitialspace=is_padded,
                )
                for number, cells in enumerate(reader, n_above + 2):
                    yield number, cells
            except csv.Error as error:
                problem = f"{path}, row {number + 1}, has a misplaced quotation mark ({error})."
                raise InputError(problem) from error

    # Spreadsheets quote the cells of a tab-separated file. Most other programs do not, and there
    # a quotation mark read as syntax would swallow the rows that follow it.
    quoted = True
    if separator == "\t" or (separator == "\0" and file_type(path) == ".tsv"):
        try:
            quoted = not any("\t" in c and "\n" in c for _, cells in rows(True) for c in cells)
        except InputError:
            quoted = False
    for number, cells in rows(quoted):
        if cells == ["```"]:  # the table was copied from Markdown
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}, has {len(cells)} cells under {len(header)} columns. "
                f"A text that contains {separator!r} needs quotation marks around it."
            )
        yield number, dict(zip(header, cells + [""] * len(header), strict=False))


def _layout(path: Location, required: Sequence[str]) -> tuple[int, str, list[str]]:
    with open_text(path, newline="") as file:
        lines = [line[:_HEADER_CHARACTERS] for line in islice(file, LINES_ABOVE_HEADER)]
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty.")
    if "\0" in lines[0]:
        raise InputError(f"{path} {NOT_UTF8}")
    readings = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for (number, line), separator in product(enumerate(lines), _SEPARATORS)
    ]
    return find_header(path, readings, required)
