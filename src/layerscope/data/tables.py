"""The one reader of tables, for tasks, corpora and probe data. Every cell is read as text."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TypeGuard

import pandas as pd

from layerscope.defaults import Location

from .cells import cell_text, is_structured, plain_value, scalar_text, written_value
from .formats import arrow, json_rows, workbooks
from .formats.header import Record, match_columns
from .formats.in_memory import is_texts, memory_records
from .formats.separated import separated_records
from .non_data import RawRow, only_data
from .sources import file_type

Table = Location | pd.DataFrame | Iterable[Any]
TABLE_SUFFIXES = (".csv", ".tsv", *json_rows.SUFFIXES, *arrow.SUFFIXES, *workbooks.SUFFIXES)
_ROWS_THAT_TELL = 20


class Row(NamedTuple):
    place: str  # for messages: the file and the row
    cells: dict[str, str]  # by the names that were asked for
    lists: dict[str, list[str]] | None = None


def is_path(source: object) -> TypeGuard[Location]:
    return isinstance(source, str | os.PathLike)


def is_table_file(path: Location) -> bool:
    return file_type(path) in TABLE_SUFFIXES or arrow.is_saved_dataset(path)


def source_name(source: object) -> str:
    if isinstance(source, pd.DataFrame):
        return str(source.attrs.get("name", "DataFrame"))
    return os.fspath(source) if is_path(source) else f"<{type(source).__name__}>"


def read_rows(
    source: Table,
    required: Sequence[str],
    optional: Sequence[str] = (),
    parallel: Sequence[str] = (),
    as_written: Collection[str] = (),
) -> Iterator[Row]:
    """Stream the rows that hold data. Column names match in any letter case and spacing.

    A file without a header has the columns 1, 2, and so on. Where the `parallel` columns all hold
    lists, as words and their tags do, they come as `lists`. A text in a column `as_written` is
    never taken for a printed list.
    """
    rows = only_data(_raw_rows(source, required, optional))
    first_rows = list(islice(rows, _ROWS_THAT_TELL))
    printed = _may_hold_printed_lists(source, first_rows, required[0]) - {*as_written}
    for place, record, wanted in chain(first_rows, rows):
        values = {name: plain_value(record[own]) for name, own in wanted.items()}
        values |= {name: written_value(values[name]) for name in printed & values.keys()}
        lists = None
        if parallel and all(isinstance(values[name], list) for name in parallel):
            lists = {name: [cell_text(v, place, name) for v in values[name]] for name in parallel}
            values |= dict.fromkeys(parallel, "")
        cells = {name: cell_text(value, place, name) for name, value in values.items()}
        yield Row(place, dict.fromkeys(optional, "") | cells, lists)


def _may_hold_printed_lists(source: Table, rows: list[RawRow], running_text: str) -> set[str]:
    """CSV has no lists, so pandas prints them. Running text counts only if most of it looks so."""
    has_types = is_path(source) and file_type(source) in json_rows.SUFFIXES + arrow.SUFFIXES
    if has_types or is_texts(source):
        return set()
    texts = [row.cells[row.wanted[running_text]] for row in rows]
    if not is_path(source):  # here `[0, 1]` could have been a list, so it is meant as text
        texts = [text if str(text).startswith(("['", '["', "[{")) else "" for text in texts]
    is_printed = sum(is_structured(written_value(text)) for text in texts) > len(texts) / 2
    return {name for row in rows for name in row.wanted if is_printed or name != running_text}


def _raw_rows(source: Table, required: Sequence[str], optional: Sequence[str]) -> Iterator[RawRow]:
    name = source_name(source)
    columns: dict[tuple[str, ...], dict[str, str]] = {}
    for number, record in _records(source, required):
        if all(map(_is_empty, record.values())):
            continue
        place, header = f"{name}, row {number}", tuple(record)
        if header not in columns:
            columns[header] = match_columns(place if columns else name, header, required, optional)
        yield RawRow(place, record, columns[header])


def _is_empty(cell: Any) -> bool:
    return pd.api.types.is_scalar(cell) and not scalar_text(cell).strip()


def _records(source: Table, required: Sequence[str]) -> Iterator[Record]:
    if not is_path(source):
        return memory_records(source, required)
    suffix = file_type(source)
    if suffix in arrow.SUFFIXES or arrow.is_saved_dataset(source) or arrow.has_splits(source):
        return arrow.arrow_records(source)
    if suffix in json_rows.SUFFIXES:
        return json_rows.json_records(source, required)
    if suffix in workbooks.SUFFIXES:
        return workbooks.workbook_records(source, required)
    return separated_records(source, required)
