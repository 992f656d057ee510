"""Rows of a table that are not data: a header that comes again, and totals."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import NamedTuple

from layerscope.models.errors import InputError, excerpt

from .formats.header import column_key

log = logging.getLogger(__name__)

_SUMMARY = (
    r"(?:grand |sub-?)?(?:totals?|totale|totaal|sum|summe|gesamt|suma|итого|合计|总计|合計|average"
    r"|avg|mean|median|count|n|min|max|std|stdev|sd|variance|mittelwert|moyenne|平均)"
)
_OF_WHAT = (
    r"(?: (?:of|all|counted|(?:score|rating|star|value|count|row|review|label|item|answer)s?))*"
)
_SUMMARY_NAME = re.compile(
    rf"(?:overall )?(?:{_SUMMARY}|number of \w+){_OF_WHAT}[.:]?", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+]?\d[\d.,\s]{0,30}%?")
_FEWEST_ROWS, _FEWEST_WITHOUT_WORD, _VALUES_REMEMBERED = 3, 10, 10_000
_ROWS_READ_AHEAD = 50
_OUTSIZED = 3  # times the largest of the others


class RawRow(NamedTuple):
    place: str
    cells: Mapping[str, object]  # all of them, by the table's own names
    wanted: Mapping[str, str]  # the table's own name of each column that is read


def only_data(rows: Iterable[RawRow]) -> Iterator[RawRow]:
    """A row that only looks like a total is held back, and given up if its table ends there."""
    section, held = _Section(), list[RawRow]()
    for row, is_outsized in _marking_outsized_totals(iter(rows)):
        if _is_header(row):  # files were joined here
            log.info("%s, repeats the header and is left out", row.place)
            _report(held)
            section, held = _Section(), []
            continue
        is_named, is_sum = section.is_named_summary(row), section.is_sum(row)
        if is_outsized or (is_named and (is_sum or held or section.is_mean(row))):
            held.append(row)
            section.is_totalled |= is_sum or (is_outsized and not section.n_rows)
        elif is_sum and section.n_rows >= _FEWEST_WITHOUT_WORD:
            held.append(row)
        else:
            if section.is_totalled:  # a subtotal
                _report(held)
                section, held = _Section(), []
            for each in (*held, row):
                section.add(each)
                yield each
            held = []
    _report(held)


def _marking_outsized_totals(rows: Iterator[RawRow]) -> Iterator[tuple[RawRow, bool]]:
    """A total above its rows has none before it to be checked against, but it dwarfs the next."""
    largest, n_others = defaultdict[str, float](float), 0
    while some := list(islice(rows, _ROWS_READ_AHEAD)):
        named = [_is_named(row) for row in some]
        others = [row for row, is_named in zip(some, named, strict=True) if not is_named]
        n_others += len(others)
        for column, value in chain.from_iterable(map(_numbers, others)):
            largest[column] = max(largest[column], abs(value))
        for row, is_named in zip(some, named, strict=True):
            values = _numbers(row) if is_named and n_others >= _FEWEST_ROWS else ()
            yield row, any(abs(value) > _OUTSIZED * largest[name] > 0 for name, value in values)


def _is_named(row: RawRow) -> bool:
    """One cell such as `Total`, and numbers beside it."""
    filled = [cell.strip() for cell in map(_short_text, row.cells.values()) if cell.strip()]
    words = [cell for cell in filled if not _NUMBER.fullmatch(cell)]
    return len(words) == 1 < len(filled) and bool(_SUMMARY_NAME.fullmatch(words[0]))


def _report(totals: list[RawRow]) -> None:
    for row in totals:
        shown = ", ".join(str(cell) for cell in row.cells.values() if str(cell).strip())
        log.warning("%s, is left out as a total: %s", row.place, excerpt(shown))


def _is_header(row: RawRow) -> bool:
    def name_in(cell: object) -> str:
        is_short = isinstance(cell, str) and len(cell) < 200
        return column_key(str(cell).lstrip("\ufeff").strip('"')) if is_short else ""

    names = {column_key(column) for column in row.wanted.values()}
    written = {name_in(cell) for cell in row.cells.values()} - {""}
    if len(names & written) < min(2, len(names)) or any(map(str.isdecimal, names)):
        return False
    if len(row.cells) == 1:  # in a list of words, `text` is one of them
        return False
    if len(names) == 1 and not written <= set(map(column_key, row.cells)):
        return False
    if any(name_in(row.cells[own]) not in (column_key(own), "") for own in row.wanted.values()):
        raise InputError(
            f"{row.place}, is a second header, with its columns in another order. Give the parts "
            "the same columns before you join them."
        )
    return True


class _Section:
    """The numbers in the columns that are read, since the last header or total."""

    def __init__(self) -> None:
        self.n_rows, self.is_totalled = 0, False
        self._sums: dict[str, float] = {}
        self._largest: dict[str, float] = {}
        self._seen: set[tuple[str, float]] = set()

    def add(self, row: RawRow) -> None:
        self.n_rows += 1
        for column, value in _numbers(row):
            self._sums[column] = self._sums.get(column, 0) + value
            self._largest[column] = max(self._largest.get(column, 0), abs(value))
            if len(self._seen) < _VALUES_REMEMBERED:
                self._seen.add((column, value))

    def is_named_summary(self, row: RawRow) -> bool:
        return self.n_rows >= _FEWEST_ROWS and _is_named(row)

    def is_sum(self, row: RawRow) -> bool:
        return any(
            abs(value) > self._largest.get(column, math.inf)
            and math.isclose(value, self._sums[column], abs_tol=0.011)
            for column, value in _numbers(row)
        )

    def is_mean(self, row: RawRow) -> bool:
        """A review that reads "Average" has a rating that others have too."""
        return any(
            (column, value) not in self._seen
            and math.isclose(value, self._sums.get(column, math.inf) / self.n_rows, rel_tol=0.03)
            for column, value in _numbers(row)
        )


def _short_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell[:50]
    return "" if cell is None or str(cell) in ("nan", "<NA>") else str(cell)[:50]


def _numbers(row: RawRow) -> Iterator[tuple[str, float]]:
    for column in row.wanted.values():
        if _NUMBER.fullmatch(text := _short_text(row.cells[column]).strip()):
            try:
                yield column, float(text.replace(",", "."))
            except ValueError:  # it has marks for thousands
                continue
