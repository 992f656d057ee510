"""Finding a table's header, and the wanted columns in it."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from layerscope.defaults import Location
from layerscope.models.errors import InputError, excerpt

log = logging.getLogger(__name__)

LINES_ABOVE_HEADER = 50
Record = tuple[int, dict[str, Any]]  # a row's number, and its cells by column
Reading = tuple[int, str, list[str]]  # a line's number from 0, a separator, and the cells it gives


class MissingColumn(InputError):
    pass


def column_key(column: object) -> str:
    return " ".join(str(column).casefold().split())


def match_columns(
    place: str, header: Sequence[str], required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, str]:
    found = {}
    for wanted in (*required, *optional):
        matches = [c for c in header if c == wanted] or [
            c for c in header if column_key(c) == column_key(wanted)
        ]
        if len(matches) > 1:
            raise InputError(f"{place} has {len(matches)} columns named {wanted!r}.")
        if matches:
            found[wanted] = matches[0]
        elif wanted in required:
            listed = ", ".join(excerpt(str(column), 30) for column in header[:20])
            raise MissingColumn(f"{place} has no column {wanted!r}. Its columns are: {listed}.")
    return found


def _commonest_shape(readings: list[Reading]) -> tuple[str, int, int]:
    """The separator that cuts most lines into equally many cells, that many, and of how many."""
    shapes = Counter((sep, len(cells)) for _, sep, cells in readings if len(cells) > 1)
    shape = max(shapes, key=lambda s: (shapes[s], s[0] == "\t"), default=("\0", 1))
    return *shape, shapes[shape]


def _numbered_columns(
    path: Location, readings: list[Reading], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """With no header, the table starts at the first line that fills more than one cell."""
    separator, width, n_cut = _commonest_shape(readings)
    n_lines = len({number for number, _, cells in readings if any(map(str.strip, cells))})
    if set(required) == {"1"} and 2 * n_cut <= n_lines:
        return -1, "\0", ["1"]  # one column, in which some texts have a comma or the like
    header = [str(number) for number in range(1, width + 1)]
    match_columns(os.fspath(path), header, required)
    first = next((n for n, sep, cells in readings if sep == separator and any(cells[1:])), 0)
    above = [cells[0] for n, sep, cells in readings if n < first and sep == separator and cells]
    if titles := [title for title in above if title.strip()]:
        listed = ", ".join(map(excerpt, titles))
        log.warning("%s: left out as a title, since only one cell is filled: %s", path, listed)
    return first - 1, separator, header


def find_header(
    path: Location, readings: list[Reading], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The first line that names the required columns, and the separator that makes it do so."""
    if all(name.isdecimal() for name in required):
        return _numbered_columns(path, readings, required)

    usual = _commonest_shape(readings)[:2]

    def fitness(reading: Reading) -> tuple[int, bool, int, int]:
        number, separator, cells = reading
        names = set(map(column_key, cells)) - {""}
        missing = set(map(column_key, required)) - names
        # Where no line will do, the message should list a header's cells and not a title's.
        is_like_rows = len(names) > 1 and (separator, len(cells)) == usual
        return -len(missing), bool(missing) and is_like_rows, -number, len(cells)

    number, separator, header = max(readings, key=fitness)
    match_columns(os.fspath(path), header, required)
    # In a file of one column nothing separates, so its texts keep their commas.
    return number, separator if len(header) > 1 else "\0", header
