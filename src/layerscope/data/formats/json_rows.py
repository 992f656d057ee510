"""JSON Lines, and JSON files that hold a table in one of the usual ways."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from layerscope.data.cells import Number
from layerscope.data.sources import file_type, open_text
from layerscope.defaults import Location
from layerscope.models.errors import InputError, excerpt

from .header import Record, column_key

SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_JSON_CHARACTERS = 500_000_000


def json_records(path: Location, required: Sequence[str]) -> Iterator[Record]:
    for number, row in _rows(path, required):
        if isinstance(row, list):
            row = {str(n): cell for n, cell in enumerate(row, 1)}
        elif isinstance(row, str) and not isinstance(row, Number) and len(required) == 1:
            row = {required[0]: row}
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}, should be a JSON object of columns.")
        yield number, row


def _rows(path: Location, required: Sequence[str]) -> Iterator[tuple[int, Any]]:
    is_by_line = _has_a_value_on_each_line(path)
    with open_text(path) as file:
        if is_by_line:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            yield from ((number, _parsed(path, line, number)) for number, line in lines)
            return
        whole = file.read(MAX_JSON_CHARACTERS + 1)
    if len(whole) > MAX_JSON_CHARACTERS:
        raise InputError(
            f"{path} is one value of over {MAX_JSON_CHARACTERS:,} characters. Save it as JSON "
            "Lines, which are read one at a time."
        )
    yield from enumerate(_unwrapped(path, _parsed(path, whole.rstrip() or "[]", 1), required), 1)


def _has_a_value_on_each_line(path: Location) -> bool:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_JSON_CHARACTERS + 1), "")
        first_two = list(islice(filter(str.strip, lines), 2))
    try:
        return len(first_two) == 2 and json.loads(first_two[0]) is not None
    except ValueError:
        return False


def _parsed(path: Location, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip(), parse_float=Number, parse_int=Number)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}, is not valid JSON: {error.msg}.") from error


def _unwrapped(path: Location, value: Any, required: Sequence[str]) -> list[Any]:
    """The rows in a file's only value."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    cells = list(value.values())
    if set(map(column_key, required)) <= set(map(column_key, value)):
        if file_type(path) == ".json" and all(isinstance(each, dict) for each in cells):
            return [{name: value[name].get(key) for name in value} for key in cells[0]]  # pandas
        is_by_column = all(isinstance(each, list) and len(each) == len(cells[0]) for each in cells)
        if file_type(path) == ".json" and is_by_column:
            return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
        return [value]
    tables = {
        key: each
        for key, each in value.items()
        if isinstance(each, list) and each and isinstance(each[0], dict | list) and key != "columns"
    }
    if len(tables) > 1:
        raise InputError(
            f"{path} holds several tables: {', '.join(map(excerpt, tables))}. Save the one that "
            "you mean as a file of its own."
        )
    if not tables:
        return cells if all(isinstance(each, dict) for each in cells) else [value]
    (rows,) = tables.values()
    if isinstance(value.get("columns"), list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in rows]
    return rows
