"""CoNLL files: a word and its tags on each line, and a blank line after a sentence."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from layerscope.defaults import Location
from layerscope.models.errors import InputError, excerpt
from layerscope.models.tokenizer import MAX_CHARACTERS

from .sources import file_type, open_text
from .spacing import spaced

log = logging.getLogger(__name__)

SUFFIXES = (".conllu", ".conll", ".iob", ".iob2", ".bio", ".conllx")
IOB_TAG = re.compile(r"O|[BIESLU]-.+")

_MAY_HIDE_ONE = (".tsv", ".txt", ".csv", ".tab", ".train", ".dev", ".test", "")
_LINES_LOOKED_AT, _LONGEST_LINE_LOOKED_AT, _SENTENCES_LOOKED_AT = 2000, 2000, 100
_LONGEST_SENTENCES = 150  # in words, on average
# `#` is also a word, so a comment must look like one.
_COMMENT = re.compile(r"#\s*(newdoc|newpar|[\w .-]+?(?=\s*=))[\w ]*?\s*(?:=\s*(.*))?$")
_CLITIC = re.compile(r"n['’]t|['’](s|m|d|re|ve|ll)", re.IGNORECASE)
_QUOTED = re.compile(r'"(?:[^"]|"")+"')
_WORD_ID = re.compile(r"\d+(?:[-.]\d+)?")
_WORD_HEADINGS = ("word", "words", "token", "tokens", "form", "text")
_TAG_HEADING = re.compile(r"(?:\w+_)?(?:tags?|labels?|[ux]?pos|ner|entity|chunk|class)", re.I)


@dataclass
class Sentence:
    line: int
    comments: dict[str, str] = field(default_factory=dict)
    rows: list[list[str]] = field(default_factory=list)
    header: Sequence[str] = ()  # the file's, in lower case, if it has one


class _Layout(NamedTuple):
    separator: str | None
    width: int


def conll_kind(path: Location) -> str | None:
    """`conllu` for a treebank's ten columns, `conll` for other columns, and None for other files.

    Such files come under many names, and a table of lone words would lose their sentences.
    """
    suffix = file_type(path)
    if suffix == ".conllu":
        return "conllu"
    if suffix not in (*SUFFIXES, *_MAY_HIDE_ONE) or Path(path).expanduser().is_dir():
        return None
    lines = _first_lines(path)
    layout = _layout(lines)
    sentences = [each.rows for each in _parsed(lines, layout) if each.rows]
    rows = [row for sentence in sentences for row in sentence]
    if rows and all(len(row) == 10 and _is_treebank_row(row) for row in rows):
        return "conllu"
    if suffix in SUFFIXES:
        return "conll"
    is_spaced_like_prose = layout.separator is None and not _has_tags_by_spelling(rows)
    return "conll" if _are_tagged_sentences(sentences, rows) and not is_spaced_like_prose else None


def read_sentences(path: Location, is_checked: bool = True) -> Iterator[Sentence]:
    """`is_checked` refuses a line that has other columns than most."""
    layout = _layout(_first_lines(path))
    with open_text(path, longest_line=MAX_CHARACTERS) as file:
        yield from _parsed(file, layout, path if is_checked else None)


def read_texts(path: Location) -> Iterator[str]:
    """Each sentence as it was written, or else as its words spell it."""
    first_sentences = islice(read_sentences(path, is_checked=False), _SENTENCES_LOOKED_AT)
    is_reversed = has_tags_first([row for each in first_sentences for row in each.rows])
    for sentence in read_sentences(path, is_checked=False):
        rows = [row[::-1] for row in sentence.rows] if is_reversed else sentence.rows
        if all(len(row) > 2 and _WORD_ID.fullmatch(row[0]) for row in rows):
            rows = [row[1:] for row in rows if row[0].isdecimal()]
        yield sentence.comments.get("text") or running_text(row[0] for row in rows)


def has_tags_first(rows: list[list[str]]) -> bool:
    """Of two columns, the words' has more different values."""
    if any(len(row) != 2 for row in rows):
        return False
    return len({word for _, word in rows}) > 1.5 * len({tag for tag, _ in rows})


def running_text(words: Iterable[str]) -> str:
    text = ""
    for word in words:
        text += word if _CLITIC.fullmatch(word) or not text else spaced(text, word)
    return text


def _first_lines(path: Location) -> list[str]:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(_LONGEST_LINE_LOOKED_AT), "")
        return list(islice(lines, _LINES_LOOKED_AT))


def _layout(lines: list[str]) -> _Layout:
    """A separator is in nearly every line. Where none is, spaces separate."""
    rows = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    usual = (mark for mark in "\t,;" if sum(mark in row for row in rows) > 0.7 * len(rows))
    separator = next(usual, None)
    widths = Counter(len(_cells(row, separator)) for row in rows)
    return _Layout(separator, max(2, max(widths, key=widths.__getitem__, default=0)))


def _parsed(
    lines: Iterable[str], layout: _Layout, checked_as: Location | None = None
) -> Iterator[Sentence]:
    def is_blank(line: tuple[int, str]) -> bool:
        return not line[1].replace(layout.separator or " ", "").strip()

    has_begun, header = False, list[str]()
    for is_gap, numbered in groupby(enumerate(lines, 1), is_blank):
        sentence = None
        for number, line in () if is_gap else numbered:
            sentence, line = sentence or Sentence(number, header=header), line.strip()
            cells = _cells(line, layout.separator)
            is_whole = len(cells) == layout.width and all(cells)
            if line.startswith("-DOCSTART-"):
                sentence.comments["newdoc"] = ""
            elif comment := _COMMENT.match(line):
                sentence.comments[comment[1]] = comment[2]
            elif _is_header(cells) and (header or not has_begun):
                header[:] = [cell.lower() for cell in cells]
            elif checked_as and not (has_begun or is_whole) and _is_title(line, layout):
                log.warning("%s: left out as a title: %s", checked_as, excerpt(line))
            elif checked_as and not is_whole:
                raise InputError(
                    f"{checked_as}, line {number}, should have {layout.width} filled columns, but "
                    f"reads {excerpt(line)}."
                )
            elif has_begun := has_begun or not _is_title(line, layout):
                sentence.rows.append(cells)
        if sentence:
            yield sentence


def _cells(line: str, separator: str | None) -> list[str]:
    if separator in (",", ";"):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
    cells = [cell.strip() for cell in line.split("\t" if "\t" in line else None)]
    # A spreadsheet quotes cells. Elsewhere a quotation mark is a word like any other.
    return [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def _is_title(line: str, layout: _Layout) -> bool:
    cells = line.split(layout.separator)
    return sum(map(bool, cells)) == 1 or (line.startswith("#") and len(cells) != layout.width)


def _is_header(cells: list[str]) -> bool:
    has_words = any(cell.lower() in _WORD_HEADINGS for cell in cells[:2])
    return has_words and any(map(_TAG_HEADING.fullmatch, cells))


def _is_treebank_row(row: list[str]) -> bool:
    return bool(_WORD_ID.fullmatch(row[0]) and re.fullmatch(r"\d+|_", row[6]))


def _has_tags_by_spelling(rows: list[list[str]]) -> bool:
    """Short sentences, one to a line, have columns too. But they end in words, and not in tags."""
    n_tags = sum(row[-1] == row[-1].upper() or bool(IOB_TAG.fullmatch(row[-1])) for row in rows)
    return n_tags > 0.9 * len(rows)


def _are_tagged_sentences(sentences: list[list[list[str]]], rows: list[list[str]]) -> bool:
    """Words and tags recur in running text. In a list of words with gaps, the words do not."""
    if len(sentences) < 2 or not 2 <= len(rows) / len(sentences) <= _LONGEST_SENTENCES:
        return False
    ((width, _),) = Counter(map(len, rows)).most_common(1)
    alike = [row for row in rows if len(row) == width and " " not in "".join(row)]
    if width < 2 or len(alike) < 0.95 * len(rows):
        return False
    is_numbered = width > 2 and all(each[-1][0] == str(len(each)) for each in sentences)
    at_word, at_tag = (1, 0) if has_tags_first(alike) else (int(is_numbered), -1)
    words, tags = ({row[at].lower() for row in alike} for at in (at_word, at_tag))
    # Groups of examples, such as animals and then tools, have one label in each.
    n_mixed = sum(len({row[at_tag] for row in each}) > 1 for each in sentences)
    if n_mixed <= len(sentences) / 10:
        return False
    is_short = max(map(len, words)) < 100 and sum(map(len, words)) < 12 * len(words)
    return is_short and len(tags) <= len(words) < len(alike) and len(tags) <= 0.7 * len(alike)
