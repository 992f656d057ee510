"""CoNLL and IOB files: a word and its tags on each line, and a blank line after a sentence."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from ...lens.inputs.sources import open_text
from ...lens.results.workspace import Location
from ...lens.tasks.answers import spaced
from ...models.errors import InputError, excerpt
from ...models.tokenizer import MAX_CHARACTERS
from .labelled import Label, Passage, check_items, word_spans

log = logging.getLogger(__name__)

SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".conllx")
# `#` is also a word, so a comment must look like one.
_COMMENT = re.compile(r"#\s*(newdoc|newpar|[\w .-]+?(?=\s*=))[\w ]*?\s*(?:=\s*(.*))?$")
_TAG = re.compile(r"O|[BIESLU]-.+")
_CLITIC = re.compile(r"n['’]t|['’](s|m|d|re|ve|ll)", re.IGNORECASE)


@dataclass
class _Sentence:
    line: int
    comments: dict[str, str] = field(default_factory=dict)
    rows: list[list[str]] = field(default_factory=list)


def read_columns(path: Location, word: str | None, label: str | None) -> Iterator[Passage]:
    """Columns count from 1. By default the word's is the first that does not number the words, and
    the label's is the last that holds IOB tags, or else the last."""
    sentences = list(_sentences(path))
    rows = [row for sentence in sentences for row in sentence.rows]
    if not rows:
        return
    width = len(rows[0])
    is_numbered = all(row[0] == str(n) for s in sentences for n, row in enumerate(s.rows, 1))
    tagged = [at for at in range(1, width) if all(_TAG.fullmatch(row[at]) for row in rows)]
    word_at = _column(path, word, width, int(is_numbered))
    label_at = _column(path, label, width, max(tagged, default=width - 1))
    log.info("%s: words from column %d, and labels from column %d", path, word_at + 1, label_at + 1)
    document = None
    for sentence in sentences:
        document = f"{path} {sentence.line}" if "newdoc" in sentence.comments else document
        words, rebuilt = [row[word_at] for row in sentence.rows], ""
        for each in words:
            rebuilt += each if _CLITIC.fullmatch(each) or not rebuilt else spaced(rebuilt, each)
        text, spans = word_spans(words, sentence.comments.get("text"), rebuilt)
        labels = [Label((s,), row[label_at]) for s, row in zip(spans, sentence.rows, strict=True)]
        yield Passage(text, f"{path}, line {sentence.line}", labels, document)


def _column(path: Location, given: str | None, width: int, default: int) -> int:
    if given is None:
        return default
    if not (given.isdecimal() and 1 <= int(given) <= width):
        raise InputError(f"{path} has the columns 1 to {width}, and no {excerpt(given)}.")
    return int(given) - 1


def _sentences(path: Location) -> Iterator[_Sentence]:
    width = n_words = 0
    with open_text(path, longest_line=MAX_CHARACTERS) as file:
        for is_blank, lines in groupby(enumerate(file, 1), lambda line: line[1].isspace()):
            sentence = None
            for number, line in () if is_blank else lines:
                sentence, line = sentence or _Sentence(number), line.strip()
                if line.startswith("-DOCSTART-"):
                    sentence.comments["newdoc"] = ""
                elif comment := _COMMENT.match(line):
                    sentence.comments[comment[1]] = comment[2]
                else:
                    cells = [cell.strip() for cell in line.split("\t" if "\t" in line else None)]
                    width = width or max(len(cells), 2)
                    if len(cells) != width or not all(cells):
                        raise InputError(
                            f"{path}, line {number}, should have {width} filled columns, but "
                            f"reads {excerpt(line)}."
                        )
                    sentence.rows.append(cells)
                    check_items(path, n_words := n_words + 1)
            if sentence:
                yield sentence
