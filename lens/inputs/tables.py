"""The one reader of tables, for tasks, corpora and probe data. Every cell is read as text."""

import csv
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import pandas as pd
import pyarrow
import pyarrow.parquet

from ...models.errors import InputError, excerpt
from ..results.workspace import Location
from .sources import MAX_LINE_CHARACTERS, NOT_UTF8, file_type, open_binary, open_text

log = logging.getLogger(__name__)

Table = Location | pd.DataFrame
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_JSON_CHARACTERS = 500_000_000
_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER, _HEADER_CHARACTERS = 50, 1_000_000
_Record = tuple[int, dict[str, Any]]


class MissingColumn(InputError):
    pass


class Row(NamedTuple):
    place: str  # for messages: the file and the row
    cells: dict[str, str]  # by the names that were asked for


def source_name(source: Table) -> str:
    if isinstance(source, pd.DataFrame):
        return str(source.attrs.get("name", "DataFrame"))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A table is a path or a DataFrame, not a {type(source).__name__}.")
    return os.fspath(source)


def read_rows(
    source: Table, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Row]:
    """Stream the rows that are not empty. Column names match in any letter case and spacing.

    A file without a header has the columns 1, 2, and so on.
    """
    name = source_name(source)
    columns: dict[tuple[str, ...], dict[str, str]] = {}
    for number, record in _records(source, required):
        if not any(_text(value).strip() for value in record.values()):
            continue
        place, header = f"{name}, row {number}", tuple(record)
        if header not in columns:
            columns[header] = _match(place if columns else name, header, required, optional)
        found = columns[header]
        yield Row(place, dict.fromkeys(optional, "") | {c: _text(record[found[c]]) for c in found})


def _key(column: object) -> str:
    return " ".join(str(column).casefold().split())


def _match(
    place: str, header: Sequence[str], required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, str]:
    found = {}
    for wanted in (*required, *optional):
        matches = [c for c in header if c == wanted] or [
            c for c in header if _key(c) == _key(wanted)
        ]
        if len(matches) > 1:
            raise InputError(f"{place} has {len(matches)} columns named {wanted!r}.")
        if matches:
            found[wanted] = matches[0]
        elif wanted in required:
            listed = ", ".join(excerpt(str(column), 30) for column in header[:20])
            raise MissingColumn(f"{place} has no column {wanted!r}. Its columns are: {listed}.")
    return found


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if pd.api.types.is_scalar(value) and pd.isna(value) else str(value)


def _records(source: Table, required: Sequence[str]) -> Iterator[_Record]:
    if isinstance(source, pd.DataFrame):
        header = [str(column) for column in source.columns]
        _match("The DataFrame", header, required)
        for number, cells in enumerate(source.itertuples(index=False), 1):
            yield number, dict(zip(header, cells, strict=True))
    elif file_type(source) == ".parquet":
        with open_binary(source) as file:
            parts = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
            yield from enumerate((record for part in parts for record in part.to_pylist()), 1)
    elif file_type(source) in (".json", ".jsonl", ".ndjson"):
        yield from _json_records(source)
    elif file_type(source) in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook. Export the sheet as CSV, in UTF-8.")
    else:
        yield from _separated_records(source, required)


def _json_records(path: Location) -> Iterator[_Record]:
    with open_text(path) as file:
        is_list = file.read(1024).lstrip().startswith("[")
        file.seek(0)
        whole = file.read(MAX_JSON_CHARACTERS + 1) if is_list else ""
        if len(whole) > MAX_JSON_CHARACTERS:
            raise InputError(
                f"{path} is one list of over {MAX_JSON_CHARACTERS:,} characters. Save it as JSON "
                "Lines, which are read one at a time."
            )
        for line_number, text in enumerate([whole] if is_list else file, 1):
            try:
                parsed = json.loads(text.strip() or "{}", parse_float=str, parse_int=str)
            except json.JSONDecodeError as error:
                line = line_number + error.lineno - 1
                raise InputError(f"{path}, line {line}, is not valid JSON: {error.msg}.") from error
            for number, record in enumerate(parsed if is_list else [parsed], line_number):
                if isinstance(record, list):
                    record = {str(n): cell for n, cell in enumerate(record, 1)}
                if not isinstance(record, dict):
                    raise InputError(f"{path}, row {number}, should be a JSON object of columns.")
                yield number, record


def _separated_records(path: Location, required: Sequence[str]) -> Iterator[_Record]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    n_above, separator, header = _find_header(path, required)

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
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}, has {len(cells)} cells under {len(header)} columns. "
                f"A text that contains {separator!r} needs quotation marks around it."
            )
        yield number, dict(zip(header, cells + [""] * len(header), strict=False))


def _commonest_shape(readings: list[tuple[int, str, list[str]]]) -> tuple[str, int, int]:
    """The separator that cuts most lines into equally many cells, that many, and of how many."""
    shapes = Counter((sep, len(cells)) for _, sep, cells in readings if len(cells) > 1)
    shape = max(shapes, key=lambda s: (shapes[s], s[0] == "\t"), default=("\0", 1))
    return *shape, shapes[shape]


def _numbered_columns(
    path: Location, readings: list[tuple[int, str, list[str]]], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """With no header, the table starts at the first line that fills more than one cell."""
    separator, width, n_cut = _commonest_shape(readings)
    n_lines = len({number for number, _, cells in readings if any(map(str.strip, cells))})
    if set(required) == {"1"} and 2 * n_cut <= n_lines:
        return -1, "\0", ["1"]  # one column, in which some texts have a comma or the like
    header = [str(number) for number in range(1, width + 1)]
    _match(os.fspath(path), header, required)
    first = next((n for n, sep, cells in readings if sep == separator and any(cells[1:])), 0)
    above = [cells[0] for n, sep, cells in readings if n < first and sep == separator and cells]
    if titles := [title for title in above if title.strip()]:
        listed = ", ".join(map(excerpt, titles))
        log.warning("%s: left out as a title, since only one cell is filled: %s", path, listed)
    return first - 1, separator, header


def _find_header(path: Location, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the required columns, and the separator that makes it do so."""
    with open_text(path, newline="") as file:
        lines = [line[:_HEADER_CHARACTERS] for line in islice(file, _LINES_ABOVE_HEADER)]
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty.")
    if "\0" in lines[0]:
        raise InputError(f"{path} {NOT_UTF8}")
    readings = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for (number, line), separator in product(enumerate(lines), _SEPARATORS)
    ]

    if all(name.isdecimal() for name in required):
        return _numbered_columns(path, readings, required)

    usual = _commonest_shape(readings)[:2]

    def fitness(reading: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        number, separator, cells = reading
        names = set(map(_key, cells)) - {""}
        missing = set(map(_key, required)) - names
        # Where no line will do, the message should list a header's cells and not a title's.
        is_like_rows = len(names) > 1 and (separator, len(cells)) == usual
        return -len(missing), bool(missing) and is_like_rows, -number, len(cells)

    number, separator, header = max(readings, key=fitness)
    _match(os.fspath(path), header, required)
    # In a file of one column nothing separates, so its texts keep their commas.
    return number, separator if len(header) > 1 else "\0", header
