"""Tables: a label for each row's text, or for one or two spans of it."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice

from layerscope.data.formats.header import MissingColumn
from layerscope.data.spacing import occurrences
from layerscope.data.tables import Row, Table, is_path, read_rows, source_name
from layerscope.models.errors import InputError, excerpt

from .columns import tagged_text
from .passages import Label, Passage, Span

log = logging.getLogger(__name__)

_ROWS_LOOKED_AT = 1000
# Nothing, or what a spreadsheet writes for a formula that failed.
_MISSING = {"", "#N/A", "#NAME?", "#DIV/0!", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}


def read_table(
    source: Table,
    text: str | None = None,
    label: str | None = None,
    spans: Sequence[str] = (),
    group: str | None = None,
) -> Iterator[Passage]:
    """A span is the column of its words, or two columns of offsets, as in `start,end`.

    A list of words beside a list of tags gives a label for each word.
    """
    if len(spans) > 2:
        raise InputError("A label belongs to one span or to two, not more.")
    offsets = [[name.strip() for name in span.split(",")] for span in spans]
    others = [name for names in offsets for name in names] + ([group] if group else [])
    if not (text or label or others):
        text, label = _default_columns(source)
    elif label and label.isdecimal() and is_path(source):
        _refuse_header(source, label)
    text, label = text or "text", label or "label"
    n_skipped, first_skipped = 0, ""
    for row in read_rows(source, [text, label, *others], parallel=() if spans else (text, label)):
        if row.lists is not None:
            words, tags = row.lists[text], row.lists[label]
            if len(words) != len(tags):
                raise InputError(
                    f"In {row.place}, {text!r} lists {len(words)} words and {label!r} lists "
                    f"{len(tags)} tags."
                )
            sentence, labels = tagged_text(words, tags)
            yield Passage(sentence, row.place, labels, row.cells[group].strip() if group else None)
            continue
        if any(row.cells[column].strip() in _MISSING for column in (text, label)):
            n_skipped, first_skipped = n_skipped + 1, first_skipped or row.place
            continue
        for column in others:
            if not row.cells[column].strip():
                raise InputError(f"{row.place}, has an empty {column!r}.")
        content = row.cells[text] if spans else row.cells[text].strip()
        found = tuple(_span(row, content, names) for names in offsets)
        labels = [Label(found, unicodedata.normalize("NFC", row.cells[label].strip()))]
        yield Passage(content, row.place, labels, row.cells[group].strip() if group else None)
    if n_skipped:
        log.warning(
            "Rows left out for an empty text or label: %d (first: %s)", n_skipped, first_skipped
        )


def _default_columns(source: Table) -> tuple[str, str]:
    """Two columns have no header if the first row's label comes again, as a name would not."""
    try:
        next(read_rows(source, ["text", "label"], parallel=["text", "label"]), None)
    except MissingColumn as missing:
        try:
            rows = [row.cells for row in islice(read_rows(source, "12", "3"), _ROWS_LOOKED_AT)]
        except InputError:
            raise missing from None
        label, text = sorted("12", key=lambda column: len({row[column] for row in rows}))
        labels = [row[label].strip() for row in rows]
        if any(row["3"] for row in rows) or labels.count(labels[0]) < 2:
            raise InputError(
                f"{missing} Name them with `--text` and `--label`, by number if it has no header."
            ) from None
        log.info(
            "%s has no header. Column %s is read as text, and %s as labels.",
            source_name(source),
            text,
            label,
        )
        return text, label
    return "text", "label"


def _refuse_header(source: Table, label: str) -> None:
    rows = list(islice(read_rows(source, [label]), _ROWS_LOOKED_AT))
    first, *others = [row.cells[label].strip() for row in rows] or [""]
    if first not in others and any(map(str.isalpha, first)) and len({*others}) < len(others) / 4:
        raise InputError(
            f"{rows[0].place}, looks like a header, since no other row has the label "
            f"{excerpt(first)}. Give columns by name where a file has a header."
        )


def _span(row: Row, text: str, columns: list[str]) -> Span:
    cells = [row.cells[column].strip() for column in columns]
    if len(cells) == 1:
        if len(found := occurrences(cells[0], text)) != 1:
            raise InputError(
                f"In {row.place}, {excerpt(cells[0])} stands {len(found)} times in the text. Give "
                "columns of offsets, as in `--span start,end`."
            )
        return found[0]
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    if len(numbers) != 2 or not numbers[0] < numbers[1] <= len(text):
        raise InputError(
            f"In {row.place}, {excerpt(','.join(cells))} is no span of its {len(text)} characters. "
            "Offsets count from 0, and the end is left out."
        )
    start, end = numbers
    return start, start + len(text[start:end].rstrip())
